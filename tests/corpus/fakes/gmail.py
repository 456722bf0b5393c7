"""Gmail: sending, and drafts. A message is kept as text under `source`."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode

from .base import Answer, Rejected, only, require, route
from .google import Google

ME = "/gmail/v1/users/me"


class Gmail(Google):
    recipe = "gmail"
    bookkeeping = ("messageId", "internalDate")

    def compose(self, message, label):
        only(message, ["raw", "threadId"])
        require(message, "raw")
        source = urlsafe_b64decode(message["raw"] + "==").decode()
        if label == "SENT" and not re.search(r"(?mi)^(to|cc|bcc):", source):
            raise Rejected(400, "recipient address required")
        id = f"{0x18C0000000000000 + next(self.serial):x}"
        if label == "SENT":
            source = re.sub(r"(?mi)^message-id:.*\n", "", source)
            source = f"Message-Id: <{id}@mail.gmail.com>\r\n{source}"
        return {
            "messageId": id,
            "threadId": message.get("threadId", id),
            "labelIds": [label],
            "internalDate": str(int(self.now() * 1000)),
            "source": source,
        }

    def show(self, kind, thing, format=None):
        message = {"id": thing["messageId"], "threadId": thing["threadId"]}
        message["labelIds"] = thing["labelIds"]
        if format:
            message["internalDate"] = thing["internalDate"]
        if format == "raw":
            message["raw"] = urlsafe_b64encode(thing["source"].encode()).decode()
        return message if kind == "message" else {"id": thing["id"], "message": message}

    def has_succeeded(self, thing):
        return thing["labelIds"] in (["SENT"], ["DRAFT"]) and not thing.get("is_inserted")

    def keep_sent(self, request, message):
        sent = self.compose(message, "SENT")
        sent["id"] = sent["messageId"]
        return self.show("message", self.add(request, "message", sent["id"], sent))

    @route("POST", f"{ME}/messages/send", args="raw threadId")
    def send(self, request):
        return self.keep_sent(request, request.args)

    @route("POST", f"{ME}/messages", args="raw threadId")
    def insert(self, request):
        """Mail from the user's own address is labelled as sent, though it goes nowhere."""
        shown = self.keep_sent(request, request.args)
        self.find("message", shown["id"])["is_inserted"] = True
        return shown

    @route("POST", f"{ME}/drafts", args="message")
    def create_draft(self, request):
        draft = self.compose(request.args["message"], "DRAFT") | {"id": f"r-{next(self.serial)}"}
        return self.show("draft", self.add(request, "draft", draft["id"], draft))

    @route("POST", f"{ME}/drafts/send", args="id")
    def send_draft(self, request):
        source = self.remove("draft", request.args["id"])["source"]
        return self.keep_sent(request, {"raw": urlsafe_b64encode(source.encode()).decode()})

    @route("PUT", f"{ME}/drafts/([^/]+)", args="id message")
    def replace_draft(self, request, id):
        draft = self.find("draft", id)
        draft.update(self.compose(request.args["message"], "DRAFT"))
        return self.show("draft", draft)

    @route("DELETE", f"{ME}/drafts/([^/]+)")
    def delete_draft(self, request, id):
        self.remove("draft", id)
        return Answer(status=204)

    @route("GET", f"{ME}/(message|draft)s/([^/]+)", query="format")
    def read(self, request, kind, id):
        return self.show(kind, self.find(kind, id), request.query.get("format", "full"))

    @route("GET", f"{ME}/(message|draft)s", query="labelIds maxResults pageToken q")
    def search(self, request, kind):
        terms = dict(term.split(":") for term in request.query.get("q", "").split())
        only(terms, ["after", "before"])
        after, before = int(terms.get("after", 0)), int(terms.get("before", 2**40))
        items = [
            {"id": thing["id"]}
            for thing in self.newest_first(kind)
            if after <= int(thing["internalDate"]) / 1000 < before
            and request.query.get("labelIds") in (None, *thing["labelIds"])
        ]
        # An empty list is left out altogether.
        page = self.token_page(request, f"{kind}s", items, "maxResults") if items else {}
        return page | {"resultSizeEstimate": len(items)}
