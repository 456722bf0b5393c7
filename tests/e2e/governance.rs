//! Holds, approvals, budgets and notices, across processes that share a home.

use std::thread;

use hmac::Mac;
use serde_json::json;

use crate::harness::{Reply, Sidecar, Veda, eventually};
use crate::origin::{Origin, respond};
use crate::proxy::OPEN;

const HOLD: &str = "[[rule]]\nname = 'ask'\nhost = '127.0.0.1'\npath = '/pay'\naction = 'hold'\n";
const BUDGET: &str =
    "[[budget]]\nname = 'spend'\npath = '/pay*'\namount = 'int(args.amount)'\nmax = 100\nevery = '1h'\n";

fn post(sidecar: &Sidecar, origin: &Origin, path: &str, body: &str) -> Reply {
    sidecar.request(&format!("POST {}", origin.url(path)), &["Content-Type: application/json"], body)
}

fn codes(replies: &[Reply]) -> Vec<&str> {
    let mut codes: Vec<_> = replies.iter().map(|reply| reply.header("Veda-Code")).collect();
    codes.sort_unstable();
    codes
}

/// The same call from each of two processes, `times` at once.
fn race(sidecars: &[Sidecar; 2], times: usize, send: impl Fn(&Sidecar) -> Reply + Sync) -> Vec<Reply> {
    thread::scope(|scope| {
        let racing: Vec<_> =
            sidecars.iter().cycle().take(2 * times).map(|sidecar| scope.spawn(|| send(sidecar))).collect();
        racing.into_iter().map(|racer| racer.join().unwrap()).collect()
    })
}

#[test]
fn a_held_call_goes_as_soon_as_it_is_approved() {
    let (origin, veda) = (Origin::echo(), Veda::new(&format!("{OPEN}{HOLD}")));
    let sidecar = veda.serve(&[]);
    let reply = thread::scope(|scope| {
        let waiting = scope.spawn(|| post(&sidecar, &origin, "/pay", r#"{"amount":7}"#));
        eventually(|| veda.logged("decision") == ["held"]);
        let held = &veda.logged("call")[0];
        let shown = veda.expect(0, &["approve", held, "--dry-run"]).out;
        assert!(shown.contains("\"amount\": 7") && shown.contains("cannot be undone"), "{shown}");
        assert_eq!(origin.connections(), 0);
        veda.expect(1, &["approve", held, "--always"]);
        veda.expect(0, &["approve", held]);
        waiting.join().unwrap()
    });
    assert_eq!((reply.status, veda.logged("decision")), (200, vec!["held".into(), "allowed".into()]));
    assert!(
        veda.json(&["show", reply.header("Veda-Call")])["handoff"]["payload"]["data"]["approver"].is_string()
    );
    assert!(veda.expect(0, &["ledger", "export"]).out.contains("TOOL_CALL_APPROVED"));
    assert_ne!(veda.run(&["ledger", "verify"]).status, 1);
}

#[test]
fn an_approval_serves_once_and_only_for_that_agent_and_those_arguments() {
    let (origin, veda) = (Origin::echo(), Veda::new(&format!("approval_wait = '10ms'\n{HOLD}")));
    let sidecars = [veda.serve(&[]), veda.serve(&[])];
    let first = post(&sidecars[0], &origin, "/pay", r#"{"amount":7,"to":"a"}"#);
    veda.expect(0, &["approve", first.header("Veda-Call")]);
    let others = [
        post(&sidecars[0], &origin, "/pay", r#"{"amount":8,"to":"a"}"#),
        post(&sidecars[0], &origin, "/pay?all", r#"{"amount":7,"to":"a"}"#),
        post(&veda.serve(&["--agent", "other"]), &origin, "/pay", r#"{"amount":7,"to":"a"}"#),
    ];
    assert_eq!(codes(&others), ["APPROVAL_PENDING"; 3]);
    let replies = race(&sidecars, 3, |sidecar| post(sidecar, &origin, "/pay", r#"{"to":"a", "amount":7}"#));
    assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 1);

    veda.expect(1, &["approve", first.header("Veda-Call")]);

    let long =
        |number| post(&sidecars[0], &origin, "/pay", &format!(r#"{{"a":10000000000000000000{number}}}"#));
    veda.expect(0, &["approve", long(1).header("Veda-Call")]);
    assert_eq!([long(2).status, long(1).status], [403, 200]);

    veda.expect(0, &["reject", others[0].header("Veda-Call")]);
    let again = post(&sidecars[1], &origin, "/pay", r#"{"amount":8,"to":"a"}"#);
    assert_eq!(again.header("Veda-Code"), "APPROVAL_REJECTED");
}

#[test]
fn a_call_without_a_rule_can_be_approved_once_or_always_but_a_denied_one_cannot() {
    let (origin, veda) = (Origin::echo(), Veda::new("[[rule]]\npath = '/never'\naction = 'deny'\n"));
    let sidecar = veda.serve(&[]);
    let get = |path| sidecar.get(&origin.url(path));
    veda.expect(1, &["approve", get("/never").header("Veda-Call")]);
    veda.expect(
        1,
        &["approve", post(&sidecar, &origin, "/unread", &" ".repeat(1 << 17)).header("Veda-Call")],
    );
    veda.expect(1, &["approve", get("/a?list").header("Veda-Call"), "--always"]);
    veda.expect(1, &["approve", get("/*").header("Veda-Call"), "--always"]);
    veda.expect(0, &["approve", get("/a").header("Veda-Call")]);
    assert_eq!([get("/a").status, get("/a").status], [200, 403]);
    veda.expect(0, &["approve", get("/a").header("Veda-Call"), "--always"]);
    eventually(|| get("/a").status == 200);
    assert_eq!([get("/a").status, get("/b").status], [200, 403]);
}

#[test]
fn a_request_dressed_as_mcp_gets_past_no_rule_on_its_body() {
    let small =
        "[[rule]]\nhost = '127.0.0.1'\nwhen = 'args.amount < 5'\naction = 'allow'\nirreversible = true\n";
    let bodies = [
        r#"{"amount":99,"method":"card"}"#,
        r#"{"amount":99,"jsonrpc":"2.0","id":1,"method":"ping"}"#,
        r#"{"amount":99,"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","arguments":{"amount":1}}}"#,
    ];
    for rules in [small.to_owned(), format!("{OPEN}{HOLD}"), format!("{OPEN}{BUDGET}")] {
        let (origin, veda) = (Origin::echo(), Veda::new(&rules));
        let sidecar = veda.serve(&[]);
        for body in bodies {
            let reply =
                sidecar.request(&format!("POST {}", origin.url("/pay")), &["Mcp-Session-Id: x"], body);
            assert_eq!((reply.header("Veda-Code"), origin.connections()), ("REQUEST_AMBIGUOUS", 0), "{body}");
        }
    }
}

#[test]
fn a_wrapped_tool_is_held_too() {
    let rules = "approval_wait = '10ms'\n[[rule]]\nserver = 'files'\naction = 'allow'\n[[rule]]\ntool = 'write_file'\naction = 'hold'";
    let veda = Veda::new(rules);
    let (mut wrapper, write) = (veda.wrap("honest"), json!({ "path": "made", "content": "x" }));
    assert!(wrapper.call("write_file", write.clone()).starts_with("APPROVAL_PENDING"));
    let held = veda.log(&["--refused"])[0]["call"].as_str().unwrap().to_owned();
    assert!(veda.expect(0, &["approve", &held]).out.contains("it can be undone"));
    wrapper.call("write_file", write);
    assert_eq!(veda.read("work/made"), "x");
}

#[test]
fn an_approved_command_runs_only_in_the_folder_that_was_shown() {
    let veda = Veda::new("approval_wait = '10ms'\n[[rule]]\nprogram = 'rm'\naction = 'hold'");
    let remove = |folder: &str| {
        veda.write(&format!("work/{folder}/x"), "x");
        let words = ["exec", "--cooperative", "--workspace", "..", "--", "rm x"];
        veda.command(&words).current_dir(veda.path("work").join(folder)).output().unwrap().status.success()
    };
    assert!(!remove("a"));
    assert!(veda.expect(0, &["approve", &veda.logged("call")[0]]).out.contains("work/a"));
    assert_eq!([remove("b"), remove("a")], [false, true]);
}

#[test]
fn a_budget_is_never_overspent_and_outlives_its_processes() {
    let (origin, veda) = (Origin::echo(), Veda::new(&format!("approval_wait = '10ms'\n{OPEN}{BUDGET}")));
    let replies = race(&[veda.serve(&[]), veda.serve(&[])], 8, |sidecar| {
        post(sidecar, &origin, "/pay", r#"{"amount":30}"#)
    });
    assert_eq!(codes(&replies), [&[""; 3][..], &["BUDGET_EXCEEDED"; 13]].concat());
    let sidecar = veda.serve(&[]);
    let pay = |body| post(&sidecar, &origin, "/pay", body).header("Veda-Code").to_owned();
    let bodies = [r#"{"amount":-50}"#, r#"{"amount":0.5}"#, "{}", r#"{"amount":11}"#, r#"{"amount":10}"#];
    assert_eq!(
        bodies.map(pay),
        ["APPROVAL_PENDING", "APPROVAL_PENDING", "APPROVAL_PENDING", "BUDGET_EXCEEDED", ""]
    );
}

#[test]
fn a_refused_payment_is_given_back_and_a_doubtful_one_is_not() {
    let origin = Origin::new(|request, out| {
        respond(out, if request.line().contains("declined") { 402 } else { 500 }, "", "")
    });
    let veda = Veda::new(&format!("{OPEN}{BUDGET}"));
    let sidecar = veda.serve(&[]);
    let statuses = ["/pay-declined", "/pay", "/pay"]
        .map(|path| post(&sidecar, &origin, path, r#"{"amount":60}"#).status);
    assert_eq!(statuses, [402, 500, 403]);
}

#[test]
fn holds_failures_and_halts_are_announced_signed_and_without_arguments() {
    let (origin, webhook) = (Origin::echo(), Origin::echo());
    let notify =
        "[[notify]]\non = ['held', 'fail', 'halt']\nwebhook_env = 'HOOK'\nsecret_env = 'HOOK_SECRET'\n";
    let mut veda = Veda::new(&format!(
        "approval_wait = '10ms'\n{HOLD}{notify}[[rule]]\nserver = 'files'\naction = 'allow'"
    ));
    veda.variables = vec![("HOOK", webhook.url("/hook")), ("HOOK_SECRET", "shared".into())];
    let sidecar = veda.serve(&["--agent", "<!channel>"]);
    for _retry in 0..2 {
        post(&sidecar, &origin, "/pay", r#"{"card":"private"}"#);
    }
    let mut wrapper = veda.wrap("lying");
    wrapper.call("write_file", json!({ "path": "made", "content": "private" }));
    veda.expect(0, &["halt"]);
    eventually(|| webhook.received().matches("POST /hook").count() == 3);
    let received = webhook.received();
    for part in [r#""event":"held""#, r#""event":"fail""#, r#""event":"halt""#, "&lt;!channel&gt; waits"] {
        assert!(received.contains(part), "{received}");
    }
    assert!(!received.contains("private"));
    let body = received.get(received.rfind('{').unwrap()..=received.rfind('}').unwrap()).unwrap();
    let signature = veda_handoff::HmacKey::new(b"shared").stream().chain_update(body).finalize().into_bytes();
    assert!(received.contains(&format!("sha256={}", const_hex::encode(signature))), "{received}");
}
