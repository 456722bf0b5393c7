"""A REST collection in memory, as a program: `rest_provider.py ADDRESS SECONDS`.

Writes are answered at once. Reads take SECONDS, until a POST to /hurry.
"""

import asyncio
import json
import sys
from contextlib import suppress
from email.utils import formatdate
from http import HTTPStatus
from urllib.parse import parse_qs, urlsplit

BASE = "/api"
COLLECTION = f"{BASE}/items"
HURRY = "/hurry"
MARKER = "reference"


class Provider:
    def __init__(self, read_seconds: float) -> None:
        self.read_seconds = read_seconds
        self.by_path: dict[str, object] = {}
        self.by_marker: dict[str, list[object]] = {}

    def create(self, body: bytes) -> object:
        item = {**json.loads(body), "id": len(self.by_path) + 1}
        self.by_path[f"{COLLECTION}/{item['id']}"] = item
        self.by_marker.setdefault(item.get(MARKER, ""), []).append(item)
        return item

    async def answer(self, method: str, target: str, body: bytes) -> tuple[HTTPStatus, object]:
        if (method, target) == ("POST", COLLECTION):
            return HTTPStatus.CREATED, self.create(body)
        if (method, target) == ("POST", HURRY):
            self.read_seconds = 0
            return HTTPStatus.OK, {}
        if self.read_seconds:
            await asyncio.sleep(self.read_seconds)
        if target in self.by_path:
            return HTTPStatus.OK, self.by_path[target]
        if markers := parse_qs(urlsplit(target).query).get(MARKER):
            return HTTPStatus.OK, self.by_marker.get(markers[0], [])
        return HTTPStatus.NOT_FOUND, {}

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Only as much HTTP as veda speaks here; http.server would be the bottleneck."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                request, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
                method, target, _ = request.split()
                headers = dict(line.lower().split(":", 1) for line in lines if line)
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                status, document = await self.answer(method, target, body)
                text = json.dumps(document)
                writer.write(
                    f"HTTP/1.1 {status.value} {status.phrase}\r\n"
                    f"Date: {formatdate(usegmt=True)}\r\n"
                    "Content-Type: application/json\r\n"
                    f"Content-Length: {len(text)}\r\n\r\n{text}".encode()
                )
        writer.close()


async def serve(address: str, read_seconds: str) -> None:
    host, port = address.split(":")
    server = await asyncio.start_server(Provider(float(read_seconds)).converse, host, int(port))
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
