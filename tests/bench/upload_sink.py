"""An upstream that answers only after a whole upload, which nginx would first write to disk."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from processes import LOOPBACK


class Discard(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    rbufsize = 0  # Leaves the whole body in the socket.

    def do_PUT(self) -> None:
        left = int(self.headers["Content-Length"])
        space = bytearray(1 << 20)
        # MSG_TRUNC drops the bytes without copying them.
        while left and (
            count := self.connection.recv_into(space, min(left, len(space)), socket.MSG_TRUNC)
        ):
            left -= count
        self.send_response_only(HTTPStatus.BAD_REQUEST if left else HTTPStatus.NO_CONTENT)
        self.end_headers()


@contextmanager
def upload_sink() -> Iterator[str]:
    """Yields its address."""
    with ThreadingHTTPServer((LOOPBACK, 0), Discard) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()
