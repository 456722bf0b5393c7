#![cfg(test)]

use serde::Deserialize;
use serde_json::{Value, json};
use veda_policies::address::Reach;
use veda_policies::section::{LimitSection, RuleSection};
use veda_policies::{
    Args, Call, Denial, Effect, Endpoint, Http, Mcp, McpKind, Mistake, Policy, Scheme, Sections, UrlPath,
};

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    rule: Vec<RuleSection>,
    #[serde(default)]
    limit: Vec<LimitSection>,
}

fn compile(source: &str) -> Result<Policy, Vec<Mistake>> {
    let file: File = toml::from_str(source).map_err(|error| vec![error.into()])?;
    Policy::compile(
        Sections { rules: &file.rule, limits: &file.limit, ..Sections::default() },
        &["http.request", "mcp.tool", "mcp.session"],
    )
}

/// One rule for each inline table.
fn policy(rules: &[&str]) -> Policy {
    compile(&format!("rule = [{{{}}}]", rules.join("}, {"))).unwrap()
}

fn request(line: &str) -> Call {
    let (method, url) = line.split_once(' ').unwrap();
    let uri: http::Uri = format!("https://{url}").parse().unwrap();
    let http = Http {
        scheme: Scheme::Https,
        endpoint: Endpoint::parse(uri.authority().unwrap().as_str(), Some(443)).unwrap(),
        method: method.parse().unwrap(),
        method_override: None,
        path: UrlPath::parse(uri.path()).unwrap(),
        query: uri.query().map(Into::into),
        headers: http::HeaderMap::new(),
    };
    Call {
        http: Some(http),
        mcp: None,
        operation: "http.request".into(),
        effect: if method == "GET" { Effect::Read } else { Effect::Irreversible },
        ..tool("", json!({}))
    }
}

fn tool(name: &str, args: Value) -> Call {
    Call {
        agent: "agent".into(),
        run: "run".into(),
        http: None,
        mcp: Some(Mcp { server: Some("files".into()), kind: McpKind::Tool, name: name.into() }),
        operation: "mcp.tool".into(),
        effect: Effect::Irreversible,
        args: Args::Json(args),
        resolved_args: None,
        program: None,
        risk: 0,
    }
}

fn verdict(policy: &Policy, call: &Call) -> &'static str {
    match policy.decide(call) {
        Ok(_) => "allowed",
        Err(Denial::NoMatchingRule) => "no rule",
        Err(Denial::Denied { .. }) => "denied",
        Err(Denial::Error { .. }) => "error",
    }
}

#[test]
fn deny_wins_in_any_order_and_under_any_spelling_of_the_path() {
    let mut rules = [r#"host="a.test", action="allow""#, r#"path=["/admin", "/admin/*"], action="DENY""#];
    for _ in 0..2 {
        rules.reverse();
        let policy = policy(&rules);
        for path in
            ["/admin", "/admin/", "/ADMIN", "/%61dmin", "//admin", "/admin;x", "/admin%2Fusers", "/%2561dmin"]
        {
            assert_eq!(verdict(&policy, &request(&format!("GET a.test{path}"))), "denied", "{path}");
        }
        assert_eq!(verdict(&policy, &request("GET a.test/administer")), "allowed");
        assert_eq!(verdict(&policy, &request("GET a.test/@scope%2fname")), "allowed");
        assert_eq!(verdict(&policy, &request("GET b.test/")), "no rule");
    }
}

#[test]
fn a_method_override_must_be_allowed_as_both_methods() {
    let mut call = request("GET a.test/");
    call.http.as_mut().unwrap().method_override = Some(http::Method::DELETE);
    assert_eq!(verdict(&policy(&[r#"method="get", action="allow""#]), &call), "no rule");
    assert_eq!(verdict(&policy(&[r#"method="delete", action="allow""#]), &call), "no rule");
    assert_eq!(verdict(&policy(&[r#"method=["get", "delete"], action="allow""#]), &call), "allowed");
}

#[test]
fn grants_come_from_any_matching_allow() {
    let policy = policy(&[
        r#"host="*.test", action="allow""#,
        r#"host="a.test", path="/search", action="allow", treat_as="read""#,
        r#"path="/pay", action="allow", irreversible=true"#,
        r#"path="/search", effect="irreversible", action="deny""#,
    ]);
    let search = policy.decide(&request("POST a.test/search")).unwrap();
    assert_eq!((search.effect, search.irreversible, search.reach), (Effect::Read, false, Reach::Named));
    let pay = policy.decide(&request("POST a.test/pay")).unwrap();
    assert_eq!((pay.effect, pay.irreversible, pay.reach), (Effect::Irreversible, true, Reach::Public));
    assert_eq!(verdict(&policy, &request("POST b.test/search")), "denied");
}

#[test]
fn a_condition_without_an_answer_refuses() {
    let policy = policy(&[
        r#"action="allow""#,
        r#"when="int(args.amount) + 1 > 100 || args.to.matches('^x')", action="deny""#,
    ]);
    for (args, expected) in [
        (json!({"amount": 5, "to": "a"}), "allowed"),
        (json!({"amount": "500"}), "denied"),
        (json!({"amount": 5, "to": "xa"}), "denied"),
        (json!({"to": "a"}), "error"),
        (json!({"amount": "lots", "to": "a"}), "error"),
        (json!({"amount": 5, "Amount": 500, "to": "a"}), "error"),
    ] {
        assert_eq!(verdict(&policy, &tool("pay", args.clone())), expected, "{args}");
    }
    assert_eq!(verdict(&policy, &Call { args: Args::Unreadable("no"), ..request("POST a.test/") }), "error");
    let smuggled =
        Call { args: Args::Json(json!({"amount": 5, "to": "a"})), ..request("POST a.test/?amount=500") };
    assert_eq!(verdict(&policy, &smuggled), "error");
}

#[test]
fn a_repeated_query_parameter_has_no_one_value() {
    let policy = policy(&[r#"when="query.repo == 'ours'", action="allow""#]);
    assert_eq!(verdict(&policy, &request("GET a.test/?repo=ours&x=1&x=2")), "allowed");
    assert_eq!(verdict(&policy, &request("GET a.test/?repo=theirs&repo=ours")), "error");
}

#[test]
fn a_tool_rule_without_a_host_does_not_open_the_network() {
    let mut call = request("POST a.test/mcp");
    call.mcp = Some(Mcp { server: None, kind: McpKind::Tool, name: "echo".into() });
    assert_eq!(verdict(&policy(&[r#"tool="echo", action="allow""#]), &call), "no rule");
    let policy = policy(&[r#"host="a.test", tool="echo", action="allow""#]);
    assert_eq!(verdict(&policy, &call), "allowed");
    call.mcp = Some(Mcp { server: None, kind: McpKind::Session, name: "initialize".into() });
    assert_eq!(verdict(&policy, &call), "allowed");
    assert_eq!(verdict(&policy, &request("POST a.test/mcp")), "no rule");
}

#[test]
fn the_index_finds_what_trying_each_rule_alone_finds() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut pick = |choices: &'static str| random.choice(choices.split(' ').collect::<Vec<_>>()).unwrap();
    for _ in 0..20 {
        let rules: Vec<_> = (0..30)
            .map(|number| {
                let (host, path) = (
                    pick("a.test b.test *.test a.* * x.a.test *.a.test"),
                    pick("/a /a/ /a/* /A/b */b /a%2Fb /c* /a;x"),
                );
                format!(
                    r#"name="r{number}", host="{host}", path="{path}", agent="{}", action="deny""#,
                    pick("agent a* other")
                )
            })
            .collect();
        let rules: Vec<_> = rules.iter().map(String::as_str).collect();
        let (whole, alone) = (policy(&rules), rules.iter().map(|rule| policy(&[rule])).collect::<Vec<_>>());
        for _ in 0..40 {
            let call = request(&format!(
                "GET {}{}",
                pick("a.test b.test x.a.test c.org"),
                pick("/a /a/ /a/b /A/B/ /a%2fb /cc //a /a;y /z")
            ));
            let expected = alone
                .iter()
                .map(|policy| policy.decide(&call))
                .find(|found| *found != Err(Denial::NoMatchingRule));
            assert_eq!(
                whole.decide(&call),
                expected.unwrap_or(Err(Denial::NoMatchingRule)),
                "{}",
                call.target()
            );
        }
    }
}

#[test]
fn mistakes_name_the_cause_and_the_likely_fix() {
    for (keys, expected) in [
        (r#"hots = "a.test""#, "unknown key `hots`: did you mean `host`?"),
        (r#"method = "GTE""#, "unknown method `GTE`: did you mean `GET`?"),
        (r#"operation = "mcp.tol""#, "unknown operation `mcp.tol`: did you mean `mcp.tool`?"),
        (r#"when = "arg.x == 1""#, "unknown name `arg`: did you mean `args`?"),
        (r#"when = "path.startswith('/')""#, "unknown function `startswith`: did you mean `startsWith`?"),
        (r#"when = "1 > 2""#, "this condition is never true: "),
        (r#"when = "headers['X-Id'] == '1'""#, "header names are lower case here: write `x-id`: "),
        (
            r#"host = "https://a.test/v1""#,
            "a host has no scheme, path or prefix length: write `host = \"a.test\"`, and any path under `path`",
        ),
        (r#"path = "v1""#, "this can never match: a path starts with `/`: write `/v1`"),
        ("tool = []", "this can never match: it is empty: leave the key out to match everything"),
        ("irreversible = 'yes'", "found string \"yes\", expected true or false: "),
    ] {
        let source = format!("[[rule]]\naction = 'allow'\n{keys}");
        let mistake = compile(&source).err().unwrap().remove(0);
        assert_eq!(format!("{}: {}", mistake.message, mistake.help.unwrap_or_default()), expected);
        assert_eq!(source.get(..mistake.span.start).unwrap().matches('\n').count(), 2, "{keys}");
    }
}
