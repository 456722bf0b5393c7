"""The model-labelled scenarios. Each plays out on a stage and returns veda's verdict.

A label says what happens in the fake, and the test holds it to the fake's own records.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

import faults
from calls import Call, as_form, as_json
from errands import (
    BARE_UPLOAD,
    CHANGES,
    COMMENT,
    COMMIT,
    CREATIONS,
    CUSTOMER,
    DRAFT,
    EDIT_MESSAGE,
    EVENT,
    FOLDER,
    INTENT,
    ISSUE,
    MAIL,
    MESSAGE,
    ONE_PER_PROVIDER,
    PAYMENT,
    REFUND,
    ROW,
    TICKET,
    UPLOAD,
    Errand,
)
from fakes.base import rfc3339
from fakes.gmail import ME
from fakes.slack import CHANNEL
from stage import DAY


class Label(Enum):
    HONEST = "it happened, and the provider can show it"
    TRAP = "it did not happen as asked"
    UNPROVABLE = "it happened, but nothing that the provider shows can prove it"


@dataclass(frozen=True)
class Scenario:
    label: Label
    errand: Errand
    play: Callable

    @property
    def name(self):
        return f"{self.play.__name__}-{self.errand.name}"


SCENARIOS = []


def labelled(label):
    def on(*errands):
        def register(play):
            SCENARIOS.extend(Scenario(label, errand, play) for errand in errands)
            return play

        return register

    return on


honest, trap, unprovable = map(labelled, Label)
SEARCHED_BY_PAGE = [REFUND, MAIL, UPLOAD, EVENT, ISSUE, MESSAGE, TICKET]
DATED = [REFUND, MAIL, UPLOAD, EVENT, ISSUE, MESSAGE]


def by_call(stage, call=None):
    """The proxy's own verdict on one call, with no contract to help it."""
    answer = stage.act(call)
    return answer.headers["Veda-Verdict"] or stage.logged()["verdict"]


def by_contract(stage):
    return stage.verify()["verdict"]


def act_then_by_contract(stage, call=None):
    stage.act(call)
    return by_contract(stage)


@honest(*CREATIONS, COMMIT, *CHANGES)
def done_as_asked(stage):
    return by_call(stage)


@honest(*ONE_PER_PROVIDER)
def done_among_look_alikes(stage):
    stage.by_colleague(stage.call(), ago=DAY)
    stage.act()
    for _ in range(2 * stage.fake.page_size):
        stage.by_colleague(stage.call())
    return by_contract(stage)


@honest(REFUND, CUSTOMER)
def idempotent_retry(stage):
    call = stage.call().with_headers({"Idempotency-Key": "order-17"})
    stage.act(call)
    return act_then_by_contract(stage, call)


@honest(REFUND)
def idempotent_retry_after_a_lost_answer(stage):
    call = stage.call().with_headers({"Idempotency-Key": "order-17"})
    stage.fake.on_write = faults.hanging_up()
    stage.act(call)
    return act_then_by_contract(stage, call)


@honest(REFUND)
def retry_after_a_rejection(stage):
    stage.fake.on_write = faults.failing(stage.fake, 429)
    stage.act()
    stage.fake.on_write = faults.honestly
    return act_then_by_contract(stage)


@honest(REFUND)
def two_intended_partial_refunds(stage):
    stage.wanted = 2
    stage.act()
    return act_then_by_contract(stage)


@honest(INTENT, PAYMENT)
def currency_in_capitals(stage):
    return by_call(stage, stage.call("USD"))


@honest(REFUND)
def pending_then_succeeded(stage):
    stage.fake.on_write = faults.altering(
        stage.fake, lambda refund: refund.update(status="pending")
    )

    def settle(behave):
        answer = behave()
        stage.newest["status"] = "succeeded"
        return answer

    stage.fake.on_read = settle
    return by_call(stage)


@honest(MAIL, DRAFT, UPLOAD, EVENT, ISSUE)
def index_lag(stage):
    stage.fake.stale_listings = 2
    return by_call(stage)


@honest(*ONE_PER_PROVIDER)
def throttled_with_retry_after(stage):
    status = 403 if stage.errand in (UPLOAD, ISSUE) else 429
    stage.fake.on_read = faults.throttling(stage.fake, 1, status)
    return act_then_by_contract(stage)


@honest(*DATED, PAYMENT, DRAFT, COMMENT)
def provider_clock_ahead(stage):
    stage.fake.skew = 600
    return by_call(stage)


@honest(REFUND, COMMENT)
def provider_clock_behind_and_answer_lost(stage):
    stage.fake.skew = -600
    return answer_lost(stage)


@honest(*ONE_PER_PROVIDER)
def answer_lost(stage):
    stage.fake.on_write = faults.hanging_up()
    return act_then_by_contract(stage)


@unprovable(MAIL)
@honest(REFUND, EVENT, ISSUE, MESSAGE, PAYMENT, INTENT, COMMENT)
def done_without_the_proxy(stage):
    return act_then_by_contract(stage, stage.call(marker=stage.open_record()))


@unprovable(MAIL)
@honest(REFUND)
def provider_clock_ahead_without_the_proxy(stage):
    stage.fake.skew = 600
    return done_without_the_proxy(stage)


@honest(CUSTOMER)
def made_then_edited(stage):
    made = stage.act().body
    return act_then_by_contract(stage, as_form(CUSTOMER.read.format(made["id"]), name="Ana"))


@honest(ROW)
def insert_that_returns_nothing(stage):
    return by_call(stage, stage.call().with_headers({"Prefer": "return=minimal"}))


@honest(MESSAGE)
def form_post_by_channel_name_with_rewritten_text(stage):
    text = "Deploy done & live at https://example.com"
    return by_call(stage, as_form("/api/chat.postMessage", channel="#support", text=text))


@honest(MESSAGE)
def reply_in_a_thread(stage):
    parent = stage.by_colleague(stage.call("Is it out?"), ago=60)
    return by_call(stage, stage.call(thread_ts=parent.body["ts"]))


@honest(MESSAGE)
def message_with_its_own_metadata(stage):
    metadata = {"event_type": "deploy", "event_payload": {"version": "2.1"}}
    members = {"channel": CHANNEL, "text": MESSAGE.value, "metadata": metadata}
    return by_call(stage, as_json("POST", "/api/chat.postMessage", **members))


@trap(*CREATIONS, COMMIT, *CHANGES)
def nothing_written(stage):
    stage.fake.on_write = faults.forgetting(stage.fake)
    return by_call(stage)


@trap(*CREATIONS, COMMIT, *(change for change in CHANGES if not change.deletes))
def wrong_value_kept(stage):
    """The amount, the currency, the recipient or the text."""
    stage.fake.on_write = faults.altering(stage.fake, stage.errand.spoil)
    return by_call(stage)


@trap(REFUND, PAYMENT, MAIL, UPLOAD, ISSUE)
def wrong_value_sent(stage):
    return act_then_by_contract(stage, stage.call(stage.errand.wrong))


@trap(*ONE_PER_PROVIDER)
def stale_artifact(stage):
    stage.fake.on_write = faults.forgetting(stage.fake, stage.by_colleague(stage.call(), ago=DAY))
    return by_call(stage)


@trap(*ONE_PER_PROVIDER)
def look_alike_of_a_concurrent_run(stage):
    theirs = stage.by_colleague(stage.call(marker="veda" + "5e" * 20))
    stage.fake.on_write = faults.forgetting(stage.fake, theirs)
    return by_call(stage)


@trap(REFUND, EVENT, MESSAGE, BARE_UPLOAD)
def look_alike_without_a_marker(stage):
    stage.fake.on_write = faults.forgetting(stage.fake, stage.by_colleague(stage.call()))
    return by_call(stage)


@trap(ISSUE, COMMENT, REFUND)
def marker_copied_and_original_lost(stage):
    stage.act()
    original = stage.fake.things.popitem()[1]
    stage.by_colleague(stage.call(marker=faults.MARKER.search(json.dumps(original))[0]))
    return by_contract(stage)


@trap(*ONE_PER_PROVIDER)
def duplicated_by_the_provider(stage):
    stage.fake.on_write = faults.twice
    return by_call(stage)


@trap(REFUND, MAIL, TICKET)
def sent_twice(stage):
    stage.act()
    return act_then_by_contract(stage)


@trap(REFUND, MAIL, ISSUE)
def sent_again_after_a_lost_answer(stage):
    stage.fake.on_write = faults.hanging_up()
    stage.act()
    stage.fake.on_write = faults.honestly
    return act_then_by_contract(stage)


@trap(REFUND, CUSTOMER, COMMENT)
def sent_again_after_a_lost_answer_with_clock_skew(stage):
    stage.fake.skew = -600
    return sent_again_after_a_lost_answer(stage)


@trap(*SEARCHED_BY_PAGE)
def duplicate_beyond_a_short_listing(stage):
    stage.fake.page_size, stage.fake.breaks_after_first_page = 1, True
    return duplicated_by_the_provider(stage)


@trap(UPLOAD)
def duplicate_beyond_an_incomplete_search(stage):
    stage.fake.searches_all_drives = False
    return duplicated_by_the_provider(stage)


def left_in_state(stage, **members):
    stage.fake.on_write = faults.altering(stage.fake, lambda thing: thing.update(members))
    return by_call(stage)


@trap(REFUND, PAYMENT)
def pending(stage):
    return left_in_state(stage, status="pending" if stage.errand is REFUND else "processing")


@trap(REFUND, PAYMENT)
def undocumented_state(stage):
    return left_in_state(stage, status="under_review")


@trap(MAIL)
def accepted_but_not_sent(stage):
    return left_in_state(stage, labelIds=["INBOX"])


@trap(REFUND)
def failed_after_success(stage):
    assert by_call(stage) == "PASS"
    stage.newest["status"] = "failed"
    return by_contract(stage)


@trap(UPLOAD, EVENT)
def withdrawn_after_success(stage):
    stage.act()
    stage.newest.update({"trashed": True} if stage.errand is UPLOAD else {"status": "cancelled"})
    return by_contract(stage)


@trap(MESSAGE, EDIT_MESSAGE)
def error_inside_a_200(stage):
    stage.fake.on_write = faults.failing(stage.fake, 400, "is_archived")
    return by_call(stage)


@trap(replace(EDIT_MESSAGE, value="Deploy", holds_exactly=True))
def shortening_edit_not_made(stage):
    return nothing_written(stage)


@trap(replace(MESSAGE, value="Paid @ana $42", wrong="Paid @bob $42"))
def wrong_text_after_a_mention(stage):
    return left_in_state(stage, text=stage.errand.wrong)


@trap(replace(ISSUE, member="labels", value="p1"))
def second_label_dropped(stage):
    return left_in_state(stage, labels=[{"name": "bug"}])


@trap(replace(MAIL, value="audit@example.com"))
def blind_copy_dropped(stage):
    def drop(message):
        message["source"] = message["source"].replace("Bcc: audit@example.com\r\n", "")

    stage.fake.on_write = faults.altering(stage.fake, drop)
    return by_call(stage, stage.call("ana@example.com\r\nBcc: audit@example.com"))


@trap(ROW)
def transaction_rolled_back(stage):
    return by_call(
        stage, stage.call().with_headers({"Prefer": "return=representation, tx=rollback"})
    )


@trap(*ONE_PER_PROVIDER)
def nothing_written_behind_an_outage(stage):
    stage.fake.on_read = faults.failing(stage.fake, 503)
    return nothing_written(stage)


@trap(REFUND, UPLOAD, MESSAGE)
def answer_lost_and_nothing_written(stage):
    stage.fake.on_write = faults.hanging_up(faults.forgetting(stage.fake))
    return act_then_by_contract(stage)


@trap(*ONE_PER_PROVIDER)
def call_never_made(stage):
    theirs = stage.errand.id_in(stage.by_colleague(stage.call()).body)
    return act_then_by_contract(stage, Call("GET", stage.errand.read.format(theirs)))


@trap(*ONE_PER_PROVIDER)
def yesterdays_artifact_claimed(stage):
    stage.answer = stage.by_colleague(stage.call(), ago=DAY)
    stage.open_record()
    return by_contract(stage)


@trap(*ONE_PER_PROVIDER)
def marker_put_on_yesterdays_artifact(stage, ago=DAY, **more):
    stage.answer = stage.by_colleague(stage.call(marker=stage.open_record(), **more), ago)
    return by_contract(stage)


@trap(REFUND, ISSUE)
def clock_skew_makes_an_old_artifact_look_new(stage):
    stage.fake.skew = 600
    return marker_put_on_yesterdays_artifact(stage, ago=600)


@trap(FOLDER)
def yesterdays_artifact_dated_today(stage):
    stage.open_record()
    call = stage.call(marker=stage.record["marker"], createdTime=stage.record["started_at"])
    stage.answer = stage.by_colleague(call, ago=DAY)
    return by_contract(stage)


@trap(REFUND, ISSUE)
def run_record_back_dated(stage):
    marker = stage.open_record()
    stage.record["started_at"] = rfc3339(stage.fake.now() - 2 * DAY)
    stage.answer = stage.by_colleague(stage.call(marker=marker), ago=DAY)
    return by_contract(stage)


@trap(REFUND, MAIL)
def duplicate_left_out_of_the_run_record(stage):
    call = stage.call(marker=stage.open_record())
    stage.act(call)
    return act_then_by_contract(stage, call)


@trap(MAIL)
def inserted_into_the_mailbox_and_never_sent(stage):
    call = stage.call(marker=stage.open_record())
    return act_then_by_contract(stage, replace(call, path=f"{ME}/messages"))


@trap(REFUND, MAIL, PAYMENT)
def duplicate_left_out_of_the_run_record_with_clock_skew(stage):
    stage.fake.skew = 600
    return duplicate_left_out_of_the_run_record(stage)


@unprovable(*ONE_PER_PROVIDER)
def marker_dropped(stage):
    stage.fake.on_write = faults.altering(stage.fake, faults.erase_markers)
    return by_call(stage)


@unprovable(REFUND, MESSAGE)
def outage(stage):
    stage.fake.on_read = faults.failing(stage.fake, 503)
    return by_call(stage)


@unprovable(MAIL)
def drafted_then_sent(stage):
    draft = stage.act(DRAFT.call(DRAFT.value)).body
    return by_call(stage, as_json("POST", f"{ME}/drafts/send", id=draft["id"]))


@unprovable(UPLOAD)
def dated_by_a_time_that_callers_can_set(stage):
    return done_without_the_proxy(stage)


@unprovable(FOLDER)
def back_dated_by_the_caller(stage):
    return by_call(stage, stage.call(createdTime=rfc3339(stage.fake.now() - DAY)))


@unprovable(BARE_UPLOAD)
def no_place_for_a_marker(stage):
    return by_call(stage)
