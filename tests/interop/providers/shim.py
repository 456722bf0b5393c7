"""Stands before a real server, and mishandles writes while reporting success."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Shim(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream = upstream
        self.host = f"127.0.0.1:{self.server_port}"
        self.swallows_writes = False
        # Bytes to find in a request's body, and what the server gets in their place.
        self.replaces = (b"", b"")
        self.repeats_writes = False
        # Runs once the server has a write, and before its answer goes back.
        self.after_write = lambda: None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        shim, is_write = self.server, self.command != "GET"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).replace(*shim.replaces)
        if is_write and shim.swallows_writes:
            return self.answer(200, [], b"")
        if is_write and shim.repeats_writes:
            self.forward(body)
        response = self.forward(body)
        if is_write:
            shim.after_write()
        self.answer(*response)

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = relay

    def forward(self, body):
        """Host goes on unchanged, because a signature covers it."""
        connection = http.client.HTTPConnection(self.server.upstream, timeout=30)
        headers = dict(unframed(self.headers.items()))
        connection.request(self.command, self.path, body or None, headers)
        with connection.getresponse() as response:
            return response.status, response.getheaders(), response.read()

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in [*unframed(headers), ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def unframed(headers):
    framing = {"connection", "content-length", "expect", "transfer-encoding"}
    return [(name, value) for name, value in headers if name.lower() not in framing]


@pytest.fixture
def shim_before():
    shims = []

    def start(upstream):
        shims.append(Shim(upstream))
        return shims[-1]

    yield start
    for shim in shims:
        shim.shutdown()
        shim.server_close()
