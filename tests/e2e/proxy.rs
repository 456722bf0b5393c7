//! `veda serve`.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use rustls::{ClientConnection, StreamOwned};
use veda_certs::{Authority, Trust};

use crate::harness::{Sidecar, Veda, connect, eventually, exchange, request_bytes};
use crate::origin::{Origin, respond};

pub(crate) const OPEN: &str =
    "[[rule]]\nname = 'open'\nhost = '127.0.0.1'\naction = 'allow'\nirreversible = true\n";

#[test]
fn an_allowed_call_arrives_unchanged_over_a_pooled_connection() {
    let (origin, veda) = (Origin::echo(), Veda::new(OPEN));
    let sidecar = veda.serve(&[]);
    let headers = [
        "x-MiXed: 1",
        "Proxy-Authorization: Basic c2VjcmV0",
        "Veda-Task: t1",
        "Connection: x-hop",
        "X-Hop: 1",
    ];
    let reply = sidecar.request(&format!("POST {}", origin.url("/a%2fb?q=%7e")), &headers, "body");
    assert_eq!((reply.status, reply.body.as_str()), (200, "POST /a%2fb?q=%7e"));
    let mut lines: Vec<_> = origin.received().lines().map(str::to_owned).collect();
    lines.sort();
    assert_eq!(
        lines,
        [
            "",
            "Content-Length: 4",
            &format!("Host: {}", origin.address),
            "POST /a%2fb?q=%7e HTTP/1.1",
            "body",
            "x-MiXed: 1"
        ]
    );

    let shown = veda.json(&["show", reply.header("Veda-Call")]);
    assert_eq!(
        [&shown["task"], &shown["rule"], &shown["outcome"], &shown["effect"]],
        ["t1", "open", "ok", "irreversible"]
    );
    assert_eq!(shown["spans"][1]["metadata"]["body_bytes"], 4);
    assert_eq!(sidecar.get(&origin.url("/")).status, 200);
    assert_eq!(origin.connections(), 1);
}

#[test]
fn each_refusal_has_its_code_and_reaches_no_tool() {
    let veda = Veda::new(
        r#"rule = [
          { host = "127.0.0.1", path = "/open/*", action = "allow" },
          { name = "no-admin", path = "/open/admin", action = "deny" },
          { host = "127.0.0.1", path = "/pay", when = "int(args.amount) < 10", action = "allow", irreversible = true },
          { host = "*", path = "/wild", action = "allow" },
        ]"#,
    );
    let (origin, sidecar) = (Origin::echo(), veda.serve(&[]));
    let mut bomb = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    bomb.write_all(&vec![b' '; 33 << 20]).unwrap();
    let (bomb, oversized) = (bomb.finish().unwrap(), vec![b' '; 33 << 20]);
    let cases: [(&str, &[&str], &[u8], &str); 14] = [
        ("GET /closed", &[], b"", "403 NO_MATCHING_RULE"),
        ("GET /open/%61dmin", &[], b"", "403 POLICY_DENIED"),
        ("POST /open/x", &[], b"x", "403 CHECKPOINT_UNAVAILABLE"),
        ("GET /open/x", &["X-HTTP-Method-Override: DELETE"], b"", "403 CHECKPOINT_UNAVAILABLE"),
        ("GET /open/graphql?query=mutation%7Ba%7D", &[], b"", "403 CHECKPOINT_UNAVAILABLE"),
        ("GET /wild", &[], b"", "403 ADDRESS_DENIED"),
        ("POST /pay", &[], br#"{"amount":50}"#, "403 NO_MATCHING_RULE"),
        ("POST /pay", &[], b"<amount/>", "403 POLICY_ERROR"),
        ("POST /pay", &[], br#"{"amount":5,"amount":50}"#, "400 REQUEST_AMBIGUOUS"),
        (
            "POST /pay",
            &["Content-Type: application/x-www-form-urlencoded"],
            b"amount=5&amount=50",
            "400 REQUEST_AMBIGUOUS",
        ),
        ("GET /open/../closed", &[], b"", "400 REQUEST_AMBIGUOUS"),
        ("GET /open/x", &["Host: other.test"], b"", "400 REQUEST_AMBIGUOUS"),
        ("POST /pay", &[], &oversized, "413 BODY_TOO_LARGE"),
        ("POST /pay", &["Content-Encoding: gzip"], &bomb, "413 BODY_TOO_LARGE"),
    ];
    for (line, headers, body, expected) in cases {
        let reply = sidecar.request(&line.replacen(' ', &format!(" {}", origin.url("")), 1), headers, body);
        assert_eq!(reply.result(), expected, "{line}: {}", reply.body);
        assert_eq!(reply.json()["call"], reply.header("Veda-Call"));
    }
    assert_eq!(origin.connections(), 0);
    assert_eq!(veda.logged("code"), cases.map(|(.., expected)| expected.split_once(' ').unwrap().1));
    assert_eq!(sidecar.request(&format!("POST {}", origin.url("/pay")), &[], r#"{"amount":5}"#).status, 200);
}

#[test]
fn what_is_not_http_gets_a_code_and_a_reason() {
    let (origin, veda) = (Origin::echo(), Veda::new(OPEN));
    let (sidecar, url) = (veda.serve(&[]), origin.url("/"));
    for request in [
        "SSH-2.0-OpenSSH\r\n\r\n".to_owned(),
        "GET / HTTP/1.1\r\nConnection: close\r\n\r\n".to_owned(),
        format!("POST {url} HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab"),
        format!("GET {url} HTTP/1.1\r\nBad Header: 1\r\n\r\n"),
        format!("GET {url} HTTP/1.1\r\nLong: {}\r\n\r\n", "x".repeat(100_000)),
    ] {
        let reply = sidecar.raw(&request);
        assert_eq!(reply.result(), "400 REQUEST_INVALID", "{request:.60}");
        assert!(reply.json()["detail"].as_str().unwrap().len() > 20);
    }
    assert_eq!((origin.connections(), sidecar.get(&url).status, veda.log(&["--refused"]).len()), (0, 200, 5));
}

#[test]
fn an_upload_that_breaks_off_is_never_ended_cleanly() {
    let (origin, veda) = (Origin::echo(), Veda::new(OPEN));
    let sidecar = veda.serve(&[]);
    let mut connection = connect(&sidecar.proxy);
    write!(
        connection,
        "POST {} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n",
        origin.url("/")
    )
    .unwrap();
    eventually(|| origin.received().contains("POST"));
    drop(connection);
    eventually(|| origin.received().contains("part") && veda.logged("code") == ["REQUEST_INVALID"]);
    assert!(!origin.received().ends_with("0\r\n\r\n"));
    assert_eq!(veda.logged("outcome"), ["unknown"]);
}

#[test]
fn https_is_intercepted_and_the_upstream_certificate_is_verified() {
    let authority = Authority::generate().unwrap();
    let tls = Authority::from_key(&authority.key).unwrap().server_config("api.test").unwrap();
    let origin = Origin::start(Some(tls), Arc::new(|request, out| respond(out, 200, "", request.line())));
    let config = format!(
        "rule = [{{ host = '*.test', method = 'GET', action = 'allow' }}]\n[upstream]\nresolve = {{ 'api.test:443' = '{0}', 'other.test' = '{0}' }}\n",
        origin.address
    );
    let veda = Veda::new(&format!("{config}ca = ['root.pem']"));
    veda.write("root.pem", &authority.certificate);
    let through = |sidecar: &Sidecar, host: &str, line: &str| {
        let (mut tcp, mut trust) = (connect(&sidecar.proxy), Trust::default());
        write!(tcp, "CONNECT {host}:443 HTTP/1.1\r\n\r\n").unwrap();
        tcp.read_exact(&mut [0; b"HTTP/1.1 200 OK\r\n\r\n".len()]).unwrap();
        trust.add_pem(&std::fs::read(&sidecar.ca).unwrap()).unwrap();
        let client =
            ClientConnection::new(trust.client_config(&[]).unwrap(), host.to_owned().try_into().unwrap())
                .unwrap();
        exchange(StreamOwned::new(client, tcp), &request_bytes(line, &[&format!("Host: {host}")], b""))
            .result()
    };
    let sidecar = veda.serve(&[]);
    assert_eq!(through(&sidecar, "api.test", "GET /a"), "200");
    assert_eq!(through(&sidecar, "api.test", "PUT /a"), "403 NO_MATCHING_RULE");
    assert_eq!(through(&sidecar, "other.test", "GET /b"), "502 UPSTREAM_FAILED");
    veda.configure(&config);
    assert_eq!(through(&veda.serve(&[]), "api.test", "GET /c"), "502 UPSTREAM_FAILED");
    assert_eq!(origin.received().matches("HTTP/1.1").count(), 1);
}

#[test]
fn no_process_sharing_the_home_can_be_reached() {
    let veda = Veda::new(OPEN);
    let (first, second) = (veda.serve(&[]), veda.serve(&["--observe"]));
    for address in [&first.admin, &first.proxy, &second.admin] {
        assert_eq!(second.get(&format!("http://{address}/health")).result(), "403 ADDRESS_DENIED");
    }
    assert_eq!(exchange(connect(&first.admin), &request_bytes("GET /ready", &[], b"")).status, 200);
}

#[test]
fn a_limit_holds_across_processes_and_restarts() {
    let (origin, veda) =
        (Origin::echo(), Veda::new(&format!("{OPEN}[[limit]]\nname = 'few'\ncalls = 300\nevery = '1h'")));
    let burst = |sidecar: &Sidecar| (0..200).filter(|_| sidecar.get(&origin.url("/")).status == 200).count();
    let mut sidecars = [veda.serve(&[]), veda.serve(&[])];
    let mut allowed: usize = thread::scope(|scope| {
        sidecars.each_ref().map(|sidecar| scope.spawn(|| burst(sidecar))).map(|racer| racer.join().unwrap())
    })
    .iter()
    .sum();
    sidecars.iter_mut().for_each(|sidecar| assert_eq!(sidecar.process.stop(Signal::TERM), Some(0)));
    let restarted = veda.serve(&[]);
    allowed += burst(&restarted);
    assert_eq!((allowed, origin.received().matches("GET").count()), (300, 300));
    let refused = restarted.get(&origin.url("/"));
    assert_eq!(refused.result(), "429 RATE_LIMITED");
    assert!((3000..=3600).contains(&refused.header("Retry-After").parse::<u32>().unwrap()));
    assert_eq!(veda.serve(&["--agent", "other"]).get(&origin.url("/")).status, 200);
}

#[test]
fn the_kill_switch_cuts_streams_and_outlives_the_process() {
    let origin = Origin::new(|_, out| {
        out.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n")
    });
    let veda = Veda::new(OPEN);
    let sidecar = veda.serve(&[]);
    let mut stream = connect(&sidecar.proxy);
    stream.write_all(&request_bytes(&format!("GET {}", origin.url("/")), &[], b"")).unwrap();
    stream.read_exact(&mut [0; 12]).unwrap();
    veda.expect(0, &["halt"]);
    let mut rest = String::new();
    stream.read_to_string(&mut rest).unwrap();
    assert!(rest.ends_with("first\r\n"), "the stream is cut, not ended: {rest:?}");

    let (echo, restarted) = (Origin::echo(), veda.serve(&["--observe"]));
    assert_eq!(restarted.get(&echo.url("/")).result(), "403 KILL_SWITCH_ACTIVE");
    veda.expect(0, &["resume"]);
    veda.expect(0, &["halt", "--agent", "other"]);
    eventually(|| restarted.get(&echo.url("/")).status == 200);
}

#[test]
fn an_edit_applies_without_a_restart_and_a_broken_one_changes_nothing() {
    let (origin, veda) = (Origin::echo(), Veda::new(""));
    let mut command = veda.command(&["serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
    let errors = std::fs::File::create(veda.path("errors")).unwrap();
    let mut child = command.stdout(std::process::Stdio::piped()).stderr(errors).spawn().unwrap();
    let ready: serde_json::Value = serde_json::Deserializer::from_reader(child.stdout.take().unwrap())
        .into_iter()
        .next()
        .unwrap()
        .unwrap();
    let status = || {
        exchange(
            connect(ready["proxy"].as_str().unwrap()),
            &request_bytes(&format!("GET {}", origin.url("/")), &[], b""),
        )
        .status
    };
    let before = status();
    veda.configure(OPEN);
    eventually(|| status() == 200);
    veda.configure("[[rule]]\naction = 'alow'");
    eventually(|| veda.read("errors").contains("did you mean `allow`?"));
    let after = status();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!((before, after), (403, 200));
}

#[test]
fn a_write_in_hand_finishes_through_a_drain() {
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    let origin = Origin::new(move |_, out| {
        released.lock().unwrap().recv().map_or(Ok(()), |()| respond(out, 200, "", "late"))
    });
    let veda = Veda::new(OPEN);
    let mut sidecar = veda.serve(&[]);
    thread::scope(|scope| {
        let write = scope.spawn(|| sidecar.request(&format!("POST {}", origin.url("/")), &[], "x"));
        eventually(|| origin.received().ends_with('x'));
        sidecar.process.signal(Signal::TERM);
        eventually(|| {
            exchange(connect(&sidecar.admin), &request_bytes("GET /ready", &[], b"")).status == 503
        });
        release.send(()).unwrap();
        assert_eq!(write.join().unwrap().body, "late");
    });
    assert_eq!(sidecar.process.child.wait().unwrap().code(), Some(0));
    assert_eq!(veda.json(&["ledger", "verify"])["streams"][0]["state"], "closed");
}

#[test]
fn a_write_is_never_retried_and_says_whether_the_tool_may_have_seen_it() {
    let origin = Origin::new(|request, out| {
        if request.body.is_empty() {
            respond(out, 200, "", "")
        } else {
            Err(std::io::ErrorKind::Other.into())
        }
    });
    let veda = Veda::new(OPEN);
    let sidecar = veda.serve(&[]);
    assert_eq!(sidecar.get(&origin.url("/")).status, 200);
    let lost = sidecar.request(&format!("POST {}", origin.url("/")), &[], "x");
    assert_eq!(
        (lost.result().as_str(), &lost.json()["tool_may_have_seen"]),
        ("502 UPSTREAM_FAILED", &true.into())
    );
    assert_eq!(origin.received().matches("POST").count(), 1);
    assert_eq!(sidecar.request("POST http://127.0.0.1:1/", &[], "x").json()["tool_may_have_seen"], false);
    assert_eq!(veda.logged("outcome"), ["ok", "unknown", "error"]);
}

#[test]
fn agents_are_known_by_token_and_not_by_what_they_say() {
    let (origin, mut veda) = (Origin::echo(), Veda::new(OPEN));
    assert!(veda.expect(2, &["serve", "--listen", "0.0.0.0:0"]).err.contains("must authenticate"));
    veda.configure(&format!("{OPEN}[agent.billing]\ntoken_env = 'BILLING_TOKEN'"));
    assert!(veda.expect(2, &["serve"]).err.contains("BILLING_TOKEN"));
    veda.variables.push(("BILLING_TOKEN", "s3cret".into()));
    let sidecar = veda.serve(&[]);
    let with = |login: &str| {
        sidecar.request(
            &format!("GET {}", origin.url("/")),
            &[&format!("Proxy-Authorization: Basic {}", BASE64_STANDARD.encode(login))],
            "",
        )
    };
    assert_eq!(
        [sidecar.get(&origin.url("/")), with("billing:wrong"), with("admin:s3cret")]
            .map(|reply| reply.result()),
        ["407 AGENT_UNKNOWN", "407 AGENT_UNKNOWN", "200"]
    );
    assert_eq!(veda.logged("agent"), ["unknown", "unknown", "billing"]);
}

#[test]
fn observing_sends_what_rules_would_refuse() {
    let (origin, veda) = (Origin::echo(), Veda::new(""));
    assert_eq!(veda.serve(&["--observe"]).get(&origin.url("/")).status, 200);
    assert_eq!([veda.logged("decision"), veda.logged("code")].concat(), ["would_refuse", "NO_MATCHING_RULE"]);
}
