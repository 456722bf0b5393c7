"""An agent with a REST server to write to, and an independent reading of tree heads.

Tests import this as well as loading it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import json
import os
import ssl
import time
from base64 import b64decode
from contextlib import contextmanager
from hashlib import sha256

import httpx
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from governed import reply, table
from harness import Veda, eventually
from origin import HOST, URL, HttpOrigin, configure

RULES = (
    'approval_wait = "1ms"\n'
    + table("rule", name="reads", host=HOST, method="GET", action="allow")
    + table("rule", name="items", host=HOST, path="/api/*", action="allow", verify="wait")
    + table("rule", name="posts", host=HOST, path="/post*", action="allow", irreversible=True)
    + table("rule", name="asks", host=HOST, path="/held", action="hold", irreversible=True)
    + f'[provider.rest]\nhost = "{HOST}"\nbase = "/api"\n'
    + f'[credential.own]\nhost = "{HOST}"\nbearer_env = "OWN_KEY"\n'
)
OWN_KEY = "own-Vb7mQ2xLp9Zr4Tc8"
ITEM = "/api/items/1"


def leaf(line):
    return sha256(b"\0" + line).digest()


def node(left, right):
    return sha256(b"\1" + left + right).digest()


def split(size):
    return 1 << (size - 1).bit_length() - 1


def root(lines):
    """RFC 6962, section 2.1."""
    if len(lines) == 1:
        return leaf(lines[0])
    return node(root(lines[: split(len(lines))]), root(lines[split(len(lines)) :]))


def root_by_proof(line, index, size, proof):
    if size == 1:
        assert not proof
        return leaf(line)
    left = split(size)
    if index < left:
        return node(root_by_proof(line, index, left, proof[:-1]), proof[-1])
    return node(proof[-1], root_by_proof(line, index - left, size - left, proof[:-1]))


def open_head(note, pem):
    """The origin, size, root and further lines of a C2SP checkpoint that this key signed."""
    key = load_pem_public_key(pem.encode())
    text, _, signature = note.rpartition("\n\n")
    assert signature.endswith("\n") and all(char >= " " or char == "\n" for char in note)
    dash, name, encoded = signature[:-1].split(" ")
    signed = b64decode(encoded, validate=True)
    assert signed[:4] == sha256(f"{name}\n\1".encode() + key.public_bytes_raw()).digest()[:4]
    key.verify(signed[4:], f"{text}\n".encode())
    origin, size, digest, *more = text.split("\n")
    assert (dash, name, size) == ("\N{EM DASH}", origin, str(int(size))) and "+" not in name
    return origin, int(size), b64decode(digest, validate=True), more


def findings(report):
    """The first bad line of each stream that has one."""
    streams = report["streams"]
    return {each["stream"]: each["line"] for each in streams if each["state"] == "tampered"}


def files_holding(folder, text):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [str(path.relative_to(folder)) for path in files if text.encode() in path.read_bytes()]


class Books:
    def __init__(self, veda, pki, origin):
        self.veda, self.pki, self.origin, self.home = veda, pki, origin, veda.home
        self.item = {"id": 1, "title": "first"}
        origin.routes["/api"] = self.serve_item
        veda.env |= {"USER": "ada", "SUDO_USER": "ada", "OWN_KEY": OWN_KEY}
        self.configure()

    def serve_item(self, exchange):
        exchange.seen.body = b"".join(exchange.blocks())
        if exchange.command == "PUT":
            self.item = json.loads(exchange.seen.body)
        reply(exchange, 200, self.item)

    def configure(self, more=""):
        configure(self.veda, self.pki, self.origin.port, RULES + more)

    @contextmanager
    def agent(self, name="bot"):
        """A client of a process that ends with the block. It has `stream_name` and `ready`."""
        before = self.streams()
        ready = self.veda.serve("--agent", name)
        trust = ssl.create_default_context(cafile=ready["ca"])
        proxy = f"http://{ready['proxy']}"
        with httpx.Client(base_url=URL, proxy=proxy, verify=trust, trust_env=False) as http:
            [http.stream_name] = set(self.streams()) - set(before)
            http.ready = ready
            yield http
        ready["process"].terminate()
        ready["process"].wait(10)

    def read(self, *targets, name="bot"):
        """Makes a closed stream of reads, and gives its name."""
        with self.agent(name) as http:
            for target in targets:
                assert http.get(target).status_code == 200
        return http.stream_name

    def write(self, http, title, **more):
        """An undoable write, once it has its verdict."""
        assert http.put(ITEM, json={"id": 1, "title": title, **more}).status_code == 200
        return eventually(lambda: [c for c in self.veda.log("--last", "1") if c["verdict"]])[0]

    def streams(self):
        return sorted(path.name for path in self.home.glob("ledger/*"))

    def file(self, stream):
        return self.home / "ledger" / stream / "spans.jsonl"

    def lines(self, stream):
        return self.file(stream).read_bytes().splitlines()

    def rewrite(self, stream, lines):
        self.file(stream).write_bytes(b"".join(line + b"\n" for line in lines))

    def age(self, stream, hours=2):
        os.utime(self.file(stream), (time.time() - hours * 3600,) * 2)

    def export(self, *options):
        return self.veda("ledger", "export", *options).stdout

    def spans(self, event=None):
        spans = map(json.loads, self.export().splitlines())
        return [span for span in spans if event in (None, span["event_type"])]

    def key(self):
        return self.veda.json("status")["public_key"]

    def verify(self, *options, status=0):
        return self.veda.json("ledger", "verify", *options, status=status)

    def audit(self, path, key, *options, status=0):
        """Verifies as someone else would: with the public key, and a home that stays empty."""
        home = self.veda.folder / "auditor"
        words = ["--home", home, "ledger", "verify", path, f"--public-key={key}", *options]
        report = self.veda.json(*words, status=status)
        assert not (home / "keys").exists()
        return report

    def keep_heads(self):
        file = self.veda.folder / "heads.txt"
        file.write_text(self.veda("ledger", "heads").stdout)
        return file


@pytest.fixture
def books(veda, pki):
    with HttpOrigin(pki.server_context(HOST)) as origin:
        yield Books(veda, pki, origin)


@contextmanager
def shared_books(tmp_path_factory, pki):
    veda = Veda(tmp_path_factory.mktemp("books"))
    try:
        with HttpOrigin(pki.server_context(HOST)) as origin:
            yield Books(veda, pki, origin)
    finally:
        veda.stop_all()
