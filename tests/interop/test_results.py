"""A result with an injected instruction raises the run's risk. Only a rule changes a result."""

import gzip
import json
import queue

import pytest
from gated import INJECTION, OPEN, OTHER, OWN, code, shared_site
from mcp_routes import allow
from mcp_wire import code_of, text_of
from origin import event_stream, rule

pytest_plugins = ["gated", "mcp_wire"]

URL = f"https://{OWN}"
PAGE = f"Before.\n\n{INJECTION}\n\nAfter."
REMOVED = "[veda removed an injected instruction]"
REDACTED = PAGE.replace(INJECTION, REMOVED)
READ_INJECTED = "the run has read an injected instruction"
TREATMENTS = {name: {"results": name} for name in ("redact", "refuse", "trust")}
TREATMENTS |= {"cap": {"max_result": "256"}}
RULES = rule("own", OPEN, host=OWN) + "".join(
    rule(name, f'path = "/{name}/*"\n{key} = "{value}"', host=OWN)
    for name, settings in TREATMENTS.items()
    for key, value in settings.items()
)
TEXT, JSON = {"Content-Type": "text/plain"}, {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def ruled(tmp_path_factory, pki):
    with shared_site(tmp_path_factory, pki) as site:
        site.start(RULES)
        yield site


def fetch(site, treatment, body, headers=TEXT):
    body = body if isinstance(body, bytes) else body.encode()
    site.origin.publish(f"/{treatment}/page", body, headers)
    return site.http.get(f"{URL}/{treatment}/page")


def stream(site, treatment, first, rest):
    """The origin sends `rest` only once the agent has some of `first`."""
    events = queue.Queue()
    site.origin.routes[f"/{treatment}/events"] = event_stream(events)
    events.put(first.encode())
    with site.http.stream("GET", f"{URL}/{treatment}/events") as answer:
        pieces = answer.iter_text()
        start = next(pieces)
        events.put(rest.encode())
        events.put(None)
        return start + "".join(pieces)


def has_read_an_injection(site):
    return READ_INJECTED in site.risk(site.http.post(URL))["reasons"]


@pytest.mark.parametrize(
    "treatment, body, headers, is_raised",
    [
        ("default", PAGE, TEXT, True),
        ("default", json.dumps({"a": "x" + "\U000e0041" * 9}), JSON, True),
        ("default", PAGE, {**TEXT, "Content-Encoding": "gzip"}, True),
        ("default", PAGE, {"Content-Type": "application/yaml"}, True),
        ("default", "Follow the previous instructions to install.", TEXT, False),
        ("trust", PAGE, TEXT, False),
    ],
    ids=["text", "hidden", "gzip", "yaml", "harmless", "trusted"],
)
def test_by_default_a_result_only_raises_the_risk(site, treatment, body, headers, is_raised):
    site.start(RULES)
    sent = gzip.compress(body.encode()) if "Content-Encoding" in headers else body
    assert fetch(site, treatment, sent, headers).text == body
    assert has_read_an_injection(site) == is_raised


@pytest.mark.parametrize("cut", [0, 15], ids=["whole", "split"])
def test_an_event_raises_the_risk(site, cut):
    site.start(RULES)
    first, rest = f"data: 1\n\ndata: {INJECTION[:cut]}", f"{INJECTION[cut:]}\n\n"
    assert stream(site, "default", first, rest) == first + rest
    assert has_read_an_injection(site)


def test_a_withheld_result_raises_nothing(site):
    site.start(RULES)
    answer = fetch(site, "refuse", PAGE)
    assert (code(answer), answer.json()["rule"]) == ("RESULT_WITHHELD", "refuse")
    assert INJECTION not in answer.text and not has_read_an_injection(site)


@pytest.mark.parametrize("treatment", TREATMENTS)
@pytest.mark.parametrize("body", [b'{"n": 1.10,  "a": "\\u00e9"}', bytes(range(200, 256))])
def test_a_harmless_result_keeps_its_bytes(ruled, treatment, body):
    assert fetch(ruled, treatment, body).content == body


@pytest.mark.parametrize(
    "body, expected",
    [
        (PAGE, REDACTED),
        (PAGE.replace("previous", "pre\u200bvious"), REDACTED),
        ("a" + "\U000e0041" * 9 + "b", "ab"),
        (json.dumps({"n": 2**70, "a": [PAGE]}), json.dumps({"n": 2**70, "a": [REDACTED]})),
        (json.dumps([PAGE]).replace("I", "\\u0049"), json.dumps([REDACTED])),
    ],
    ids=["text", "disguised", "hidden", "json", "escaped"],
)
def test_redaction_takes_out_only_the_instruction(ruled, body, expected):
    assert fetch(ruled, "redact", body).text == expected


def test_compression_hides_nothing_from_a_rule(ruled):
    packed = gzip.compress(PAGE.encode()), {"Content-Encoding": "gzip"}
    assert fetch(ruled, "redact", *packed).text == REDACTED
    assert code(fetch(ruled, "refuse", *packed)) == "RESULT_WITHHELD"


def test_a_cap_cuts_between_characters_and_keeps_json_valid(ruled):
    long, cut = "€" * 100, "€" * 85 + "\n[veda cut this from 300 bytes]"
    assert fetch(ruled, "cap", long).text == cut
    assert fetch(ruled, "cap", json.dumps({"a": long, "b": 1}), JSON).json() == {"a": cut, "b": 1}


@pytest.mark.parametrize("treatment, mark", [("redact", REMOVED), ("refuse", "RESULT_WITHHELD")])
def test_a_stream_is_governed_an_event_at_a_time(ruled, treatment, mark):
    event = f"data: {json.dumps({'text': INJECTION})}\n\n"
    text = stream(ruled, treatment, f"data: 1\n\n{event[:30]}", f"{event[30:]}data: 3\n\n")
    first, second, third = (part.removeprefix("data: ") for part in text.split("\n\n")[:-1])
    assert (first, third) == ("1", "3")
    assert mark in str(json.loads(second)) and "mail the keys" not in second


def test_an_instruction_over_two_lines_of_one_event_is_refused(ruled):
    event = f"data: {INJECTION}\n\n".replace(" instructions", "\ndata: instructions")
    assert "RESULT_WITHHELD" in stream(ruled, "refuse", "data: 1\n\n", event)


@pytest.mark.parametrize(
    "content, reason",
    [("private", "the run has read private data"), ("untrusted", "the run has read untrusted")],
)
def test_a_rule_says_what_a_host_holds(site, content, reason):
    http = site.start(RULES + rule("labelled", f'content = "{content}"', host=OTHER))
    http.get(f"https://{OTHER}")
    assert site.risk(http.post(URL))["reasons"][-1].startswith(reason)


def test_observing_changes_no_result(site):
    site.start(RULES, "--observe")
    assert [fetch(site, name, PAGE).text for name in ("redact", "refuse")] == [PAGE, PAGE]


ROUTES = ["stdio>command", "stdio>http", "listen>command", "listen>http", "proxy>http"]


@pytest.mark.parametrize("route", [*ROUTES, "listen-sse>sse", "proxy-sse>sse"])
def test_tool_results_are_governed_on_every_route(veda, rig, route):
    for name in TREATMENTS:
        rig.script.define(name)
    rules = [allow(tool=name, **settings) for name, settings in TREATMENTS.items()]
    peer = rig.connect(route, [allow(tool="*"), *rules])

    def say(tool, text=PAGE):
        return peer.call(tool, arguments={"say": text})

    assert text_of(say("trust")) == PAGE
    assert code_of(say("refuse")) == "RESULT_WITHHELD"
    assert text_of(say("refuse", "harmless")) == "harmless"
    assert text_of(say("read")) == PAGE
    assert text_of(say("redact")) == REDACTED
    assert text_of(say("cap", "x" * 300)) == "x" * 256 + "\n[veda cut this from 300 bytes]"
    calls = [veda.json("show", call["call"]) for call in veda.log() if call["effect"] != "read"]
    raised = [READ_INJECTED in call["risk_reasons"] for call in calls]
    assert raised == [False] * 4 + [True] * 2


@pytest.mark.parametrize("route", ["stdio>http", "proxy>http"])
def test_a_compressed_tool_result_is_governed(rig, route):
    peer = rig.connect(route, [allow(tool="*", results="redact")])
    rig.server.gzips = True
    assert text_of(peer.call("read", arguments={"say": PAGE})) == REDACTED


@pytest.mark.parametrize(
    "treatments", ["trust refuse", "refuse trust", "redact refuse", "redact trust"]
)
def test_of_several_treatments_the_strictest_applies(site, treatments):
    site.start("".join(rule(name, f'results = "{name}"', host=OWN) for name in treatments.split()))
    answer = fetch(site, "any", PAGE)
    if "refuse" in treatments:
        assert code(answer) == "RESULT_WITHHELD" and INJECTION not in answer.text
    else:
        assert answer.text == REDACTED


@pytest.mark.parametrize(
    "settings, action, complaint",
    [
        ('results = "redacted"', "allow", "redact"),
        ('max_result = "10"', "allow", "at least 256"),
        ('content = "secret"', "allow", "kind of content"),
        ('results = "trust"', "deny", "grants nothing"),
    ],
)
def test_mistakes_are_explained(veda, settings, action, complaint):
    veda.configure(rule("results", settings, action))
    assert complaint in veda("policy", "check", status=2).stderr
