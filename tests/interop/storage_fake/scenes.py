"""One checkpointed write through veda, and what must hold of any disk that it leaves."""

import hashlib
import json
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from harness import BINARY, Veda, program
from mcp_routes import toml_rules
from mcp_wire import message, tool_call
from origin import HttpOrigin

from storage_fake.disk import read_image, read_journal, write_image

HERE = Path(__file__).parent
BEFORE, AFTER = b"what was there before", b"what the agent wrote"
SERVE = ["serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]


def build_tracer(folder):
    tracer = folder / "tracer"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([program("cc"), *flags, "-o", tracer, HERE / "tracer.c"], check=True)
    return tracer


class Provider(HttpOrigin):
    """WebDAV files under /files/, whose writes are checkpointed; and /events/, whose are not."""

    def __init__(self):
        super().__init__()
        self.host = f"127.0.0.1:{self.port}"
        self.files = {}
        self.routes["/files/"] = self.file

    def file(self, exchange):
        if exchange.command == "PUT":
            self.files[exchange.path] = b"".join(exchange.blocks())
        content = self.files.get(exchange.path, BEFORE)
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        exchange.start({"ETag": etag, "Content-Type": "text/plain", "Content-Length": len(content)})
        exchange.wfile.write(content)

    @property
    def writes(self):
        return [request.target for request in self.requests if request.method != "GET"]

    def place(self, veda):
        rules = [{"action": "allow", "method": "POST", "irreversible": True}, {"action": "allow"}]
        veda.env["PROVIDER_TOKEN"] = "a-token-for-tests"
        veda.configure(
            toml_rules(rules, host=self.host)
            + f'[provider.webdav]\nhost = "{self.host}"\n'
            + f'[credential.own]\nhost = "{self.host}"\nbearer_env = "PROVIDER_TOKEN"\n'
            + '[checkpoints]\nmin_free = "1KiB"\n'
        )

    def write(self, proxy, path):
        """Gives veda's refusal, or else the status."""
        with closing(HTTPConnection(proxy, timeout=10)) as connection:
            method = "PUT" if path.startswith("/files/") else "POST"
            connection.request(method, f"http://{self.host}{path}", AFTER)
            response = connection.getresponse()
            response.read()
            return response.headers.get("Veda-Code", response.status)


def assert_verifies(veda, when, may_be_empty=False):
    done = veda("ledger", "verify", "--json", status=None)
    if may_be_empty and "there is no ledger" in done.stderr:
        return {}
    report = json.loads(done.stdout or "{}")
    findings = [(s["reason"], s["line"]) for s in report.get("streams", []) if "reason" in s]
    assert done.returncode == 0, f"verify fails {when}: {findings or report} {done.stderr}"
    return report


def recover(veda):
    """Serves until the streams that dead processes left are closed."""
    markers = veda.home / "open-streams"
    left = list(markers.glob("[!.]*"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([BINARY, *SERVE], env=veda.env, cwd=veda.work, **pipes) as process:
        try:
            assert process.stdout.readline(), f"veda does not start: {process.stderr.read()}"
            deadline = time.monotonic() + 10
            while any(marker.exists() for marker in left):
                assert time.monotonic() < deadline, "recovery leaves a stream open"
                time.sleep(0.002)
        finally:
            process.terminate()


class Scene:
    """`disk` is the folder that the fake covers. `content` is the thing that the agent writes."""

    def __init__(self, folder, tracer):
        folder.mkdir()
        self.veda, self.tracer, self.disk = Veda(folder), tracer, folder / "disk"
        self.veda.home = self.disk / "home"
        self.veda.env["VEDA_HOME"] = str(self.veda.home)
        self.disk.mkdir()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.veda.stop_all()

    def load(self, image):
        shutil.rmtree(self.disk)
        write_image(self.disk, image)

    def used_disk(self):
        """The image of a home that has its keys, its store and a closed stream."""
        self.load({})
        recover(self.veda)
        return read_image(self.disk)

    def record(self, image, failing=(0, 0)):
        """The journal of a start, the write (tried again if a single I/O fails) and a stop.

        `failing` has the numbers of the first and the last I/O that fail.
        """
        self.load(image)
        self.content = BEFORE
        journal = self.veda.folder / "journal"
        words = [self.tracer, self.disk, journal, self.mark, *failing, BINARY, *self.words]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with self.veda.spawn(words, stderr=subprocess.DEVNULL, **pipes) as process:
            try:
                self.drive(process, attempts=2 if failing[0] == failing[1] else 1)
                # A drain waits for a verdict, which a broken disk may never take.
                has_failed = any(event[0] == "failed" for event in read_journal(journal))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10 if not any(failing) else 0 if has_failed else 0.15)
            finally:
                process.kill()
        events = read_journal(journal)
        assert (("sent", "") in events) == (self.content == AFTER), "the tracer missed the write"
        return events

    def check(self, image, is_sent, may_force=False):
        self.load(image)
        self.content = AFTER if is_sent else BEFORE
        veda = self.veda
        # The agent's write needs keys, so a home that has none yet has nothing to verify.
        if is_sent or {"signing.key", "hmac.key"} <= set(image.get("home", {}).get("keys", {})):
            assert_verifies(veda, "before recovery", may_be_empty=not is_sent)
        if is_sent:
            calls = [call for call in veda.log() if call["effect"] != "read"]
            intents = [call["call"] for call in calls if call["decision"] == "allowed"]
            assert intents, "the write has no intent"
            # An undo recovers the home first.
            done = veda("undo", intents[-1], "--yes", status=None)
            # If the disk failed while the result was being saved, undo asks before it overwrites.
            if may_force and "`--force`" in done.stdout:
                done = veda("undo", intents[-1], "--yes", "--force", status=None)
            assert self.content == BEFORE, f"undo does not restore: {done.stdout}{done.stderr}"
        else:
            recover(veda)
        report = assert_verifies(veda, "after recovery")
        assert report["status"] == "intact", f"not intact after recovery: {report}"


class HttpWrite(Scene):
    words, mark, path = SERVE, "PUT /files/", "/files/plan"

    def __enter__(self):
        self.provider = Provider().__enter__()
        self.provider.place(self.veda)
        return self

    def __exit__(self, *_):
        super().__exit__()
        self.provider.stop()

    @property
    def content(self):
        return self.provider.files[self.path]

    @content.setter
    def content(self, content):
        self.provider.files[self.path] = content

    def drive(self, process, attempts):
        if ready := process.stdout.readline():
            for _ in range(attempts):
                with suppress(OSError, HTTPException):
                    answer = self.provider.write(json.loads(ready)["proxy"], self.path)
                    assert (answer == 200) == (self.content == AFTER), f"the agent got {answer}"
                if self.content == AFTER:
                    break
            process.terminate()


class FileWrite(Scene):
    mark = AFTER.decode()

    def __enter__(self):
        self.file = self.veda.work / "plan"
        server = [sys.executable, "-I", "-S", HERE / "files_mcp.py", self.veda.work]
        self.words = ["mcp", "--name", "files", "--", *server]
        self.veda.configure(toml_rules([{"action": "allow"}], server="files"))
        return self

    @property
    def content(self):
        return self.file.read_bytes()

    @content.setter
    def content(self, content):
        self.file.write_bytes(content)

    def drive(self, process, attempts):
        def exchange(request):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            return "id" in request and process.stdout.readline()

        client = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        arguments = {"path": str(self.file), "content": AFTER.decode()}
        with suppress(BrokenPipeError):
            exchange(message("initialize", 1, protocolVersion="2025-11-25", **client))
            exchange(message("notifications/initialized"))
            for number in range(2, 2 + attempts):
                if self.content == BEFORE:
                    exchange(tool_call(number, "write_file", arguments=arguments))
        process.stdin.close()
