"""What Google's APIs share: the shape of errors, and page tokens."""

from .base import Answer, Fake


class Google(Fake):
    def error(self, status, message):
        detail = {"code": status, "message": message, "errors": [{"reason": message}]}
        return Answer({"error": detail}, status)

    def token_page(self, request, name, items, size_parameter):
        query = request.query
        found, more = self.page(items, query.get("pageToken"), query.get(size_parameter, 100))
        return {name: found} | ({"nextPageToken": more} if more else {})
