"""Verdicts are reproduced from kept evidence, and gaps in a contract are pointed out."""

import json

import faults
import pytest
from errands import CUSTOMER, REFUND


@pytest.fixture
def stage(stage_for):
    return stage_for(REFUND)


@pytest.mark.parametrize("verdict", ["PASS", "FAIL"])
def test_replay_gives_the_same_verdict_without_asking_the_provider(stage, verdict):
    if verdict == "FAIL":
        stage.fake.on_write = faults.altering(stage.fake, REFUND.spoil)
    stage.act()
    report, saved = stage.verify(), stage.veda.work / "report.json"
    saved.write_text(json.dumps(report))
    stage.veda.stop_all()
    stage.fake.things.clear()
    stage.fake.requests.clear()

    assert report["verdict"] == verdict
    assert stage.report("--call", stage.call_id, "--replay")["verdict"] == verdict
    assert stage.report("--run", report["run"], "--replay")["checks"] == report["checks"]
    assert stage.report("--replay", saved)["checks"] == report["checks"]
    assert stage.fake.requests == []


def test_replay_refuses_evidence_that_was_tampered_with(stage):
    stage.fake.on_write = faults.altering(stage.fake, lambda refund: refund.update(amount=4100))
    assert stage.act().headers["Veda-Verdict"] == "FAIL"
    stage.veda.stop_all()
    kept, forged = b'"amount":4100', b'"amount":4200'
    files = [path for path in stage.veda.home.rglob("*.jsonl") if kept in path.read_bytes()]
    assert files
    for path in files:
        path.write_bytes(path.read_bytes().replace(kept, forged))

    assert "TAMPERED" in stage.veda("verify", "--call", stage.call_id, "--replay", status=1).stderr


def test_suggestions_close_the_gaps_in_a_contract(stage):
    stage.act()
    loose = f'[[check]]\nname = "done"\noperation = "{REFUND.operation}"'
    additions = [one["toml"] for one in stage.verify("--suggest", checks=[loose])["suggestions"]]
    assert "count = 1" in additions
    assert any('"/amount"' in addition for addition in additions)

    report = stage.verify("--suggest", checks=[loose, *additions])
    assert (report["verdict"], report["suggestions"]) == ("PASS", [])


def test_a_write_that_no_check_covers_is_suggested(stage):
    stage.act()
    stage.act(CUSTOMER.call(CUSTOMER.value))
    suggestions = stage.verify("--suggest")["suggestions"]
    assert any(CUSTOMER.operation in suggestion["toml"] for suggestion in suggestions)
