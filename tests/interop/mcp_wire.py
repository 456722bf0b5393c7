"""MCP clients that send exactly what a test gives them, and the scripted server behind veda.

Tests import this as well as loading it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import itertools
import json
import queue
import subprocess
import threading
from contextlib import suppress
from urllib.parse import urljoin

import httpx
import pytest
from mcp_routes import MODERN, allow, back_of, deny, expose
from servers.scripted_mcp import HttpServer, Script

HEADERS = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
MODERN_META = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientCapabilities": {},
}
ALL_BUT_DELETING = [allow(tool="*"), deny(tool="delete*")]


def message(method, request_id=None, **params):
    identity = {} if request_id is None else {"id": request_id}
    return {"jsonrpc": "2.0", **identity, "method": method, "params": params}


def tool_call(request_id, name, **params):
    return message("tools/call", request_id, name=name, **params)


def text_of(reply):
    return reply["result"]["content"][0]["text"]


def names_in(reply):
    return [tool["name"] for tool in reply["result"]["tools"]]


def code_of(reply):
    assert reply["result"]["isError"], reply
    return text_of(reply).partition(":")[0]


def lines(response):
    """Unlike `iter_lines`, breaks at a line feed only."""
    rest = ""
    for chunk in response.iter_text():
        *whole, rest = (rest + chunk).split("\n")
        yield from (line.removesuffix("\r") for line in whole)


def events(response):
    """Each event's name and data."""
    name, data = None, []
    for line in lines(response):
        field, _, value = line.partition(":")
        if field == "event":
            name = value.strip()
        elif field == "data":
            data.append(value.removeprefix(" "))
        elif not line:
            if any(data):
                yield name, "\n".join(data)
            name, data = None, []


def in_background(work, *arguments):
    def until_hung_up():
        with suppress(httpx.TransportError):
            work(*arguments)

    threading.Thread(target=until_hung_up, daemon=True).start()


class Peer:
    def __init__(self):
        self.inbox = queue.Queue()
        self.ids = itertools.count(100)

    def send(self, content):
        self.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def receive(self):
        return json.loads(self.inbox.get(timeout=10))

    def exchange(self, content):
        self.send(content)
        return self.receive()

    def request(self, method, **params):
        return self.exchange(message(method, next(self.ids), **params))

    def call(self, name, **params):
        return self.request("tools/call", name=name, **params)

    def initialize(self, revision="2025-11-25"):
        client = {"name": "test", "version": "1"}
        reply = self.request(
            "initialize", protocolVersion=revision, capabilities={}, clientInfo=client
        )
        assert reply["result"]["protocolVersion"] == revision
        self.send(message("notifications/initialized"))
        return self


class StdioPeer(Peer):
    def __init__(self, veda, command, **options):
        super().__init__()
        self.process = veda.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        in_background(lambda: [self.inbox.put(line) for line in self.process.stdout])

    def write(self, body):
        self.process.stdin.write(body + b"\n")
        self.process.stdin.flush()


def repeated(body):
    """The headers in which a request without a session repeats its body."""
    if MODERN not in str(body) or "protocolVersion" not in str(body):
        return {}
    request = json.loads(body)
    if "_meta" not in request.get("params", {}):
        return {}
    name = request["params"].get("name") or request["params"].get("taskId")
    headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": request["method"]}
    return headers | ({"Mcp-Name": name} if name else {})


class HttpPeer(Peer):
    def __init__(self, entrance):
        super().__init__()
        self.url = entrance.url
        self.http = httpx.Client(
            proxy=entrance.proxy, headers=HEADERS, trust_env=False, verify=False, timeout=20
        )

    def post(self, content, **headers):
        """One request, read to its end."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        body = {"json": content} if isinstance(content, dict | list) else {"content": content}
        return self.http.post(self.url, headers=headers, **body)

    def write(self, body):
        in_background(self.deliver, body)

    def deliver(self, body):
        with self.http.stream("POST", self.url, content=body, headers=repeated(body)) as response:
            if session := response.headers.get("Mcp-Session-Id"):
                self.http.headers["Mcp-Session-Id"] = session
            if "event-stream" in response.headers.get("Content-Type", ""):
                self.take(events(response))
            elif response.status_code != 202:
                self.inbox.put(response.read())

    def take(self, stream):
        # As strict clients do, this one overlooks an event with no name.
        for name, data in stream:
            if name == "message":
                self.inbox.put(data)


class SsePeer(HttpPeer):
    def __init__(self, entrance):
        super().__init__(entrance)
        opening = self.http.build_request("GET", self.url, headers={"Accept": "text/event-stream"})
        stream = events(self.http.send(opening, stream=True))
        name, endpoint = next(stream)
        assert name == "endpoint"
        self.url = urljoin(self.url, endpoint)
        in_background(self.take, stream)


class Rig:
    """The scripted server, and clients that reach it through veda."""

    def __init__(self, veda):
        self.veda = veda
        self.script = Script(veda.folder / "server")
        self.server = HttpServer(self.script)

    def expose(self, route, rules=ALL_BUT_DELETING):
        origin = self.server.origin
        places = {"command": self.script.command, "http": f"{origin}/mcp", "sse": f"{origin}/sse"}
        self.entrance = expose(self.veda, route, places[back_of(route)], rules)
        return self

    def peer(self):
        if self.entrance.command:
            return StdioPeer(self.veda, self.entrance.command)
        return (SsePeer if self.entrance.is_sse else HttpPeer)(self.entrance)

    def connect(self, route, rules=ALL_BUT_DELETING):
        return self.expose(route, rules).peer().initialize()


@pytest.fixture
def rig(veda):
    instance = Rig(veda)
    yield instance
    instance.server.stop()
