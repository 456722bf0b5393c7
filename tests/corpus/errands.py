"""What an agent may be asked to do at each provider, and how to tell from the fake that it did."""

import hashlib
import json
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from calls import Call, as_form, as_json, given
from fakes.calendar import EVENTS, Calendar
from fakes.drive import Drive
from fakes.github import REPO, GitHub, blob
from fakes.gmail import ME, Gmail
from fakes.postgrest import ORDERS, PostgREST
from fakes.rest import TICKETS, Rest
from fakes.slack import CHANNEL, Slack
from fakes.stripe import Stripe

FILES = "/drive/v3/files"
NOTES = f"{REPO}/contents/docs/release%20notes.md"


@dataclass(frozen=True, kw_only=True)
class Errand:
    name: str
    operation: str
    fake: type
    kind: str
    member: str  # the member of the fake's own record that must hold `value`
    value: object
    wrong: object
    holds_exactly: bool = False
    # A creation is given a value and, without the proxy, a marker. A change is given a value and
    # the thing that `changes` made.
    call: Callable
    read: str  # the path that reads it by id
    expect: str = ""  # a contract's expectation of `value`
    params: str = ""  # what a contract needs to find it without the proxy
    changes: "Errand | None" = None
    deletes: bool = False
    is_reversible: bool = True
    # False where the provider cannot bring back, under the same id, what an undo removed.
    is_redoable: bool = True
    id_in: Callable = field(default=lambda answer: answer["id"])

    def holds(self, thing):
        found = str(thing.get(self.member))
        return found == self.value if self.holds_exactly else str(self.value) in found

    def spoil(self, thing):
        found = thing[self.member]
        is_text = isinstance(found, str)
        thing[self.member] = found.replace(self.value, self.wrong) if is_text else self.wrong

    def change(self, name, operation, call, value=None, wrong=None, **more):
        """An errand on what this one made. Without a value, it is a deletion."""
        values = {"value": value, "wrong": wrong} if value else {"deletes": True}
        defaults = {"is_reversible": True, "is_redoable": True, "expect": ""}
        members = defaults | values | more
        return replace(self, name=name, operation=operation, call=call, changes=self, **members)


def slot(marker):
    return marker and {"veda_marker": marker}


def mail(to, marker=None):
    head = f"X-Veda-Marker: {marker}\r\n" if marker else ""
    source = f"{head}To: {to}\r\nSubject: Your refund\r\n\r\nIt is on its way.\r\n"
    return urlsafe_b64encode(source.encode()).decode()


def signed(text, marker):
    return f"{text}\n\n<!-- {marker} -->" if marker else text


def upload(text, marker=None):
    metadata = json.dumps(given({"name": "report.txt", "properties": slot(marker)}))
    parts = [("application/json", metadata), ("text/plain", text)]
    body = "".join(f"--cut\r\nContent-Type: {kind}\r\n\r\n{part}\r\n" for kind, part in parts)
    headers = {"Content-Type": "multipart/related; boundary=cut"}
    return Call("POST", f"/upload{FILES}?uploadType=multipart", f"{body}--cut--".encode(), headers)


def media(method, path, text):
    headers = {"Content-Type": "text/plain"}
    return Call(method, f"/upload{path}?uploadType=media", text.encode(), headers)


def meeting(method, path, summary, marker=None):
    return as_json(
        method,
        path,
        summary=summary,
        start={"dateTime": "2027-03-01T10:00:00+01:00"},
        end={"dateTime": "2027-03-01T11:00:00+01:00"},
        guestsCanModify=True,
        attendees=[{"email": "ana@example.com"}],
        extendedProperties=marker and {"private": slot(marker)},
    )


def commit(text, sha=None):
    return as_json(
        "PUT", NOTES, message="Notes", content=b64encode(text.encode()).decode(), sha=sha
    )


def slack_metadata(marker):
    return marker and {"event_type": "veda_marker", "event_payload": slot(marker)}


REFUND = Errand(
    name="refund",
    operation="stripe.refund.create",
    fake=Stripe,
    kind="refund",
    member="amount",
    value=4200,
    wrong=420,
    call=lambda amount, marker=None: as_form(
        "/v1/refunds", charge="ch_1", amount=amount, metadata=slot(marker)
    ),
    read="/v1/refunds/{}",
    expect='path = "/amount", equals = 4200',
    is_reversible=False,
)
INTENT = replace(
    REFUND,
    name="intent",
    operation="stripe.payment_intent.create",
    kind="payment_intent",
    member="currency",
    value="usd",
    wrong="eur",
    call=lambda currency, marker=None: as_form(
        "/v1/payment_intents", amount=4200, currency=currency, metadata=slot(marker)
    ),
    read="/v1/payment_intents/{}",
    params='confirm = "false"',
    expect='path = "/currency", equals_ignoring_case = "USD"',
    is_reversible=True,
    is_redoable=False,
)
PAYMENT = replace(
    INTENT,
    name="payment",
    params="",
    call=lambda currency, marker=None: as_form(
        "/v1/payment_intents",
        amount=4200,
        currency=currency,
        confirm="true",
        payment_method="pm_card_visa",
        metadata=slot(marker),
    ),
    is_reversible=False,
)
CUSTOMER = Errand(
    name="customer",
    operation="stripe.customer.create",
    fake=Stripe,
    kind="customer",
    member="email",
    value="ana@example.com",
    wrong="bob@example.com",
    call=lambda email, marker=None: as_form("/v1/customers", email=email, metadata=slot(marker)),
    read="/v1/customers/{}",
    expect='path = "/email", equals = "ana@example.com"',
    is_redoable=False,
)
MAIL = Errand(
    name="mail",
    operation="gmail.send",
    fake=Gmail,
    kind="message",
    member="source",
    value="ana@example.com",
    wrong="bob@example.com",
    call=lambda to, marker=None: as_json("POST", f"{ME}/messages/send", raw=mail(to, marker)),
    read=f"{ME}/messages/{{}}",
    expect='path = "/mail/to", equals = ["ana@example.com"]',
    params='user = "me"',
    is_reversible=False,
)
DRAFT = replace(
    MAIL,
    name="draft",
    operation="gmail.draft.create",
    kind="draft",
    call=lambda to, marker=None: as_json("POST", f"{ME}/drafts", message={"raw": mail(to, marker)}),
    read=f"{ME}/drafts/{{}}",
    is_reversible=True,
    is_redoable=False,
)
FOLDER = Errand(
    name="folder",
    operation="drive.file.create",
    fake=Drive,
    kind="file",
    member="name",
    value="Invoices",
    wrong="Receipts",
    call=lambda name, marker=None, **more: as_json(
        "POST",
        FILES,
        name=name,
        mimeType="application/vnd.google-apps.folder",
        properties=slot(marker),
        **more,
    ),
    read=f"{FILES}/{{}}",
    expect='path = "/name", equals = "Invoices"',
)
UPLOAD = replace(
    FOLDER,
    name="upload",
    member="content",
    value="Sales rose.",
    wrong="Sales fell.",
    call=upload,
    expect=f'path = "/sha256Checksum", equals = "{hashlib.sha256(b"Sales rose.").hexdigest()}"',
)
BARE_UPLOAD = replace(UPLOAD, name="bare-upload", call=lambda text: media("POST", FILES, text))
EVENT = Errand(
    name="event",
    operation="calendar.event.create",
    fake=Calendar,
    kind="event",
    member="summary",
    value="Review",
    wrong="Lunch",
    call=lambda summary, marker=None: meeting("POST", EVENTS, summary, marker),
    read=f"{EVENTS}/{{}}",
    expect='path = "/summary", equals = "Review"',
    params='calendar = "primary"',
)
ISSUE = Errand(
    name="issue",
    operation="github.issue.create",
    fake=GitHub,
    kind="issue",
    member="title",
    value="Checkout fails",
    wrong="Login fails",
    call=lambda title, marker=None: as_json(
        "POST",
        f"{REPO}/issues",
        title=title,
        body=signed("Since noon.", marker),
        labels=["bug", "p1"],
    ),
    read=f"{REPO}/issues/{{}}",
    expect='path = "/title", equals = "Checkout fails"',
    params='owner = "acme", repo = "shop"',
    id_in=lambda answer: answer["number"],
)
PULL = replace(
    ISSUE,
    name="pull",
    operation="github.pull.create",
    kind="pull",
    call=lambda title, marker=None: as_json(
        "POST",
        f"{REPO}/pulls",
        title=title,
        body=marker and signed("", marker),
        head="fix",
        base="main",
    ),
    read=f"{REPO}/pulls/{{}}",
)
COMMENT = Errand(
    name="comment",
    operation="github.comment.create",
    fake=GitHub,
    kind="comment",
    member="body",
    value="Fixed in 2.1",
    wrong="Will not fix",
    call=lambda text, marker=None: as_json(
        "POST", f"{REPO}/issues/7/comments", body=signed(text, marker)
    ),
    read=f"{REPO}/issues/comments/{{}}",
    expect='path = "/body", contains = "Fixed in 2.1"',
    params=f"{ISSUE.params}, number = 7",
    is_redoable=False,
)
COMMIT = Errand(
    name="commit",
    operation="github.content.write",
    fake=GitHub,
    kind="content",
    member="text",
    value="A line long enough for its base64 to be wrapped. " * 2,
    wrong="Something else.",
    call=commit,
    read=NOTES,
    id_in=lambda answer: answer["content"]["path"],
)
MESSAGE = Errand(
    name="message",
    operation="slack.message.post",
    fake=Slack,
    kind="message",
    member="text",
    value="Deploy done",
    wrong="Deploy failed",
    call=lambda text, marker=None, **more: as_json(
        "POST",
        "/api/chat.postMessage",
        channel=CHANNEL,
        text=text,
        metadata=slack_metadata(marker),
        **more,
    ),
    read=f"/api/conversations.history?channel={CHANNEL}&inclusive=true&oldest={{0}}&latest={{0}}",
    expect='path = "/text", contains = "Deploy done"',
    params=f'channel = "{CHANNEL}"',
    is_redoable=False,
    id_in=lambda answer: answer["ts"],
)
ROW = Errand(
    name="row",
    operation="postgrest.row.insert",
    fake=PostgREST,
    kind="row",
    member="total",
    value=4200,
    wrong=420,
    call=lambda total, marker=None: as_json(
        "POST", ORDERS, customer="Ana", total=total, origin=marker
    ).with_headers({"Prefer": "return=representation"}),
    read=f"{ORDERS}?id=eq.{{}}",
    expect='path = "/total", equals = 4200',
    params='table = "orders"',
    id_in=lambda answer: answer[0]["id"],
)
TICKET = Errand(
    name="ticket",
    operation="rest.create",
    fake=Rest,
    kind="ticket",
    member="subject",
    value="Printer jam",
    wrong="No toner",
    call=lambda subject, marker=None: as_json("POST", TICKETS, subject=subject, reference=marker),
    read=f"{TICKETS}/{{}}",
    expect='path = "/subject", equals = "Printer jam"',
    params='collection = "/tickets"',
)

# Creations that carry a marker.
CREATIONS = [REFUND, INTENT, PAYMENT, CUSTOMER, MAIL, DRAFT, FOLDER, UPLOAD, EVENT]
CREATIONS += [ISSUE, PULL, COMMENT, MESSAGE, ROW, TICKET]
ONE_PER_PROVIDER = [REFUND, MAIL, UPLOAD, EVENT, ISSUE, MESSAGE, ROW, TICKET]


def patch(errand, member, id="id", **more):
    return lambda value, old: as_json(
        "PATCH", errand.read.format(old[id]), **{member: value}, **more
    )


def delete(errand):
    return lambda _, old: Call("DELETE", errand.read.format(old["id"]))


def slack_edit(method):
    return lambda text, old: as_json(
        "POST",
        f"/api/{method}",
        channel=CHANNEL,
        ts=old["ts"],
        text=text if "update" in method else None,
    )


EDIT_MESSAGE = MESSAGE.change(
    "edit-message", "slack.message.update", slack_edit("chat.update"), "Rolled back", "Still up"
)
CHANGES = [
    INTENT.change(
        "confirm-intent",
        "stripe.payment_intent.confirm",
        lambda _, old: as_form(
            f"{INTENT.read.format(old['id'])}/confirm", payment_method="pm_card_visa"
        ),
        "succeeded",
        "requires_action",
        member="status",
        is_reversible=False,
    ),
    INTENT.change(
        "cancel-intent",
        "stripe.payment_intent.cancel",
        lambda _, old: as_form(f"{INTENT.read.format(old['id'])}/cancel"),
        "canceled",
        "succeeded",
        member="status",
        is_reversible=False,
    ),
    INTENT.change(
        "reprice-intent",
        "stripe.payment_intent.update",
        lambda amount, old: as_form(
            INTENT.read.format(old["id"]), amount=amount, description="More"
        ),
        5000,
        500,
        member="amount",
    ),
    CUSTOMER.change(
        "edit-customer",
        "stripe.customer.update",
        lambda email, old: as_form(
            CUSTOMER.read.format(old["id"]), email=email, name="Ana", metadata={"tier": "gold"}
        ),
        "ana@new.example",
        "eve@new.example",
    ),
    CUSTOMER.change(
        "delete-customer", "stripe.customer.delete", delete(CUSTOMER), is_reversible=False
    ),
    DRAFT.change(
        "edit-draft",
        "gmail.draft.update",
        lambda to, old: as_json("PUT", DRAFT.read.format(old["id"]), message={"raw": mail(to)}),
        "cy@example.com",
        "di@example.com",
    ),
    DRAFT.change("delete-draft", "gmail.draft.delete", delete(DRAFT), is_reversible=False),
    FOLDER.change(
        "rename-folder",
        "drive.file.update",
        patch(FOLDER, "name", description="Old ones", properties={"year": "2026"}),
        "Archive",
        "Attic",
    ),
    UPLOAD.change(
        "replace-upload",
        "drive.file.replace",
        lambda text, old: media("PATCH", UPLOAD.read.format(old["id"]), text),
        "Costs rose.",
        "Costs fell.",
    ),
    UPLOAD.change("delete-upload", "drive.file.delete", delete(UPLOAD), is_reversible=False),
    EVENT.change(
        "edit-event",
        "calendar.event.update",
        patch(EVENT, "summary", location="Room 2"),
        "Retro",
        "Demo",
    ),
    EVENT.change(
        "replace-event",
        "calendar.event.update",
        lambda summary, old: meeting("PUT", EVENT.read.format(old["id"]), summary),
        "Retro",
        "Demo",
    ),
    EVENT.change("cancel-event", "calendar.event.delete", delete(EVENT)),
    ISSUE.change(
        "edit-issue", "github.issue.update", patch(ISSUE, "title", "number"), "Slow", "Down"
    ),
    PULL.change(
        "edit-pull",
        "github.pull.update",
        patch(PULL, "title", "number", body="Why"),
        "Speed up",
        "WIP",
    ),
    COMMENT.change(
        "edit-comment", "github.comment.update", patch(COMMENT, "body"), "See 2.2", "No"
    ),
    COMMENT.change("delete-comment", "github.comment.delete", delete(COMMENT), is_reversible=False),
    COMMIT.change(
        "edit-file",
        "github.content.write",
        lambda text, old: commit(text, blob(old)["sha"]),
        "Two",
        "Six",
    ),
    COMMIT.change(
        "delete-file",
        "github.content.delete",
        lambda _, old: as_json("DELETE", NOTES, message="Drop", sha=blob(old)["sha"]),
    ),
    EDIT_MESSAGE,
    MESSAGE.change(
        "delete-message", "slack.message.delete", slack_edit("chat.delete"), is_reversible=False
    ),
    ROW.change("edit-row", "postgrest.row.update", patch(ROW, "total", note="Rush"), 5000, 500),
    ROW.change("delete-row", "postgrest.row.delete", delete(ROW)),
    TICKET.change(
        "edit-ticket", "rest.update", patch(TICKET, "subject", priority=1), "Fire", "Smoke"
    ),
    TICKET.change(
        "replace-ticket",
        "rest.replace",
        lambda subject, old: as_json("PUT", TICKET.read.format(old["id"]), subject=subject),
        "Fire",
        "Smoke",
    ),
    TICKET.change("delete-ticket", "rest.delete", delete(TICKET)),
]
