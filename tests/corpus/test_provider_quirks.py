"""Calls that a provider's documents treat otherwise than their plain form."""

import faults
import pytest
from calls import as_form, as_json
from errands import CHANGES, CUSTOMER, EDIT_MESSAGE, EVENT, INTENT, ISSUE, MAIL, ROW
from fakes.github import REPO
from fakes.gmail import ME
from harness import eventually

CHANGE = {change.name: change for change in CHANGES}


def undo(stage, status=0):
    return stage.veda("undo", stage.call_id, "--yes", status=status).stdout


def verdict_now(stage):
    return stage.report("--call", stage.call_id)["verdict"]


def test_a_row_is_undone_in_the_schema_that_it_was_written_to(stage_for):
    stage = stage_for(ROW)
    stage.act(stage.call().with_headers({"Accept-Profile": "shop", "Content-Profile": "shop"}))
    assert stage.logged()["verdict"] == "PASS"
    undo(stage)
    [removal] = [request for request in stage.fake.requests if request.method == "DELETE"]
    assert removal.headers["Content-Profile"] == "shop"


@pytest.mark.parametrize(
    "schema, operation", [("shop", "postgrest.write"), ("public", "postgrest.row.insert")]
)
def test_a_row_is_not_looked_for_in_another_schema(stage_for, schema, operation):
    stage = stage_for(ROW)
    stage.act(stage.call().with_headers({"Content-Profile": schema}))
    assert [call["operation"] for call in eventually(stage.veda.log)] == [operation]


def test_cancelling_an_event_is_deleting_it(stage_for):
    stage = stage_for(CHANGE["cancel-event"])
    stage.act(as_json("PATCH", EVENT.read.format(stage.old_key[1]), status="cancelled"))
    assert (
        stage.logged().items() >= {"operation": "calendar.event.delete", "verdict": "PASS"}.items()
    )
    undo(stage)
    assert stage.newest["status"] == "confirmed"


def test_undo_keeps_a_customer_who_has_been_billed(stage_for):
    stage = stage_for(CUSTOMER)
    stage.act()
    stage.newest["currency"] = "usd"
    assert "changed" in undo(stage, status=1)
    assert not stage.newest.get("deleted")


def test_undoing_an_edit_brings_back_the_messages_blocks(stage_for):
    stage = stage_for(EDIT_MESSAGE)
    stage.newest["blocks"] = [{"type": "divider"}]
    stage.act()
    assert "blocks" not in stage.newest
    undo(stage)
    assert stage.newest["blocks"] == [{"type": "divider"}]


@pytest.mark.parametrize("final", [None, "false", "False"])
@pytest.mark.parametrize("received, verdict", [(1000, "PASS"), (10, "FAIL")])
def test_a_capture_is_held_to_its_amount(stage_for, final, received, verdict):
    stage = stage_for(CHANGE["confirm-intent"])
    stage.newest.update(status="requires_capture", amount_received=0)
    stage.fake.on_write = faults.altering(
        stage.fake, lambda intent: intent.update(amount_received=received)
    )
    path = f"{INTENT.read.format(stage.old_key[1])}/capture"
    stage.act(as_form(path, amount_to_capture=1000, final_capture=final))
    assert stage.logged()["verdict"] == verdict


@pytest.mark.parametrize("end, verdict", [("succeeded", "PASS"), ("canceled", "FAIL")])
def test_an_intent_that_is_processing_is_judged_by_how_it_ends(stage_for, end, verdict):
    stage = stage_for(CHANGE["confirm-intent"])
    stage.fake.on_write = faults.altering(
        stage.fake, lambda intent: intent.update(status="processing")
    )
    assert stage.act().headers["Veda-Verdict"] == "INCONCLUSIVE"
    stage.newest["status"] = end
    assert verdict_now(stage) == verdict


def test_a_queued_merge_passes_only_once_it_lands(stage_for):
    stage = stage_for(CHANGE["edit-pull"])
    stage.act(as_json("PUT", f"{REPO}/pulls/{stage.old_key[1]}/merge-async"))
    assert stage.logged()["verdict"] == "INCONCLUSIVE"
    stage.newest["merged"] = True
    assert verdict_now(stage) == "PASS"


def test_a_label_may_be_given_as_an_object(stage_for):
    stage = stage_for(ISSUE)
    call = as_json("POST", f"{REPO}/issues", title="Crash", labels=[{"name": "bug"}])
    assert stage.act(call).headers["Veda-Verdict"] == "PASS"
    stage.fake.on_write = faults.altering(stage.fake, lambda issue: issue.update(labels=[]))
    assert stage.act(call).headers["Veda-Verdict"] == "FAIL"


def test_sending_a_draft_by_the_upload_path_is_a_send(stage_for):
    stage = stage_for(MAIL)
    stage.configure(accepts_irreversible=False)
    stage.act(as_json("POST", f"/upload{ME}/drafts/send", id="r-1"))
    assert [call["operation"] for call in eventually(stage.veda.log)] == ["gmail.draft.send"]
