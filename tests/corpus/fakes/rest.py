"""A plain REST API with one collection, entity tags and `Link` paging."""

from .base import Answer, Fake, check_if_match, etag, merged, rfc3339, route

TICKETS = "/api/tickets"
MEMBERS = "id subject priority reference created_at updated_at"


def show(ticket, status=200):
    return Answer(ticket, status, {"ETag": etag(ticket)})


class Rest(Fake):
    recipe = "rest"
    settings = 'base = "/api"\nmarker = "reference"'
    bookkeeping = ("updated_at",)

    def keep(self, request, id, members):
        now = rfc3339(self.now())
        ticket = {"created_at": now} | members | {"id": id, "updated_at": now}
        return self.add(request, "ticket", id, ticket)

    @route("POST", TICKETS, args=MEMBERS)
    def create(self, request):
        return show(self.keep(request, next(self.serial), request.args), 201)

    @route("PUT PATCH", rf"{TICKETS}/(\d+)", args=MEMBERS)
    def write(self, request, id):
        if request.method == "PUT" and ("ticket", id) not in self.things:
            return show(self.keep(request, int(id), request.args), 201)
        old = self.find("ticket", id)
        check_if_match(request, old)
        kept = old if request.method == "PATCH" else {"created_at": old["created_at"]}
        return show(self.keep(request, int(id), merged(kept, request.args)))

    @route("DELETE", rf"{TICKETS}/(\d+)")
    def delete(self, request, id):
        check_if_match(request, self.find("ticket", id))
        self.remove("ticket", id)
        return Answer(status=204)

    @route("GET", rf"{TICKETS}/(\d+)")
    def read(self, request, id):
        return show(self.find("ticket", id))

    @route("GET", TICKETS, query="page per_page")
    def list_all(self, request):
        return self.linked_page(request, self.newest_first("ticket"))
