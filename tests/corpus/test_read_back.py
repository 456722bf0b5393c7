"""When a write is read back, and what the agent and the provider see of that."""

import faults
import pytest
from errands import REFUND
from harness import eventually


@pytest.fixture
def stage(stage_for):
    return stage_for(REFUND)


def test_a_waiting_rule_gives_the_verdict_with_the_answer(stage):
    assert stage.act().headers["Veda-Verdict"] == "PASS"
    stage.fake.on_write = faults.forgetting(stage.fake)
    answer = stage.act()
    assert (answer.status, answer.headers["Veda-Verdict"]) == (200, "FAIL")


def test_otherwise_the_verdict_follows_the_answer(stage):
    stage.configure(rule="")
    assert "Veda-Verdict" not in stage.act().headers
    assert stage.logged().items() >= {"verdict": "PASS", "confidence": "EXACT"}.items()


def test_a_lost_answer_is_settled_by_the_marker(stage):
    stage.fake.on_write = faults.hanging_up()
    assert stage.act().status == 502
    assert stage.logged().items() >= {"outcome": "unknown", "verdict": "PASS"}.items()
    assert len(stage.fake.things) == 1


@pytest.mark.parametrize(
    ("settings", "verdict"), [("", "INCONCLUSIVE"), ("accept_bounded = true", "PASS")]
)
def test_an_unstamped_call_goes_as_sent_and_is_only_bounded(stage, settings, verdict):
    stage.configure(rule="stamp = false", settings=settings)
    stage.act()
    assert stage.fake.requests[0].body == stage.call().body
    assert stage.logged().items() >= {"verdict": verdict, "confidence": "BOUNDED"}.items()


def test_a_job_survives_being_killed(stage):
    stage.configure(rule="")
    stage.act_and_crash()
    stage.veda.serve()
    eventually(lambda: stage.logged()["verdict"] == "PASS", seconds=30)
    assert len(stage.fake.things) == 1
