"""What a new user does with an installed veda, in an empty home and with no configuration."""

import asyncio
import http.client
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client


class User:
    def __init__(self, binary: Path, home: Path) -> None:
        self.binary = str(binary)
        self.project = home / "project"
        self.project.mkdir()
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home)}

    def veda(self, *words: str) -> str:
        return subprocess.check_output(
            [self.binary, *words], cwd=self.project, env=self.env, text=True, timeout=120
        )

    async def write_through_wrapper(self, file: Path, text: str) -> None:
        words = ["mcp", "--name", "files", "--", "mcp-server-filesystem", str(self.project)]
        server = StdioServerParameters(
            command=self.binary, args=words, env=self.env, cwd=self.project
        )
        async with (
            asyncio.timeout(120),
            stdio_client(server) as pipes,
            ClientSession(*pipes) as mcp,
        ):
            await mcp.initialize()
            await mcp.list_tools()
            await mcp.call_tool("write_file", {"path": str(file), "content": text})

    def console_file(self, name: str) -> bytes:
        words = [self.binary, "console", "--json", "--listen", "127.0.0.1:0"]
        with subprocess.Popen(
            words, cwd=self.project, env=self.env, stdout=subprocess.PIPE
        ) as console:
            try:
                assert console.stdout
                link = urlsplit(json.loads(console.stdout.readline())["url"])
                connection = http.client.HTTPConnection(link.netloc, timeout=30)
                connection.request("GET", f"{link.path}?{link.query}")
                with connection.getresponse() as signed_in:
                    cookie = signed_in.headers["Set-Cookie"].partition(";")[0]
                    signed_in.read()
                connection.request("GET", f"/assets/{name}", headers={"Cookie": cookie})
                return connection.getresponse().read()
            finally:
                console.terminate()


def first_use(user: User) -> None:
    user.veda("demo")

    notes = user.project / "notes.txt"
    notes.write_text("before")
    asyncio.run(user.write_through_wrapper(notes, "after"))
    assert notes.read_text() == "after"
    call = json.loads(user.veda("log", "--json", "--last", "1"))
    assert call["verdict"] == "PASS", call
    user.veda("undo", call["call"], "--yes")
    assert notes.read_text() == "before"
    user.veda("ledger", "verify")

    assert user.console_file("logo.svg").startswith(b"<svg")
    assert "_veda" in user.veda("completions", "bash")
    assert ".TH" in user.veda("man")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        first_use(User(Path(sys.argv[1]).resolve(), Path(home)))
    print(f"{sys.argv[1]} works")
