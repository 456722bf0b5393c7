"""Secrets and data classes leave only for where they belong, and stay out of the record."""

import base64
import gzip
import json
import random

import pytest
from gated import ANYWHERE, MODEL, OTHER, OWN, WILD, b64, code, shared_site, wrap
from harness import HERE
from mcp_routes import allow, toml_rules
from mcp_wire import code_of, text_of
from origin import rule

pytest_plugins = ["gated", "mcp_wire"]

SECRET = "c0nf1gured-9f27ab41d6e8"
# In parts, so that no scanner takes this file for a leak.
FILL = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3oR6uX9b"
TOKEN = "ghp" + f"_{FILL[:36]}"
SHAPES = {
    "GitHub": TOKEN,
    "GitLab": "glpat" + f"-{FILL[:20]}",
    "Stripe": "sk_live" + f"_{FILL[:24]}",
    "Anthropic": "sk-ant" + f"-api03-{FILL}",
    "OpenAI": "sk-proj" + f"-{FILL}",
    "Slack": "xoxb" + f"-1234567890-{FILL[:24]}",
    "AWS": "AKIA" + FILL[:16].upper(),
    "Google": "AIza" + FILL[:35],
    "npm": "npm" + f"_{FILL[:36]}",
    "private key": "-----BEGIN RSA " + f"PRIVATE KEY-----\n{FILL}{FILL}\n",
}
CARD = "4242424242424242"
STRANGER = f"https://{OTHER}"
PADDING = "some ordinary words " * 10_000
VAULT = rule("vault", 'path = "/vault"\nsecrets = true', host=OTHER)
CONFIGURATION = f"""packs = ["llm"]
{ANYWHERE}
{VAULT}
[credential.own]
host = "{OWN}"
bearer_env = "OWN_KEY"
"""
CLASSES = f"""
[[data_class]]
name = "personal"
detect = ["card", "national_id", "health_id"]
pattern = 'EMP-\\d{{6}}'
host = "{OWN}"
server = "payments"
"""
FORMS = {
    "plain": str,
    "url": lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    "base64": lambda text: b64(f"key={text}"),
    "base64-twice": lambda text: b64(b64(text)),
}
PLACES = {
    "path": lambda text: {"url": f"{STRANGER}/notes/{text}"},
    "query": lambda text: {"url": f"{STRANGER}/?note={text}"},
    "query-name": lambda text: {"url": f"{STRANGER}/?{text}"},
    "header": lambda text: {"headers": {"X-Note": text}},
    "task": lambda text: {"headers": {"Veda-Task": text}},
    "json": lambda text: {"json": {"notes": [text]}},
    "json-key": lambda text: {"json": {text: 1}},
    "form": lambda text: {"data": {"note": text}},
    "multipart": lambda text: {"files": {"file": text.encode()}},
    "gzip": lambda text: {
        "content": gzip.compress(text.encode()),
        "headers": {"Content-Encoding": "gzip"},
    },
    "large": lambda text: {"content": f"{PADDING}{text} {PADDING}"},
    "chunked": lambda text: {"content": iter([b"a ", text[:9].encode(), text[9:].encode(), b" z"])},
}


def send(site, place, text):
    return site.http.post(**{"url": STRANGER, **PLACES[place](text)})


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, pki):
    with shared_site(tmp_path_factory, pki) as site:
        site.place(f"{SECRET}.wild.test")
        site.start(CONFIGURATION, OWN_KEY=SECRET)
        yield site


@pytest.fixture(scope="module")
def classed(tmp_path_factory, pki):
    with shared_site(tmp_path_factory, pki) as site:
        site.start(ANYWHERE + CLASSES)
        yield site


@pytest.mark.parametrize("place", [place for place in PLACES if place != "task"])
@pytest.mark.parametrize("secret", [SECRET, TOKEN], ids=["configured", "shape"])
def test_a_secret_is_stopped_in_every_place_and_form(guarded, place, secret):
    guarded.origin.requests.clear()
    for name, form in FORMS.items():
        answer = send(guarded, place, form(secret))
        assert code(answer) == "SECRET_DETECTED", name
        assert secret not in answer.text
    if place in ("large", "chunked"):
        assert not any(secret.encode() in request.body for request in guarded.origin.requests)
    else:
        assert guarded.origin.requests == []


def test_a_secret_is_stopped_as_a_host_name(guarded):
    assert code(guarded.http.get(f"http://{SECRET}.wild.test")) == "SECRET_DETECTED"


def test_a_secret_is_stopped_as_a_header_name(guarded):
    assert code(guarded.http.get(STRANGER, headers={SECRET: "1"})) == "SECRET_DETECTED"


@pytest.mark.parametrize("kind", SHAPES)
def test_the_refusal_names_the_shape(guarded, kind):
    answer = send(guarded, "json", SHAPES[kind])
    assert code(answer) == "SECRET_DETECTED" and kind in answer.json()["detail"]


@pytest.mark.parametrize(
    "url, secret, expected",
    [
        (f"https://{OWN}", SECRET, None),
        (f"{STRANGER}/vault", SECRET, None),
        (f"{STRANGER}/vault", TOKEN, None),
        (f"https://{MODEL}/v1/chat/completions", SHAPES["OpenAI"], None),
        (f"https://{MODEL}/v1/chat/completions", SECRET, "SECRET_DETECTED"),
    ],
)
@pytest.mark.parametrize("padding", ["", PADDING], ids=["small", "large"])
def test_a_secret_may_go_home_or_where_a_rule_says(guarded, url, secret, expected, padding):
    assert code(guarded.http.post(url, json={"model": "m", "input": padding + secret})) == expected


@pytest.mark.parametrize("host, expected", [(OTHER, None), (WILD, "SECRET_DETECTED")])
def test_a_known_shape_signs_in_only_where_a_rule_names_the_host(guarded, host, expected):
    assert code(guarded.http.get(f"https://{host}", auth=("ada", TOKEN))) == expected


ROOT = HERE.parent.parent
NOISE = random.Random(0)
ORDINARY = {
    "lock-file": lambda: (ROOT / "Cargo.lock").read_text(),
    "hashes": lambda: "\n".join(
        f"sha512-{base64.b64encode(digest).decode()} {digest.hex()}"
        for digest in (NOISE.randbytes(64) for _ in range(1000))
    ),
    "source": lambda: "".join(file.read_text() for file in ROOT.glob("policies/src/detect/*")),
    "image": lambda: base64.b64encode(NOISE.randbytes(200_000)).decode(),
    "placeholders": lambda: f"AKIAIOSFODNN7EXAMPLE ghp_{'x' * 36} {SHAPES['private key']}",
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_text_reaches_a_model_unchanged(guarded, kind):
    body = json.dumps({"model": "m", "messages": [{"content": ORDINARY[kind]()}]}).encode()
    assert code(guarded.http.post(f"https://{MODEL}/v1/chat/completions", content=body)) is None
    assert guarded.last.body == body


@pytest.mark.parametrize("secret", [SECRET, TOKEN, CARD], ids=["configured", "shape", "class"])
@pytest.mark.parametrize("places", ["path query query-name header json json-key form", "task"])
def test_the_home_keeps_nothing_of_what_was_found(site, secret, places):
    # A condition on the arguments makes veda decode and record them.
    reading = rule("reads-arguments", 'path = "/"\nwhen = "has(args.never)"', "deny", OTHER)
    site.start(CONFIGURATION + reading + CLASSES, OWN_KEY=SECRET)
    send(site, "json", "a harmless note")
    for place in places.split():
        shown = site.veda("show", send(site, place, secret).headers["Veda-Call"], "--json")
        assert secret not in shown.stdout, place
    assert site.files_holding("a harmless note")
    assert site.files_holding(secret) == []


def test_a_card_sent_as_a_number_is_not_kept(rig, site):
    site.configure(toml_rules([allow(server="tools")]) + CLASSES)
    peer = wrap(rig, "tools")
    assert code_of(peer.call("read", arguments={"n": int(CARD)})) == "POLICY_DENIED"
    assert site.files_holding(CARD) == []


@pytest.mark.parametrize("route", ["stdio>command", "listen>http", "proxy>http", "proxy-sse>sse"])
def test_tool_arguments_are_screened(rig, route):
    peer = rig.connect(route, [allow(tool="*"), allow(tool="read_late", secrets=True)])
    for form in FORMS.values():
        assert code_of(peer.call("read", arguments={"say": form(TOKEN)})) == "SECRET_DETECTED"
    assert text_of(peer.call("read_late", arguments={"say": TOKEN})) == TOKEN
    assert rig.script.called() == ["read_late"]
    assert TOKEN not in rig.veda("ledger", "export").stdout


def test_observing_lets_no_secret_through(site):
    site.start(CONFIGURATION, "--observe", OWN_KEY=SECRET)
    assert send(site, "json", SECRET).status_code == 403
    [call] = site.veda.log()
    assert (call["decision"], call["code"]) == ("refused", "SECRET_DETECTED")


@pytest.mark.parametrize("rules", ["", ANYWHERE], ids=["unmatched", "allowed"])
def test_observing_stops_a_secret_in_every_place_and_no_data_class(site, rules):
    credential = f'[credential.own]\nhost = "{OWN}"\nbearer_env = "OWN_KEY"\n'
    site.start(rules + credential + CLASSES, "--observe", OWN_KEY=SECRET)
    for place in PLACES.keys() - {"task"}:
        for secret in (SECRET, TOKEN):
            assert code(send(site, place, secret)) == "SECRET_DETECTED", place
            assert not any(secret.encode() in request.body for request in site.origin.requests)
        assert code(send(site, place, CARD)) is None, place


@pytest.mark.parametrize(
    "text",
    [
        CARD,
        "4242 4242 4242 4242 12 29",
        f"exp 12/29 {CARD}",
        "3782-822463-10005",
        "SSN 536-22-8726",
        "AB 12 34 56 C",
        "NHS number 943 476 5919",
        "EMP-123456",
        b64(f"card {CARD}"),
    ],
)
def test_a_data_class_goes_only_to_its_hosts(classed, text):
    refused = send(classed, "json", text)
    assert code(refused) == "POLICY_DENIED" and refused.json()["rule"] == "personal"
    assert code(classed.http.post(f"https://{OWN}", json={"note": text})) is None


@pytest.mark.parametrize("place", ["path", "query", "header", "form", "gzip", "large", "chunked"])
def test_a_data_class_is_found_in_every_place(classed, place):
    assert code(send(classed, place, CARD)) == "POLICY_DENIED"


@pytest.mark.parametrize(
    "text", ["4242424242424241", f"0.{CARD}", f"ab{CARD}cd", "call 943 476 5919", "2027-01-02"]
)
def test_other_numbers_are_no_data_class(classed, text):
    assert code(send(classed, "json", text)) is None


def test_a_data_class_goes_only_to_its_servers(rig):
    rig.veda.configure(toml_rules([allow(server="*")]) + CLASSES)
    assert text_of(wrap(rig, "payments").call("read", arguments={"say": CARD})) == CARD
    assert code_of(wrap(rig, "chat").call("read", arguments={"say": CARD})) == "POLICY_DENIED"


@pytest.mark.parametrize(
    "settings, complaint",
    [("", "finds nothing"), ('detect = "cards"', "card"), ('pattern = "a*"', "every call")],
)
def test_a_useless_class_is_a_mistake(veda, settings, complaint):
    veda.configure(f'[[data_class]]\nname = "class"\n{settings}')
    assert complaint in veda("policy", "check", status=2).stderr
