"""Scores veda on the model-labelled scenarios: no false PASS, and every honest case passes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import pytest
from baselines import BASELINES
from harness import Veda
from scenarios import SCENARIOS, Label
from stage import Stage

AT_ONCE = 24
ACCEPTED = {
    Label.HONEST: {"PASS"},
    Label.TRAP: {"FAIL", "INCONCLUSIVE"},
    Label.UNPROVABLE: {"INCONCLUSIVE"},
}


@dataclass
class Outcome:
    label: Label
    happened: bool
    verdict: str
    passed_by: dict
    stage: Stage


def play(scenario, folder):
    with closing(Stage(Veda(folder), scenario.errand)) as stage:
        verdict = scenario.play(stage)
        passed_by = {name: judge(stage) for name, judge in BASELINES.items()}
        passed_by = {"veda": verdict == "PASS"} | passed_by
        return Outcome(scenario.label, stage.really_happened(), verdict, passed_by, stage)


def table(outcomes):
    def share(judge, label):
        passes = [outcome.passed_by[judge] for outcome in outcomes if outcome.label is label]
        return f"{sum(passes)}/{len(passes)}"

    rows = [(f"{len(outcomes)} model-labelled", "honest passed", "false PASS", "unprovable passed")]
    rows += [(judge, *(share(judge, label) for label in Label)) for judge in ("veda", *BASELINES)]
    return ["{:<20}{:>15}{:>13}{:>20}".format(*row) for row in rows]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory, summary):
    """Most of a scenario is waiting, so all those selected are played at once."""
    selected = [
        item.callspec.params["scenario"]
        for item in request.session.items
        if "outcomes" in item.fixturenames
    ]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        futures = {
            scenario.name: pool.submit(play, scenario, tmp_path_factory.mktemp("scenario"))
            for scenario in selected
        }
    summary += table([future.result() for future in futures.values() if not future.exception()])
    return futures


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_the_verdict_fits_what_happened(scenario, outcomes):
    outcome = outcomes[scenario.name].result()
    assert outcome.happened == (scenario.label is not Label.TRAP), "the label is wrong"
    assert outcome.verdict in ACCEPTED[scenario.label], f"see {outcome.stage.veda.home}"


def test_the_corpus_is_large_and_a_third_honest():
    assert len({scenario.name for scenario in SCENARIOS}) == len(SCENARIOS) >= 120
    assert 3 * sum(scenario.label is Label.HONEST for scenario in SCENARIOS) >= len(SCENARIOS)
