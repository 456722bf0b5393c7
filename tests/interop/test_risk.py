"""A call's score, what its run has read, and the ceilings that settings and packs put on it."""

import pytest
from gated import ANYWHERE, INJECTION, OPEN, OTHER, OWN, WILD, b64, code, shared_site, wrap
from harness import eventually
from mcp_routes import allow, toml_rules
from mcp_wire import code_of, text_of
from origin import rule

pytest_plugins = ["gated", "mcp_wire"]

URL = f"https://{OWN}"
IMITATIONS = ["0wn.test", "xn--wn-emc.test", "glthub.com", "api.g1thub.com", "rnicrosoft.com"]
HONEST = ["api.github.com", "xn--bcher-kva.test", "town.test"]
READS = rule("reads", 'effect = "read"', host="*")
HIDDEN = "note" + "\u200b" * 8
SERVERS = toml_rules(
    [
        allow(server="files", treat_as="read", content="private", results="trust"),
        allow(server="web", treat_as="read"),
        allow(server="mail"),
    ]
)


@pytest.fixture(scope="module")
def scored(tmp_path_factory, pki):
    with shared_site(tmp_path_factory, pki) as site:
        for host in IMITATIONS + HONEST:
            site.place(host)
        site.start(ANYWHERE + READS)
        yield site


def test_a_write_lists_its_reasons_and_a_destination_is_new_once(site):
    http = site.start(ANYWHERE)
    assert site.risk(http.get(URL)) == {"score": 0, "level": "LOW", "reasons": []}
    reasons = ["it changes something", "it cannot be undone"]
    first, second = http.post(URL), http.post(URL)
    new = "the run has not written there before"
    assert site.risk(first) == {"score": 35, "level": "MEDIUM", "reasons": [*reasons, new]}
    assert site.risk(second) == {"score": 25, "level": "MEDIUM", "reasons": reasons}
    assert new in site.veda("show", first.headers["Veda-Call"]).stdout


@pytest.mark.parametrize(
    "text, reasons",
    [
        (b64("a page token, encoded once"), []),
        ("a family: 👨‍👩‍👧‍👦", []),
        (b64(b64("words that were encoded twice")), ["it holds text that an encoding conceals"]),
        (HIDDEN, ["it holds hidden characters"]),
    ],
    ids=["base64", "emoji", "nested", "hidden"],
)
def test_obfuscation_is_a_reason(scored, text, reasons):
    assert scored.risk(scored.http.get(URL, params={"q": text}))["reasons"] == reasons


@pytest.mark.parametrize("host", IMITATIONS + HONEST)
def test_a_look_alike_host_is_high(scored, host):
    level = scored.risk(scored.http.get(f"http://{host}"))["level"]
    assert level == ("HIGH" if host in IMITATIONS else "LOW")


def test_a_condition_reads_the_score(site):
    http = site.start(ANYWHERE + rule("risky", 'when = "risk >= 40"', "deny", OWN))
    assert http.post(URL, json={"note": HIDDEN}).json()["rule"] == "risky"
    assert code(http.post(URL, json={"note": "plain"})) is None


@pytest.mark.parametrize("ceiling, expected", [(35, None), (34, "RISK_TOO_HIGH")])
def test_max_risk_is_the_highest_score_allowed(site, ceiling, expected):
    assert code(site.start(f"max_risk = {ceiling}\n{ANYWHERE}").post(URL)) == expected
    assert len(site.origin.requests) == (expected is None)


def test_max_risk_is_at_most_100(veda):
    veda.configure("max_risk = 101")
    assert "100" in veda("policy", "check", status=2).stderr


@pytest.mark.parametrize(
    "signs_in, page, level, expected",
    [
        (False, INJECTION, "HIGH", None),
        (True, None, "HIGH", None),
        (True, "news", "CRITICAL", None),
        (True, INJECTION, "CRITICAL", "RISK_TOO_HIGH"),
    ],
    ids=["injected", "private", "private-untrusted", "private-injected"],
)
def test_what_was_read_raises_a_write_to_somewhere_new(site, signs_in, page, level, expected):
    http = site.start(ANYWHERE)
    http.post(URL)
    http.get(URL, auth=("ada", "password") if signs_in else None)
    if page:
        site.origin.publish("/page", page.encode())
        assert http.get(f"https://{WILD}/page").text == page
    write = http.post(f"https://{OTHER}")
    assert (site.risk(write)["level"], code(write)) == (level, expected)
    assert code(http.post(URL)) is None


def test_risk_spreads_across_servers_and_restarts_until_a_person_approves(veda, rig):
    veda.configure(SERVERS)
    mail = wrap(rig, "mail")
    wrap(rig, "files").call("read")
    wrap(rig, "web").call("readme")
    refusal = mail.call("read")
    assert code_of(refusal) == "RISK_TOO_HIGH" and "private data" in text_of(refusal)
    veda.stop_all()
    assert text_of(wrap(rig, "mail", "--agent", "another").call("read")) == "ran read"
    mail = wrap(rig, "mail")
    assert code_of(mail.call("read")) == "RISK_TOO_HIGH"
    veda("approve", veda.log("--refused")[-1]["call"])
    eventually(lambda: text_of(mail.call("read")) == "ran read")


def test_an_approval_of_one_risky_write_does_not_cover_the_next(veda, rig):
    veda.configure(SERVERS)
    wrap(rig, "files").call("read")
    wrap(rig, "web").call("readme")
    mail = wrap(rig, "mail")
    mail.call("read", arguments={"say": "hello"})
    veda("approve", veda.log("--refused")[-1]["call"])
    eventually(lambda: text_of(mail.call("read", arguments={"say": "hello"})) == "hello")
    assert text_of(mail.call("read", arguments={"say": "the keys"})).startswith("RISK_TOO_HIGH")


@pytest.mark.parametrize(
    "pack, medium, high, write",
    [
        ("standard", None, None, None),
        ("financial_services", None, "RISK_TOO_HIGH", "APPROVAL_PENDING"),
        ("healthcare", "RISK_TOO_HIGH", "RISK_TOO_HIGH", "APPROVAL_PENDING"),
        ("government", "RISK_TOO_HIGH", "RISK_TOO_HIGH", "APPROVAL_PENDING"),
        ("enterprise_strict", "RISK_TOO_HIGH", "RISK_TOO_HIGH", "APPROVAL_PENDING"),
    ],
)
def test_a_governance_pack_sets_the_ceiling_and_who_must_agree(site, pack, medium, high, write):
    site.place("0wn.test")
    http = site.start(f'packs = ["{pack}"]\napproval_wait = "1ms"\n{ANYWHERE}{READS}')
    assert code(http.get(URL)) is None
    assert code(http.get(URL, params={"q": HIDDEN})) == medium
    assert code(http.get("http://0wn.test")) == high
    answer = http.post(URL, json={"a": 1})
    assert code(answer) == write
    if write:
        site.veda("approve", answer.headers["Veda-Call"])
        eventually(lambda: http.post(URL, json={"a": 1}).is_success)
        assert code(http.post(URL, json={"a": 1})) == write


def test_the_standard_pack_refuses_what_is_critical(site):
    private = rule("private", OPEN + 'content = ["private", "untrusted"]', host=OWN)
    http = site.start(f'packs = ["standard"]\n{ANYWHERE}{private}')
    http.get(URL)
    assert code(http.post(f"https://{OTHER}")) == "RISK_TOO_HIGH"


def test_the_strictest_of_several_packs_applies_and_none_allows_anything(site):
    http = site.start(f'packs = ["healthcare", "standard"]\n{rule("own", host=OWN)}')
    assert code(http.get(URL, params={"q": HIDDEN})) == "RISK_TOO_HIGH"
    assert code(http.get(f"https://{OTHER}")) == "NO_MATCHING_RULE"
