"""Google Calendar, for one calendar whose zone is UTC."""

from datetime import datetime

from .base import Answer, Rejected, check_if_match, etag, merged, require, rfc3339, route
from .google import Google

EVENTS = "/calendar/v3/calendars/primary/events"
READ_ONLY = ("kind", "id", "created")
MEMBERS = (
    "summary description location start end attendees recurrence reminders colorId transparency "
    "guestsCanModify visibility status extendedProperties kind id created updated etag"
)


def show(event):
    return event | {"etag": etag(event)}


class Calendar(Google):
    recipe = "calendar"
    bookkeeping = ("updated",)

    def is_withdrawn(self, thing):
        return thing["status"] == "cancelled"

    def normalised(self, members, fixed):
        require(members, "start", "end")
        event = {"status": "confirmed", "reminders": {"useDefault": True}} | members
        event.pop("etag", None)
        for edge in ("start", "end"):
            moment = datetime.fromisoformat(event[edge]["dateTime"]).timestamp()
            event[edge] = event[edge] | {"dateTime": rfc3339(moment)}
        if "attendees" in event:
            event["attendees"] = [{"responseStatus": "needsAction"} | a for a in event["attendees"]]
        event["updated"] = rfc3339(self.now(), "milliseconds")
        return event | {name: fixed[name] for name in READ_ONLY}

    @route("POST", EVENTS, query="sendUpdates", args=MEMBERS)
    def create(self, request):
        id, created = f"event{next(self.serial):05}", rfc3339(int(self.now()), "milliseconds")
        event = self.normalised(
            request.args, {"kind": "calendar#event", "id": id, "created": created}
        )
        return show(self.add(request, "event", id, event))

    @route("PUT PATCH", rf"{EVENTS}/(\w+)", query="sendUpdates", args=MEMBERS)
    def update(self, request, id):
        old = self.find("event", id)
        check_if_match(request, old)
        members = merged(old if request.method == "PATCH" else {}, request.args)
        self.things["event", id] = self.normalised(members, old)
        return show(self.things["event", id])

    @route("DELETE", rf"{EVENTS}/(\w+)", query="sendUpdates")
    def cancel(self, request, id):
        event = self.find("event", id)
        if self.is_withdrawn(event):
            raise Rejected(410, "deleted")
        check_if_match(request, event)
        event["status"] = "cancelled"
        return Answer(status=204)

    @route("GET", rf"{EVENTS}/(\w+)")
    def read(self, request, id):
        return show(self.find("event", id))

    @route("GET", EVENTS, query="maxResults pageToken privateExtendedProperty")
    def search(self, request):
        key, value = request.query["privateExtendedProperty"].split("=")
        events = [
            show(event)
            for event in self.newest_first("event")
            if event.get("extendedProperties", {}).get("private", {}).get(key) == value
            and not self.is_withdrawn(event)
        ]
        return self.token_page(request, "items", events, "maxResults")
