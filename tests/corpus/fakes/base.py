"""What every fake shares: a loopback server, sign-in, routing, a clock, paging and fault hooks."""

import hashlib
import itertools
import json
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

AGENT_TOKEN = "key-of-the-agent-7f3a91"
VEDA_TOKEN = "key-of-the-verifier-52c8e4"
FORM = "application/x-www-form-urlencoded"


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes
    args: dict = field(default_factory=dict)

    @property
    def author(self):
        return self.headers.get("User-Agent")


@dataclass
class Answer:
    body: object = None
    status: int = 200
    headers: dict = field(default_factory=dict)


class Rejected(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


@dataclass
class Route:
    methods: list
    pattern: str
    query: list
    args: list | None
    reads: bool
    handle: Callable


def route(methods, pattern, query="", args="", reads=False):
    """A parameter that is not named is rejected. With `args=None`, the handler judges the body."""
    names = args if args is None else args.split()
    return lambda handle: Route(
        methods.split(), pattern, query.split(), names, reads or methods == "GET", handle
    )


def only(given, known):
    if unknown := given.keys() - set(known):
        raise Rejected(400, f"unknown parameter: {min(unknown)}")


def require(given, *names):
    if missing := set(names) - given.keys():
        raise Rejected(400, f"missing parameter: {min(missing)}")


def merged(old, patch):
    """JSON Merge Patch."""
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    both = old | {key: merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in both.items() if value is not None}


def rfc3339(seconds, precision="seconds"):
    return datetime.fromtimestamp(seconds, UTC).isoformat("T", precision).replace("+00:00", "Z")


def etag(thing):
    return f'"{hashlib.sha1(json.dumps(thing, sort_keys=True).encode()).hexdigest()}"'


def check_if_match(request, thing):
    if request.headers.get("If-Match", etag(thing)) != etag(thing):
        raise Rejected(412, "precondition failed")


def parse_form(body):
    """`a[b]=c` nests."""
    args = {}
    for name, value in parse_qsl(body.decode(), keep_blank_values=True):
        *parents, last = re.findall(r"[^\[\]]+", name)
        target = args
        for parent in parents:
            target = target.setdefault(parent, {})
        target[last] = value
    return args


class Fake:
    recipe = ""
    settings = ""  # more lines for its [provider] section
    bookkeeping = ()  # members that the provider changes on every write

    def __init__(self):
        self.things = {}  # by (kind, id), oldest first
        self.authors = {}  # the User-Agent that made each
        self.requests = []
        self.sign_ins = [{"Authorization": f"Bearer {key}"} for key in (AGENT_TOKEN, VEDA_TOKEN)]
        self.skew = 0
        self.page_size = 3
        self.breaks_after_first_page = False
        self.stale_listings = 0  # so many listings lack the newest thing
        # Each is given the honest behaviour to call, and returns an answer, or None to hang up.
        self.on_read = self.on_write = lambda behave: behave()
        self.serial = itertools.count(1)
        self.lock = threading.RLock()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.fake = self
        self.host = f"127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.1,), daemon=True).start()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    def now(self):
        return time.time() + self.skew

    def error(self, status, message):
        return Answer({"message": message}, status)

    def is_withdrawn(self, thing):
        """Still readable, but closed, trashed or cancelled."""
        return False

    def has_succeeded(self, thing):
        return not self.is_withdrawn(thing)

    def state(self):
        """All that a user of the provider would care about."""
        with self.lock:
            kept = {
                key: {name: value for name, value in thing.items() if name not in self.bookkeeping}
                for key, thing in self.things.items()
                if not self.is_withdrawn(thing)
            }
            return {key: json.loads(json.dumps(thing)) for key, thing in kept.items()}

    def add(self, request, kind, id, thing):
        self.things[kind, str(id)], self.authors[kind, str(id)] = thing, request.author
        return thing

    def find(self, kind, id):
        if (kind, id) not in self.things:
            raise Rejected(404, f"no such {kind}")
        return self.things[kind, id]

    def remove(self, kind, id):
        self.find(kind, id)
        return self.things.pop((kind, id))

    def newest_first(self, *kinds):
        things = [thing for (kind, _), thing in reversed(self.things.items()) if kind in kinds]
        if self.stale_listings:
            self.stale_listings -= 1
            return things[1:]
        return things

    def page(self, items, start, limit):
        """Some items, and where the next page starts, if there is one."""
        start = int(start or 0)
        if start and self.breaks_after_first_page:
            raise Rejected(500, "internal error")
        end = start + min(int(limit), self.page_size)
        return items[start:end], str(end) if end < len(items) else None

    def linked_page(self, request, items):
        """Paging by `page`, `per_page` and a `Link` header."""
        number = int(request.query.get("page", 1))
        size = min(int(request.query.get("per_page", 30)), self.page_size)
        found, more = self.page(items, (number - 1) * size, size)
        link = f"http://{self.host}{request.path}?{urlencode(request.query | {'page': number + 1})}"
        return Answer(found, headers={"Link": f'<{link}>; rel="next"'} if more else {})

    def parse(self, request):
        if request.headers.get_content_type() == FORM:
            return parse_form(request.body)
        try:
            return json.loads(request.body or "{}")
        except ValueError:
            raise Rejected(400, "the body is not JSON") from None

    def is_signed_in(self, request):
        return any(
            all(request.headers.get(name) == value for name, value in sign_in.items())
            for sign_in in self.sign_ins
        )

    def answer(self, request):
        with self.lock:
            self.requests.append(request)
            try:
                return self.dispatch(request)
            except Rejected as rejection:
                return self.error(rejection.status, rejection.message)

    def dispatch(self, request):
        if not self.is_signed_in(request):
            raise Rejected(401, "invalid_auth")
        for known in vars(type(self)).values():
            is_candidate = isinstance(known, Route) and request.method in known.methods
            if is_candidate and (match := re.fullmatch(known.pattern, request.path)):
                return self.follow(known, request, [unquote(part) for part in match.groups("")])
        raise Rejected(404, "no such route")

    def follow(self, known, request, parts):
        if known.query != ["*"]:
            only(request.query, known.query)
        if known.args is not None:
            request.args = self.parse(request)
            only(request.args, known.args)

        def behave():
            result = known.handle(self, request, *parts)
            answer = result if isinstance(result, Answer) else Answer(result)
            if not isinstance(answer.body, bytes):
                answer.body = json.loads(json.dumps(answer.body))
            return answer

        return (self.on_read if known.reads else self.on_write)(behave)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        answer = self.server.fake.answer(Request(self.command, url.path, query, self.headers, body))
        if answer is None:
            self.close_connection = True
            return
        body = b"" if answer.body is None else answer.body
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(answer.status)
        headers = {"Content-Type": "application/json", "Content-Length": len(body)}
        for name, value in (headers | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def date_time_string(self, timestamp=None):
        return formatdate(self.server.fake.now(), usegmt=True)

    def log_message(self, *_):
        pass
