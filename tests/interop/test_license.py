"""Licence keys, the sovereign keys that they admit, and the manifest for other runtimes."""

import json

import jsonschema
import pytest
from governed import code, draft, table
from harness import HERE
from origin import READS

pytest_plugins = ["governed"]

VECTORS = json.loads((HERE.parent / "vectors/ledger.json").read_text())
KEY, SECRET = VECTORS["license_key"], VECTORS["license_secret"]
ISSUED, EXPIRES = "2027-01-01T00:00:00Z", "2028-01-01T00:00:00Z"


def issue(veda, expires, *options, secret=SECRET):
    words = ["license", "issue", "--customer", "cust-1", "--expires", expires, *options]
    return veda(*words, env=veda.env | {"VEDA_LICENSE_SECRET": secret}).stdout.strip()


def test_the_key_in_the_vectors_is_written_and_read(veda):
    assert issue(veda, EXPIRES, "--id", "lic-1", "--at", ISSUED) == KEY
    assert "VEDA_LICENSE_SECRET" in veda("license", "verify", KEY, status=2).stderr
    veda.env["VEDA_LICENSE_SECRET"] = SECRET
    read = veda.json("license", "verify", "--at", ISSUED, input=f"\ufeff{KEY}\r\n")
    assert read["valid"] and read["claims"]["customer_id"] == "cust-1"
    for key, at, reason in [
        (KEY, EXPIRES, "expired"),
        (KEY.replace(".eyJj", ".eyJk"), ISSUED, "not issued"),
        (KEY[:-2], ISSUED, "not issued"),
        ("veda_pro_v1.é", ISSUED, "not a licence key"),
    ]:
        assert reason in veda.json("license", "verify", key, "--at", at, status=1)["reason"]


@pytest.mark.parametrize("has_secret", [True, False])
def test_licences_decide_which_sovereign_keys_are_accepted(veda, stage, has_secret):
    stage.configure(READS)
    veda.env |= {"VEDA_LICENSE_SECRET": SECRET} if has_secret else {}
    agent = stage.agent()
    for key, is_accepted in [
        ("veda_local_free", True),
        (issue(veda, "2999-01-01"), has_secret),
        (issue(veda, "2001-01-01", "--at", "2000-01-01T00:00:00Z"), False),
        (issue(veda, "2999-01-01", secret="another-secret"), False),
        (f"veda_pro_{'ab' * 16}", not has_secret),
    ]:
        answer = agent.get("/", headers=stage.handoff(draft(sovereign_key=key)))
        assert code(answer) == (200 if is_accepted else "SOVEREIGN_KEY_INVALID"), key


def test_the_manifest_describes_real_envelopes_agents_and_workflows(veda, stage):
    steps = table("step", name="b", needs=["a"], path="/b") + table("step", name="a", path="/a")
    (veda.folder / "flow.toml").write_text(f'name = "flow"\n{steps}')
    stage.configure('workflows = ["flow.toml"]', READS)
    call = stage.agent().get("/").headers["Veda-Call"]
    veda.stop_all()
    veda.env["PLANNER_TOKEN"] = "a-token-that-stays-private"
    stage.configure('workflows = ["flow.toml"]', '[agent.planner]\ntoken_env = "PLANNER_TOKEN"')
    manifest = veda.json("status", "--manifest")
    assert [agent["name"] for agent in manifest["agents"]] == ["planner"]
    assert veda.env["PLANNER_TOKEN"] not in json.dumps(manifest)
    assert [step["needs"] for step in manifest["workflows"][0]["steps"]] == [[], ["a"]]
    schema, own = manifest["envelope_schema"], veda.json("show", call)["handoff"]
    jsonschema.validate(own, schema)
    validator = jsonschema.validators.validator_for(schema)(schema)
    validator.validate(own | {"sovereign_key": KEY})
    for wrong in ({"phase": "3"}, {"extra": 1}, {"nonce": "x"}, {"governance": {}}):
        assert not validator.is_valid(own | wrong), wrong
    for vector in json.loads((HERE.parent / "vectors/handoff.json").read_text())["envelopes"]:
        assert vector["codes"] or validator.is_valid(vector["envelope"]), vector["name"]
