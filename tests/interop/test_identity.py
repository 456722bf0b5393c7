"""Agents that prove who they are with a signed token, and the places that they may call from."""

import json
import time

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from gated import OTHER, OWN, code, shared_site
from harness import eventually
from origin import rule

pytest_plugins = ["gated"]

ISSUER = f"https://{OTHER}"
URL = f"http://{OWN}"
KEYS = {
    "RS256": rsa.generate_private_key(65537, 2048),
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}
SHARED = "a symmetric key that the issuer published"
DISCOVERY = "/.well-known/openid-configuration"


def key_set(*algorithms):
    def public(name):
        key = jwt.get_algorithm_by_name(name).to_jwk(KEYS[name].public_key(), as_dict=True)
        return {**key, "kid": name}

    shared = {"kty": "oct", "k": jwt.utils.base64url_encode(SHARED.encode()).decode()}
    return {"keys": [*map(public, algorithms), shared]}


def token(algorithm="ES256", key=None, kid=None, life=600, **claims):
    claims = {"iss": ISSUER, "aud": "veda", "sub": "bot", "exp": int(time.time()) + life, **claims}
    claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(claims, key or KEYS.get(algorithm), algorithm, {"kid": kid or algorithm})


def agent(name, subject, *origins):
    settings = f'issuer = "corp"\nsubject = "{subject}"\norigins = {json.dumps(origins)}'
    return f"[agent.{name}]\n{settings}\n"


def configuration(settings=""):
    return f"""{rule("reads", host=OWN)}
[issuer.corp]
url = "{ISSUER}"
audience = "veda"
subjects = ["system:serviceaccount:ci:*", "bill*"]
{settings}
{agent("billing", "bot")}
{agent("team", "team-*")}
{agent("lead", "team-lead")}
{agent("near", "near", "127.0.0.0/8")}
{agent("far", "far", "10.0.0.0/8")}
{agent("web", "web", "https://App.test/")}
"""


def publish(site, *algorithms):
    site.publish_json(DISCOVERY, {"issuer": ISSUER, "jwks_uri": f"{ISSUER}/keys"})
    site.publish_json("/keys", key_set(*algorithms))


@pytest.fixture(scope="module")
def corp(tmp_path_factory, pki):
    with shared_site(tmp_path_factory, pki) as site:
        publish(site, *KEYS)
        site.start(configuration())
        yield site


@pytest.mark.parametrize(
    "options, name",
    [
        *[({"algorithm": algorithm}, "billing") for algorithm in KEYS],
        ({"aud": ["other", "veda"]}, "billing"),
        ({"sub": "team-7"}, "team"),
        ({"sub": "team-lead"}, "lead"),
        ({"sub": "system:serviceaccount:ci:builder"}, "system:serviceaccount:ci:builder"),
    ],
)
def test_a_signed_token_names_its_agent(corp, options, name):
    answer = corp.client(token(**options)).get(f"https://{OWN}")
    assert answer.status_code == 200, answer.text
    assert corp.veda.json("show", answer.headers["Veda-Call"])["agent"] == name
    assert "Proxy-Authorization" not in corp.last.headers
    assert corp.origin.targets.count("/keys") == 1


FORGER = ec.generate_private_key(ec.SECP256R1())
BAD = {
    "expired": {"life": -60},
    "endless": {"exp": None},
    "early": {"nbf": 2**33},
    "wrong-audience": {"aud": "other"},
    "no-audience": {"aud": None},
    "wrong-issuer": {"iss": f"https://{OWN}"},
    "unknown-subject": {"sub": "stranger"},
    "no-subject": {"sub": None},
    "another-agents-name": {"sub": "billing"},
    "forged": {"key": FORGER},
    "unsigned": {"algorithm": "none", "kid": "ES256"},
    "symmetric": {"algorithm": "HS256", "key": SHARED},
    "symmetric-with-a-public-key-id": {"algorithm": "HS256", "key": SHARED, "kid": "RS256"},
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_token_is_refused(corp, fault):
    bad = token(**BAD[fault])
    answer = corp.client(bad).get(f"{URL}/{fault}")
    assert (answer.status_code, code(answer)) == (407, "AGENT_UNKNOWN")
    assert bad not in answer.text and f"/{fault}" not in corp.origin.targets


@pytest.mark.parametrize("text", [None, "not-a-token", "a.b.c", "e30.e30."])
def test_what_is_no_token_is_refused(corp, text):
    assert code(corp.client(text).get(URL)) == "AGENT_UNKNOWN"


def test_a_token_serves_as_the_password_in_a_proxy_url(corp):
    proxy = f"http://lead:{token()}@{corp.ready['proxy']}"
    answer = httpx.get(URL, proxy=proxy, trust_env=False, verify=False)
    assert corp.veda.json("show", answer.headers["Veda-Call"])["agent"] == "billing"


def test_a_token_that_expires_stops_serving_in_an_open_tunnel(corp):
    # Clocks may differ by 30 seconds.
    http = corp.client(token(life=-28))
    assert code(http.get(f"https://{OWN}")) is None
    assert eventually(lambda: code(http.get(f"https://{OWN}"))) == "AGENT_UNKNOWN"


@pytest.mark.parametrize(
    "subject, url, origin, expected",
    [
        ("near", URL, None, None),
        ("far", URL, None, "ORIGIN_DENIED"),
        ("web", URL, "https://app.test", None),
        ("web", f"https://{OWN}", "https://app.test", None),
        ("web", URL, "https://app.test.other.test", "ORIGIN_DENIED"),
        ("web", URL, None, "ORIGIN_DENIED"),
    ],
)
def test_an_agent_calls_only_from_its_origins(corp, subject, url, origin, expected):
    headers = {"X-Forwarded-For": "10.0.0.1", **({"Origin": origin} if origin else {})}
    assert code(corp.client(token(sub=subject)).get(url, headers=headers)) == expected


def test_rotated_keys_are_fetched_but_not_for_every_token(site):
    publish(site, "ES256")
    site.start(configuration(f'jwks_url = "{ISSUER}/keys"'))
    assert code(site.client(token()).get(URL)) is None
    publish(site, "RS256")
    rotated = site.client(token("RS256"))
    eventually(lambda: rotated.get(URL).is_success)
    assert code(site.client(token(jti="new")).get(URL)) == "AGENT_UNKNOWN"
    assert site.origin.targets.count("/keys") == 2 and DISCOVERY not in site.origin.targets


def test_a_key_file_needs_no_issuer_and_is_reloaded(site):
    file, signed = site.veda.folder / "keys.json", token()
    file.write_text(json.dumps(key_set("ES256")))
    site.start(configuration('jwks_file = "keys.json"'))
    http = site.client(signed)
    assert code(http.get(URL)) is None
    file.write_text(json.dumps(key_set("RS256")))
    assert eventually(lambda: code(http.get(URL))) == "AGENT_UNKNOWN"
    assert set(site.origin.targets) == {"/"}
    assert site.files_holding(signed.rpartition(".")[2]) == []


def test_an_issuer_that_gives_no_keys_lets_no_one_in(site):
    site.start(configuration())
    answer = site.client(token()).get(URL)
    assert code(answer) == "AGENT_UNKNOWN" and "jwks_uri" in answer.json()["detail"]


@pytest.mark.parametrize(
    "settings, complaint",
    [
        ('jwks_file = "keys.json"', "public key"),
        ('[agent.a]\nissuer = "crop"\nsubject = "a"', "corp"),
        ('[agent.a]\nissuer = "corp"', "subject"),
        (agent("a", "a", "app.test"), "not an origin"),
    ],
)
def test_mistakes_are_explained(veda, settings, complaint):
    (veda.folder / "keys.json").write_text(json.dumps(key_set()))
    veda.configure(configuration(settings))
    assert complaint in veda("policy", "check", status=2).stderr
