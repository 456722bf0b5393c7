"""How veda signs in to read back, and that it keeps no credential."""

from base64 import b64encode

import pytest
from calls import as_form
from errands import CUSTOMER, MAIL, MESSAGE, REFUND, ROW, TICKET
from fakes.base import AGENT_TOKEN, VEDA_TOKEN
from fakes.oauth import GRANT, OAuth
from fakes.slack import CHANNEL


def assert_read_back_with(stage, headers):
    stage.fake.sign_ins.append(headers)
    assert stage.act().headers["Veda-Verdict"] == "PASS"
    assert {name: stage.fake.requests[-1].headers[name] for name in headers} == headers


def assert_never_stored(stage, *secrets):
    """Both while the proxy runs and after it has stopped."""
    for step in (stage.logged, stage.veda.stop_all):
        step()
        for path in filter(lambda path: path.is_file(), stage.veda.home.rglob("*")):
            assert not [secret for secret in secrets if secret.encode() in path.read_bytes()], path


def test_a_credential_in_named_headers(stage_for):
    stage = stage_for(ROW)
    stage.configure(credential='header = ["apikey", "X-Api-Key"]\nvalue_env = "PROVIDER_KEY"')
    assert_read_back_with(stage, {"apikey": VEDA_TOKEN, "X-Api-Key": VEDA_TOKEN})


def test_a_basic_credential(stage_for):
    stage = stage_for(TICKET)
    stage.veda.env["LOGIN"] = "veda:pass:word"
    stage.configure(credential='basic_env = "LOGIN"')
    assert_read_back_with(
        stage, {"Authorization": f"Basic {b64encode(b'veda:pass:word').decode()}"}
    )


def test_a_credential_in_a_file_can_be_rotated(stage_for, tmp_path):
    stage, file = stage_for(REFUND), tmp_path / "key"
    file.touch(0o600)
    stage.configure(credential=f'bearer_file = "{file}"')
    for key in ("first-key-0a1b2c", "second-key-3d4e5f"):
        file.write_text(f"{key}\n")
        assert_read_back_with(stage, {"Authorization": f"Bearer {key}"})


def test_an_oauth_token_is_refreshed_once_and_reused(stage_for, request):
    stage, issuer = stage_for(MAIL), OAuth()
    request.addfinalizer(issuer.stop)
    stage.veda.env |= {"REFRESH": GRANT["refresh_token"], "CLIENT": GRANT["client_secret"]}
    stage.configure(
        credential=f"""token_url = "http://{issuer.host}/token"
        client_id = "{GRANT["client_id"]}"
        client_secret_env = "CLIENT"
        refresh_token_env = "REFRESH"
        """
    )
    for _ in range(2):
        assert_read_back_with(stage, {"Authorization": f"Bearer {VEDA_TOKEN}"})
    assert len(issuer.requests) == 1
    assert_never_stored(stage, VEDA_TOKEN, GRANT["refresh_token"], GRANT["client_secret"])


def test_the_calls_own_credential_is_borrowed_and_never_stored(stage_for):
    stage = stage_for(CUSTOMER)
    stage.configure(credential=None)
    assert_read_back_with(stage, {"Authorization": f"Bearer {AGENT_TOKEN}"})
    assert_never_stored(stage, AGENT_TOKEN)


def test_a_credential_in_the_body_is_never_stored(stage_for):
    stage = stage_for(MESSAGE)
    stage.configure(credential=None)
    call = as_form("/api/chat.postMessage", channel=CHANNEL, text=MESSAGE.value, token=AGENT_TOKEN)
    assert stage.act(call).headers["Veda-Verdict"] == "PASS"
    assert_never_stored(stage, AGENT_TOKEN)


@pytest.mark.parametrize("key", [None, "a-revoked-key"])
def test_without_a_good_credential_a_claim_is_inconclusive(stage_for, key):
    stage = stage_for(REFUND)
    if key:
        stage.veda.env["PROVIDER_KEY"] = key
    else:
        stage.configure(credential=None)
    stage.act(stage.call(marker=stage.open_record()))
    [check] = stage.verify()["checks"]
    assert check["verdict"] == "INCONCLUSIVE"
    assert "credential" in check["reason"]


def test_a_borrowed_credential_is_gone_after_a_restart(stage_for):
    stage = stage_for(REFUND)
    stage.configure(rule="", credential=None)
    stage.act_and_crash()
    report = stage.report("--call", stage.call_id)
    assert report["verdict"] == "INCONCLUSIVE"
    assert "credential" in report["reason"]
