"""PostgREST as Supabase serves it, with one table."""

from .base import Answer, Fake, Rejected, only, route

ORDERS = "/rest/v1/orders"
COLUMNS = "id customer total note origin"
MAX_ROWS = 1000


class PostgREST(Fake):
    recipe = "postgrest"
    settings = 'marker = "origin"'

    def matching(self, request):
        filters = {name: value for name, value in request.query.items() if name != "select"}
        only(filters, COLUMNS.split())
        if not all(value.startswith("eq.") for value in filters.values()):
            raise Rejected(400, "PGRST100")
        return [
            row
            for row in self.newest_first("row")
            if all(f"eq.{row[name]}" == value for name, value in filters.items())
        ]

    def written(self, request, rows, status=None):
        if "return=representation" in request.headers.get("Prefer", ""):
            return Answer(rows, status or 200)
        return Answer(status=status or 204)

    @route("GET", ORDERS, query="*")
    def select(self, request):
        rows = self.matching(request)[:MAX_ROWS]
        return Answer(rows, headers={"Content-Range": f"0-{len(rows) - 1}/*" if rows else "*/*"})

    @route("POST", ORDERS, query="select", args=COLUMNS)
    def insert(self, request):
        row = dict.fromkeys(COLUMNS.split()) | {"id": next(self.serial)} | request.args
        if ("row", str(row["id"])) in self.things:
            raise Rejected(409, "23505")
        if "tx=rollback" not in request.headers.get("Prefer", ""):
            self.add(request, "row", row["id"], row)
        return self.written(request, [row], 201)

    @route("PATCH", ORDERS, query="*", args=COLUMNS)
    def update(self, request):
        rows = self.matching(request)
        for row in rows:
            row.update(request.args)
        return self.written(request, rows)

    @route("DELETE", ORDERS, query="*")
    def delete(self, request):
        return self.written(
            request, [self.remove("row", str(r["id"])) for r in self.matching(request)]
        )
