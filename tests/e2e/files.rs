//! Writes through a wrapped filesystem server: checkpointed, verified and undone.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Veda, eventually, files_under};

pub(crate) const FILES: &str = "[[rule]]\nname = 'files'\nserver = 'files'\naction = 'allow'\n";

fn tree(veda: &Veda) -> Vec<(std::path::PathBuf, Vec<u8>, u32)> {
    files_under(&veda.path("work"))
        .into_iter()
        .map(|file| (file.clone(), fs::read(&file).unwrap(), file.metadata().unwrap().permissions().mode()))
        .collect()
}

#[test]
fn a_run_of_writes_is_verified_then_undone_exactly_then_redone() {
    let veda = Veda::new(FILES);
    let binary = veda.write("work/image", [0xff, 0, 0xfe, b'\r', b'\n']);
    fs::set_permissions(&binary, PermissionsExt::from_mode(0o751)).unwrap();
    veda.write("work/src/lib", "one two");
    let (before, mut wrapper) = (tree(&veda), veda.wrap("honest"));
    for (tool, arguments) in [
        ("write_file", json!({ "path": binary, "content": "text" })),
        ("create_directory", json!({ "path": "a/b/c" })),
        ("write_file", json!({ "path": "a/b/new", "content": "" })),
        ("edit_file", json!({ "path": "src/lib", "edits": [{ "oldText": "two", "newText": "2" }] })),
        ("move_file", json!({ "source": "src", "destination": "a/moved" })),
        ("write_file", json!({ "path": "a/moved/lib", "content": "again" })),
    ] {
        assert_eq!(wrapper.call(tool, arguments), "done");
    }
    assert_eq!([veda.logged("verdict"), veda.logged("confidence")], [["PASS"; 6], ["WITNESSED"; 6]]);
    let after = tree(&veda);
    assert!(veda.expect(0, &["undo", "last", "--dry-run"]).out.contains("-again\n"));
    veda.expect(2, &["undo", "last"]);
    assert_eq!(tree(&veda), after);

    let undo = veda.json(&["undo", "last", "--yes"]);
    assert_eq!((tree(&veda), veda.path("work/a").exists()), (before.clone(), false));
    assert_eq!(veda.expect(0, &["undo", "last", "--yes"]).out, "nothing to undo\n");
    veda.expect(0, &["undo", undo["run"].as_str().unwrap(), "--yes"]);
    assert_eq!(tree(&veda), after);
    veda.expect(0, &["undo", "last", "--yes"]);
    assert_eq!(tree(&veda), before);
    veda.expect(0, &["ledger", "verify"]);
}

#[test]
fn a_server_that_reports_success_and_does_nothing_fails() {
    let veda = Veda::new(FILES);
    veda.write("work/old", "old");
    let mut wrapper = veda.wrap("lying");
    wrapper.call("write_file", json!({ "path": "new", "content": "" }));
    wrapper.call("write_file", json!({ "path": "old", "content": "new" }));
    wrapper.call("edit_file", json!({ "path": "old", "edits": [{ "oldText": "old", "newText": "new" }] }));
    wrapper.call("move_file", json!({ "source": "old", "destination": "moved" }));
    wrapper.call("move_file", json!({ "source": "missing", "destination": "moved" }));
    wrapper.call("create_directory", json!({ "path": "folder" }));
    assert_eq!(
        [veda.logged("outcome"), veda.logged("verdict")],
        [["ok"; 6], ["FAIL"; 6]].map(|row| row.map(String::from).to_vec())
    );
}

#[test]
fn undo_stops_at_a_later_change_and_names_it() {
    let veda = Veda::new(FILES);
    let mut wrapper = veda.wrap("honest");
    for name in ["first", "second", "third"] {
        wrapper.call("write_file", json!({ "path": veda.path("work").join(name), "content": "the agent's" }));
    }
    let edited = veda.write("work/second", "a person's");
    assert!(
        veda.expect(1, &["undo", "last", "--yes"]).out.contains(&format!("{edited} has been changed since"))
    );
    assert_eq!(
        ["first", "second", "third"].map(|name| veda.read(&format!("work/{name}"))),
        ["the agent's", "a person's", ""]
    );
    let forced = veda.json(&["undo", "last", "--yes", "--force"]);
    assert!(tree(&veda).is_empty());
    veda.expect(0, &["undo", forced["run"].as_str().unwrap(), "--yes"]);
    assert_eq!(veda.read("work/second"), "a person's");
}

#[test]
fn the_next_process_settles_a_write_whose_own_was_killed() {
    let veda = Veda::new(FILES);
    let (file, mut wrapper) = (veda.write("work/file", "old"), veda.wrap("stalling"));
    wrapper.send(json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "write_file", "arguments": { "path": file, "content": "new" } } }).to_string());
    eventually(|| veda.read("work/file") == "new");
    wrapper.stop(Signal::KILL);
    assert_eq!([veda.logged("outcome"), veda.logged("verdict")].concat(), ["unknown", "-"]);
    let _next = veda.serve(&[]);
    eventually(|| veda.logged("verdict") == ["PASS"]);
    veda.expect(0, &["undo", &veda.logged("call")[0], "--yes"]);
    assert_eq!(veda.read("work/file"), "old");
}

#[test]
fn writes_to_one_file_from_two_wrappers_are_ordered() {
    let veda = Veda::new(FILES);
    let file = veda.write("work/file", "original");
    std::thread::scope(|scope| {
        for name in ["a", "b"] {
            let (mut wrapper, file) = (veda.wrap("honest"), &file);
            scope.spawn(move || {
                for number in 0..10 {
                    let params = json!({ "name": "write_file", "arguments": { "path": file, "content": format!("{name}{number}") }, "_meta": { "veda/task": "both" } });
                    wrapper.request("tools/call", params);
                }
            });
        }
    });
    assert_eq!(veda.logged("verdict"), ["PASS"; 20]);
    veda.expect(0, &["undo", "both", "--yes"]);
    assert_eq!(veda.read("work/file"), "original");
}

#[test]
fn no_rule_and_no_spelling_reaches_vedas_own_files() {
    let veda = Veda::new(&format!("{FILES}irreversible = true"));
    symlink("../home", veda.path("work/link")).unwrap();
    let mut wrapper = veda.wrap("honest");
    for (tool, arguments) in [
        ("read_text_file", json!({ "path": "link/keys/signing.key" })),
        ("read_text_file", json!({ "path": "~/home/store.sqlite" })),
        ("write_file", json!({ "path": "../veda.toml", "content": "" })),
        ("write_file", json!({ "path": "~/.config/veda/veda.toml", "content": "" })),
        ("write_file", json!({ "path": ".mcp.json", "content": "" })),
        ("move_file", json!({ "source": veda.path(""), "destination": veda.path("work/all") })),
        ("move_file", json!({ "source": "staged", "destination": ".cursor" })),
        (
            "unknown",
            json!({ "deep": [{ "command": format!("cat {}/keys/*", veda.path("home").display()) }] }),
        ),
        ("unknown", json!({ "file": "link/keys/hmac.key" })),
    ] {
        assert!(wrapper.call(tool, arguments.clone()).starts_with("POLICY_DENIED"), "{arguments}");
    }
    assert_eq!(veda.logged("rule"), ["self-protection"; 9]);
}

#[test]
fn a_condition_sees_the_file_that_will_really_be_touched() {
    let veda = Veda::new(&format!(
        "{FILES}[[rule]]\naction = 'deny'\nwhen = \"has(args.path) && args.path.contains('/secret/')\""
    ));
    veda.write("work/secret/key", "hidden");
    symlink("secret", veda.path("work/alias")).unwrap();
    assert!(
        veda.wrap("honest")
            .call("read_text_file", json!({ "path": "alias/key" }))
            .starts_with("POLICY_DENIED")
    );
}

#[test]
fn a_write_that_cannot_be_saved_is_not_sent() {
    let veda = Veda::new(FILES);
    veda.write("home/checkpoints", "a file where the folder should be");
    let mut wrapper = veda.wrap("honest");
    assert!(
        wrapper.call("write_file", json!({ "path": "new", "content": "x" })).starts_with("CHECKPOINT_FAILED")
    );
    assert!(wrapper.call("unknown", json!({})).starts_with("CHECKPOINT_UNAVAILABLE"));
    assert!(!veda.read("work.seen").contains("write_file") && !veda.read("work.seen").contains("unknown"));
}
