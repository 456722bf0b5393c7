"""Every reversible operation is taken back, unless someone else has been there since."""

import json
import tomllib
from pathlib import Path

import pytest
from errands import BARE_UPLOAD, CHANGES, COMMIT, CREATIONS, EDIT_MESSAGE, MESSAGE, REFUND

RECIPES = Path(__file__).parents[2] / "verifiers" / "recipes"
REVERSIBLE = [e for e in (*CREATIONS, BARE_UPLOAD, COMMIT, *CHANGES) if e.is_reversible]


def each(errands):
    return pytest.mark.parametrize("errand", errands, ids=lambda errand: errand.name)


def undo(stage, id, status=0):
    """What became of the one call that `id` names."""
    [item] = json.loads(stage.veda("undo", id, "--yes", "--json", status=status).stdout)["calls"]
    return item


def test_every_reversible_operation_has_an_errand():
    recipes = [(RECIPES / f"{errand.fake.recipe}.toml").read_text() for errand in CREATIONS]
    operations = [one for recipe in recipes for one in tomllib.loads(recipe)["operation"]]
    reversible = {one["name"] for one in operations if one["effect"] == "reversible"}
    assert reversible == {errand.operation for errand in REVERSIBLE}


@each(REVERSIBLE)
def test_undo_puts_the_state_back_and_can_itself_be_undone(stage_for, errand):
    stage = stage_for(errand)
    stage.configure(accepts_irreversible=False)
    before = stage.fake.state()
    stage.act()
    after = stage.fake.state()
    assert after != before

    own = undo(stage, stage.call_id)["undo"]
    assert stage.fake.state() == before

    undo(stage, own, status=0 if errand.is_redoable else 1)
    assert stage.fake.state() == (after if errand.is_redoable else before)


@each(REVERSIBLE)
def test_a_later_edit_stops_the_undo_and_survives(stage_for, errand):
    stage = stage_for(errand)
    original = stage.old_key and dict(stage.newest)
    stage.act()
    if errand.deletes:
        stage.fake.things[stage.old_key] = original
    errand.spoil(stage.newest)
    edited = stage.fake.state()

    assert "changed" in undo(stage, stage.call_id, status=1)["reason"]
    assert stage.fake.state() == edited


@each([REFUND, *(change for change in CHANGES if not change.is_reversible)])
def test_an_irreversible_call_is_named_and_left_alone(stage_for, errand):
    stage = stage_for(errand)
    stage.act()
    after = stage.fake.state()
    assert "cannot be undone" in stage.veda("undo", stage.call_id, "--yes", status=1).stdout
    assert stage.fake.state() == after


def test_an_edit_whose_earlier_state_cannot_be_read_is_not_sent_as_reversible(stage_for):
    """Slack's history leaves out replies, so the edit is either refused or can be undone."""
    stage = stage_for(EDIT_MESSAGE)
    reply = stage.by_colleague(MESSAGE.call(MESSAGE.value, thread_ts=stage.old_key[1])).body
    stage.configure(accepts_irreversible=False)
    before = stage.fake.state()
    stage.act(EDIT_MESSAGE.call(EDIT_MESSAGE.value, reply))
    if stage.fake.state() != before:
        undo(stage, stage.call_id)
    assert stage.fake.state() == before
