"""Slack messages, in one channel. Most errors come inside a 200."""

import html
import json
import re
from decimal import Decimal

from .base import Answer, Fake, Rejected, only, require, route

CHANNEL = "C0SUPPORT"
READING = "channel oldest latest inclusive include_all_metadata limit cursor"


def formatted(text):
    """Escapes what is not escaped yet, and marks links."""
    pieces = re.split(r"(<https?://[^>]+>)", text)
    pieces[::2] = [
        re.sub(r"https?://\S+", r"<\g<0>>", html.escape(html.unescape(piece), quote=False))
        for piece in pieces[::2]
    ]
    return "".join(pieces)


def is_set(args, flag):
    return args.get(flag) in (True, "true", "1")


class Slack(Fake):
    recipe = "slack"
    bookkeeping = ("edited",)

    def error(self, status, message):
        return Answer({"ok": False, "error": message}, status if status in (429, 500, 503) else 200)

    def parse(self, request):
        args = request.query | super().parse(request)
        require(args, "channel")
        if args["channel"] not in (CHANNEL, "#support"):
            raise Rejected(404, "channel_not_found")
        return args

    @route("POST", "/api/chat.postMessage", args="channel text metadata thread_ts token")
    def post(self, request):
        require(request.args, "text")
        ts = f"{self.now():.6f}"
        message = {"type": "message", "ts": ts, "text": formatted(request.args["text"])}
        if "thread_ts" in request.args:
            message["thread_ts"] = self.find("message", request.args["thread_ts"])["ts"]
        metadata = request.args.get("metadata", {})
        metadata = json.loads(metadata) if isinstance(metadata, str) else metadata
        only(metadata, ["event_type", "event_payload"])
        # Metadata with a malformed type is dropped, and the message is still posted.
        if re.fullmatch(r"[\w-]+", metadata.get("event_type", "")):
            message["metadata"] = metadata
        self.add(request, "message", ts, message)
        return {"ok": True, "channel": CHANNEL, "ts": ts, "message": message}

    @route("POST", "/api/chat.update", args="channel ts text blocks")
    def update(self, request):
        message = self.find("message", request.args["ts"])
        message.pop("blocks", None)  # an update that gives only text removes them
        if "blocks" in request.args:
            message["blocks"] = request.args["blocks"]
        message.update(text=formatted(request.args["text"]), edited={"ts": f"{self.now():.6f}"})
        return {"ok": True, "channel": CHANNEL, "ts": message["ts"], "text": message["text"]}

    @route("POST", "/api/chat.delete", args="channel ts")
    def delete(self, request):
        return {
            "ok": True,
            "channel": CHANNEL,
            "ts": self.remove("message", request.args["ts"])["ts"],
        }

    @route("GET POST", "/api/conversations.history", READING, READING, reads=True)
    def history(self, request):
        messages = [m for m in self.newest_first("message") if "thread_ts" not in m]
        return self.conversation(request.args, [], messages)

    @route("GET POST", "/api/conversations.replies", f"{READING} ts", f"{READING} ts", reads=True)
    def replies(self, request):
        ts = request.args["ts"]
        if ("message", ts) not in self.things:
            raise Rejected(404, "thread_not_found")
        replies = [m for m in reversed(self.newest_first("message")) if m.get("thread_ts") == ts]
        return self.conversation(request.args, [self.things["message", ts]], replies)

    def conversation(self, args, parent, messages):
        if args["channel"] != CHANNEL:
            raise Rejected(404, "channel_not_found")
        oldest, latest = Decimal(args.get("oldest", 0)), Decimal(args.get("latest", 2**40))
        edges = (oldest, latest) if is_set(args, "inclusive") else ()
        within = [
            m for m in messages if oldest < Decimal(m["ts"]) < latest or Decimal(m["ts"]) in edges
        ]
        found, more = self.page(within, args.get("cursor"), args.get("limit", 100))
        hidden = () if is_set(args, "include_all_metadata") else ("metadata",)
        return {
            "ok": True,
            "messages": [{k: v for k, v in m.items() if k not in hidden} for m in parent + found],
            "has_more": bool(more),
            "response_metadata": {"next_cursor": more or ""},
        }
