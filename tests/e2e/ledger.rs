//! What the ledger holds, and what `ledger verify` makes of it.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::files::FILES;
use crate::harness::{Veda, eventually, files_under};
use crate::origin::Origin;
use crate::proxy::OPEN;

#[test]
fn the_protocols_own_spans_verify() {
    let vectors: Value = serde_json::from_str(include_str!("../vectors/ledger.json")).unwrap();
    let mut veda = Veda::new("");
    veda.variables.push(("VEDA_HMAC_KEY", vectors["hmac_key"].as_str().unwrap().into()));
    assert_eq!(veda.json(&["ledger", "verify", &veda.write("all.json", vectors.to_string())])["records"], 5);
    let lines: String =
        vectors["spans"].as_array().unwrap().iter().map(|span| format!("{span}\r\n")).collect();
    veda.expect(0, &["ledger", "verify", &veda.write("spans.jsonl", &lines)]);
    assert!(
        veda.expect(1, &["ledger", "verify", &veda.write("spans.jsonl", lines.replace("résumé", "resume"))])
            .out
            .contains("line 3 ")
    );
}

#[test]
fn every_kind_of_span_is_canonical_and_a_change_to_any_line_is_named() {
    let (origin, veda) = (Origin::echo(), Veda::new(&format!("{OPEN}{FILES}")));
    veda.wrap("honest").call("write_file", json!({ "path": "a", "content": "b" }));
    veda.expect(0, &["undo", "last", "--yes"]);
    let mut sidecar = veda.serve(&[]);
    sidecar.request(&format!("POST {}", origin.url("/?a")), &["Veda-Task: é"], "body");
    sidecar.request("POST http://127.0.0.1:1/", &[], "body");
    sidecar.get("http://refused.test/");
    sidecar.process.stop(Signal::TERM);
    veda.expect(0, &["halt"]);
    veda.expect(
        0,
        &["ledger", "verify", &veda.write("export.jsonl", veda.expect(0, &["ledger", "export"]).out)],
    );

    for file in files_under(&veda.path("home/ledger")) {
        let original = fs::read(&file).unwrap();
        for (index, end) in
            original.iter().enumerate().filter(|(_, byte)| **byte == b'\n').map(|(end, _)| end).enumerate()
        {
            let mut changed = original.clone();
            changed[end - index * 37 % 300] ^= 1;
            fs::write(&file, changed).unwrap();
            assert!(veda.expect(1, &["ledger", "verify"]).out.contains(&format!(
                "{}:{}:",
                file.display(),
                index + 1
            )));
        }
        fs::write(&file, original).unwrap();
    }
    veda.expect(0, &["ledger", "verify"]);
}

#[test]
fn a_torn_tail_is_not_tampering_and_the_next_process_mends_it() {
    let (origin, veda) = (Origin::echo(), Veda::new(OPEN));
    let mut sidecar = veda.serve(&[]);
    sidecar.get(&origin.url("/"));
    sidecar.process.stop(Signal::KILL);
    let stream = files_under(&veda.path("home/ledger")).remove(0);
    fs::OpenOptions::new().append(true).open(stream).unwrap().write_all(br#"{"agent_name":"def"#).unwrap();
    assert!(veda.expect(0, &["ledger", "verify"]).out.contains("18 bytes of an unfinished record"));
    let _next = veda.serve(&[]);
    eventually(|| veda.json(&["ledger", "verify"])["streams"][0]["state"] == "closed");
    assert_eq!(veda.logged("decision"), ["allowed"]);
}

#[test]
fn the_chain_holds_no_content_and_stays_valid_when_details_are_erased() {
    let (origin, veda) = (Origin::echo(), Veda::new(&format!("{OPEN}{FILES}")));
    veda.wrap("honest").call(
        "write_file",
        json!({ "path": "a", "content": "planted-content", "password": "planted-secret" }),
    );
    veda.serve(&[]).request(
        &format!("POST {}", origin.url("/?q=planted-query&token=planted-secret")),
        &["Authorization: planted-secret"],
        "planted-body",
    );
    let (chain, details) = (veda.stored_text("ledger"), veda.stored_text("details"));
    assert!(!chain.contains("planted") && !details.contains("planted-secret"));
    assert!(details.contains("planted-content") && details.contains("planted-query"));
    assert!(
        files_under(&veda.path("home"))
            .iter()
            .all(|file| file.metadata().unwrap().permissions().mode() & 0o077 == 0)
    );

    fs::remove_dir_all(veda.path("home/details")).unwrap();
    veda.write("home/index.sqlite", "damaged, and only ever derived");
    veda.expect(0, &["ledger", "verify"]);
    assert_eq!(veda.json(&["show", &veda.logged("call")[0]])["args"], Value::Null);
}
