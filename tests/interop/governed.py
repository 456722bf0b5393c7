"""One loopback server under every name that the governance tests use, and agents that call it.

Tests import this as well as loading it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import json
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from origin import HOST, URL, HttpOrigin

OPENAI, ANTHROPIC = "api.openai.com", "api.anthropic.com"
GEMINI = "generativelanguage.googleapis.com"
CHEAP, DEAR, DEAD = "cheap.test", "dear.test", "dead.test"
HOSTS = (HOST, OPENAI, ANTHROPIC, GEMINI, CHEAP, DEAR)
CHAT = f"https://{OPENAI}/v1/chat/completions"
CLEARED = dict.fromkeys(
    ["zte_cleared", "spe_chain_passed", "legal_cleared", "budget_cleared"], True
)


def toml(value):
    if isinstance(value, dict):
        pairs = (f"{json.dumps(key)} = {toml(member)}" for key, member in value.items())
        return f"{{ {', '.join(pairs)} }}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def table(kind, **members):
    return f"[[{kind}]]\n" + "".join(f"{key} = {toml(value)}\n" for key, value in members.items())


def code(response):
    """Veda's refusal, or else the server's status."""
    return response.headers.get("Veda-Code", response.status_code)


def reply(exchange, status=200, document=None):
    body = json.dumps(document or {}).encode()
    exchange.send_response(status)
    exchange.send_header("Content-Type", "application/json")
    exchange.send_header("Content-Length", len(body))
    exchange.end_headers()
    exchange.wfile.write(body)


def hang_up(exchange):
    exchange.close_connection = True


def draft(target=HOST, governance=(), data=None, **members):
    """An envelope of the agent `bot`, by default for `GET /` on the origin."""
    data = {"method": "GET", "url": f"{URL}/"} if data is None else data
    return {
        "source_agent": "bot",
        "target_agent": target,
        "task_id": "task",
        "payload": {"instruction": "do it", "context": "test", "data": data, "constraints": []},
        "governance": CLEARED | dict(governance),
        "DATA_STATUS": "REAL",
        "phase": "2",
        **members,
    }


class Stage:
    def __init__(self, veda, pki, origin, dead_port):
        self.veda, self.origin, self.requests = veda, origin, origin.requests
        resolve = dict.fromkeys(HOSTS, f"127.0.0.1:{origin.port}")
        resolve[DEAD] = f"127.0.0.1:{dead_port}"
        self.upstream = f'\n[upstream]\nca = ["{pki.ca}"]\nresolve = {toml(resolve)}\n'
        self.released = threading.Event()
        self.pool = ThreadPoolExecutor(32)

    def configure(self, *parts):
        self.veda.configure("\n".join(['approval_wait = "1s"', *parts, self.upstream]))

    def on(self, path, answer):
        """Answers with a status or by a function, once the request has been read."""

        def route(exchange):
            exchange.seen.body = b"".join(exchange.blocks())
            return reply(exchange, answer) if isinstance(answer, int) else answer(exchange)

        self.origin.routes[path] = route

    def stall(self, exchange):
        self.released.wait(30)
        reply(exchange)

    def options(self, name="bot"):
        """Starts another process, and gives what a client needs to go through it."""
        ready = self.veda.serve("--agent", name)
        trust = ssl.create_default_context(cafile=ready["ca"])
        return {"proxy": f"http://{ready['proxy']}", "verify": trust, "trust_env": False}

    def agent(self, name="bot"):
        return httpx.Client(base_url=URL, timeout=15, **self.options(name))

    def handoff(self, envelope):
        sealed = self.veda("handoff", "seal", "--header", input=json.dumps(envelope))
        return {"Veda-Handoff": sealed.stdout.strip()}

    @property
    def hosts(self):
        return [request.headers["Host"] for request in self.requests]


@pytest.fixture
def stage(veda, pki):
    with HttpOrigin(pki.server_context(*HOSTS)) as origin, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        instance = Stage(veda, pki, origin, deaf.getsockname()[1])
        yield instance
        instance.released.set()
        instance.pool.shutdown(wait=False, cancel_futures=True)
