"""Past each limit there is a clear refusal, other calls go on, and memory stays under a cap."""

import gzip
import json
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from select import select

import h2.connection
import pytest
from clients.sidecar import PATIENCE, Sidecar, get, read_answer
from governed import code, table
from harness import eventually
from mcp_routes import allow, expose
from mcp_wire import StdioPeer, message, tool_call
from origin import GREETING, HOST, READS, HttpOrigin, configure
from test_http_protocols import peak_memory

MIB = 1 << 20
# The allocator reserves address space by the GiB, so the kernel's cap only stops a runaway.
ADDRESS_SPACE_CAP = 4096 * MIB
MEMORY_CAP = 768 * MIB
PLAIN = f"http://{HOST}"
JSON = {"Content-Type": "application/json"}
GZIPPED = {**JSON, "Content-Encoding": "gzip"}
BOMB = gzip.compress(b'{"amount": 1}') + gzip.compress(b" " * MIB) * 1024
WRITE = {"host": HOST, "method": "POST", "irreversible": True}
RULES = (
    READS
    + table("rule", **WRITE, path="/pay", when="args.amount < 9", action="allow")
    + table("rule", **WRITE, path="/mcp", action="allow")
    + table("rule", host=HOST, path="/mcp", tool="delete", action="deny")
    + table("rule", **WRITE, path="/held", action="hold")
    + table("rule", host=HOST, method="GET", path="/filtered*", results="redact", action="allow")
)


def cap_memory(process):
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (ADDRESS_SPACE_CAP,) * 2)


def head(method, path, **headers):
    """A request's head without the empty line that ends it."""
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return f"{method} {PLAIN}{path} HTTP/1.1\r\nHost: {HOST}\r\n{''.join(lines)}".encode()


def upload(length, path="/pay", **headers):
    return head("POST", path, **JSON, Content_Length=length, **headers) + b"\r\n"


def refusal_on(connection):
    return read_answer(connection).headers["Veda-Code"]


class Capped(Sidecar):
    def __init__(self, veda, origin, connections):
        super().__init__(veda)
        cap_memory(self.process)
        self.origin, self.connections = origin, connections

    def open(self, first_bytes=b""):
        connection = socket.create_connection(self.address.split(":"), PATIENCE)
        self.connections.enter_context(connection).sendall(first_bytes)
        return connection

    def open_http2(self):
        context, session = self.context(), h2.connection.H2Connection()
        context.set_alpn_protocols(["h2"])
        session.initiate_connection()
        return self.connections.enter_context(self.handshake(context)), session

    def assert_serves(self):
        assert self.request("GET", PLAIN).text == GREETING
        assert code(self.request("POST", f"{PLAIN}/pay", json={"amount": 1})) == 200

    def at_once(self, count, method, path, **options):
        """The set of codes that this many calls get."""

        def call(number):
            return code(self.request(method, f"{PLAIN}{path}?{number}", **options))

        with ThreadPoolExecutor(count) as pool:
            return set(pool.map(call, range(count)))


@pytest.fixture
def capped(veda, pki, capfd, request):
    """Its parameter is more keys for `[upstream]`. The origin never answers at /silent."""
    ended = threading.Event()
    with HttpOrigin() as origin, ExitStack() as connections:
        origin.server.socket.listen(1024)
        origin.routes["/silent"] = lambda _: ended.wait()
        configure(veda, pki, origin.port, RULES)
        veda.configure(veda.config.read_text() + getattr(request, "param", ""))
        sidecar = Capped(veda, origin, connections)
        yield sidecar
        ended.set()
    assert sidecar.process.poll() is None, capfd.readouterr().err
    assert "panicked" not in capfd.readouterr().err
    assert peak_memory(sidecar.process) < MEMORY_CAP


def test_slow_clients_hold_up_no_other_and_can_still_finish(capped):
    slow_heads = [capped.open(head("GET", "/")) for _ in range(300)]
    slow_bodies = [capped.open(upload(12) + b'{"amount"') for _ in range(300)]
    capped.assert_serves()
    for connection, rest in [(slow_heads[0], b"\r\n"), (slow_bodies[0], b":1}")]:
        connection.sendall(rest)
        assert read_answer(connection).status == 200


def test_a_client_that_never_reads_does_not_make_veda_buffer(capped):
    sent = []

    def endless():
        while True:
            sent.append(MIB)
            yield b"x" * MIB

    capped.origin.routes["/endless"] = lambda exchange: exchange.stream(endless())
    capped.open(head("GET", "/endless") + b"\r\n")
    eventually(lambda: sent)
    for _ in range(10):
        capped.assert_serves()
    assert sum(sent) < 64 * MIB


def test_idle_connections_are_kept_up_to_the_limit_and_then_refused(capped):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert most > 17_000, "this test needs a higher `ulimit -Hn`"
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    idle = [capped.open() for _ in range(10_000)]
    capped.assert_serves()
    idle += [capped.open() for _ in range(6_384)]
    assert refusal_on(capped.open(head("GET", "/") + b"\r\n")) == "OVERLOADED"
    assert get(idle[0], PLAIN).status == 200
    capped.connections.close()
    eventually(lambda: code(capped.request("GET", PLAIN)) == 200)


@pytest.mark.parametrize("piece", [b"Name: value\r\n", b"x"], ids=["lines", "one line"])
def test_endless_headers_are_refused(capped, piece):
    connection = capped.open(head("GET", "/"))
    with suppress(ConnectionError):
        while not select([connection], [], [], 0)[0]:
            connection.sendall(piece * 4096)
    assert refusal_on(connection) == "REQUEST_INVALID"
    capped.assert_serves()


def test_endless_http2_headers_end_the_connection(capped):
    def frame(kind, payload):
        return len(payload).to_bytes(3) + bytes([kind, 0, 0, 0, 0, 1]) + payload

    headers, continuation, field = 1, 9, b"\0\x01a\x01b"
    connection, session = capped.open_http2()
    connection.sendall(session.data_to_send() + frame(headers, field))
    with pytest.raises(OSError) as ending:
        for _ in range(10_000):
            connection.sendall(frame(continuation, field * 3000))
    assert ending.type is not TimeoutError
    capped.assert_serves()


def test_endless_headers_from_the_upstream_are_refused(capped):
    def babble(exchange):
        exchange.wfile.write(b"HTTP/1.1 200 OK\r\nName: ")
        while True:
            exchange.wfile.write(b"x" * 4096)

    capped.origin.routes["/babble"] = babble
    assert code(capped.request("GET", f"{PLAIN}/babble")) == "UPSTREAM_FAILED"
    capped.assert_serves()


OVERSIZED_JSON = {
    "just too deep": "[" * 129 + "]" * 129,
    "deep arrays": "[" * 1_000_000 + "]" * 1_000_000,
    "deep objects": '{"a":' * 200_000 + "1" + "}" * 200_000,
    "many values": "[" + "0," * 2_000_000 + "0]",
    "many objects": "[" + "{}," * 200_000 + "{}]",
}


@pytest.mark.parametrize("shape", OVERSIZED_JSON)
def test_json_past_its_limits_is_refused(capped, shape):
    body = f'{{"amount": 1, "more": {OVERSIZED_JSON[shape]}}}'
    call = json.dumps(tool_call(1, "delete", arguments="HERE")).replace('"HERE"', body)
    answers = [
        capped.request("POST", PLAIN + path, data=content, headers=JSON).text
        for path, content in [("/pay", body), ("/mcp", call)]
    ]
    assert capped.origin.requests == []
    capped.assert_serves()
    assert all("BODY_TOO_LARGE" in answer for answer in answers), answers


def test_many_compression_bombs_at_once_are_refused(capped):
    codes = capped.at_once(12, "POST", "/pay", data=BOMB, headers=GZIPPED)
    assert codes - {"OVERLOADED"} == {"BODY_TOO_LARGE"}
    capped.assert_serves()


def test_many_compression_bombs_from_the_upstream_are_refused(capped):
    capped.origin.publish("/filtered", BOMB, GZIPPED)
    assert capped.at_once(12, "GET", "/filtered") - {"OVERLOADED"} == {"UPSTREAM_FAILED"}
    capped.assert_serves()


@pytest.mark.parametrize(
    "content", ['"' + " " * 30 * MIB + '"', "0," * 1_900_000 + "0"], ids=["text", "values"]
)
def test_compressed_bodies_count_as_held_at_their_parsed_size(capped, content):
    """Each is under the limits for one body, and waits for a person."""
    body = gzip.compress(f'{{"note": [{content}]}}'.encode(), 1)
    request = upload(len(body), "/held", Content_Encoding="gzip") + body
    answered, _, _ = select([capped.open(request) for _ in range(9)], [], [], 2 * PATIENCE)
    assert answered and refusal_on(answered[0]) == "OVERLOADED"


def test_held_bodies_past_their_room_are_refused(capped):
    unfinished = [capped.open(upload(31 * MIB) + b" " * 30 * MIB) for _ in range(9)]
    answered, _, _ = select(unfinished, [], [], PATIENCE)
    assert refusal_on(answered[0]) == "OVERLOADED"
    capped.assert_serves()


def test_a_flood_of_http2_resets_leaves_nothing_open(capped):
    target = {":method": "GET", ":scheme": "https", ":authority": HOST, ":path": "/silent"}
    for _ in range(10):
        connection, session = capped.open_http2()
        for stream in range(1, 2000, 2):
            session.send_headers(stream, list(target.items()), end_stream=True)
            session.reset_stream(stream)
        with suppress(OSError):
            connection.sendall(session.data_to_send())
        capped.assert_serves()
    capped.connections.close()
    eventually(lambda: all(call["outcome"] or call["code"] for call in capped.veda.log()))


def test_more_hosts_than_the_certificate_cache_holds_are_each_refused(capped):
    context = capped.context()
    for number in range(1100):
        host = f"127.1.{number // 250}.{number % 250 + 1}"
        with context.wrap_socket(capped.connect(f"{host}:443"), server_hostname=host) as tls:
            tls.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            assert get(tls, host=host).headers["Veda-Code"] == "NO_MATCHING_RULE"
    capped.assert_serves()


@pytest.mark.parametrize("capped", ['timeout = "2s"'], indirect=True)
def test_a_provider_that_never_answers_times_out(capped):
    waiting = [capped.open(head("GET", f"/silent/{number}") + b"\r\n") for number in range(200)]
    capped.assert_serves()
    assert {refusal_on(connection) for connection in waiting} == {"UPSTREAM_TIMEOUT"}


def test_calls_past_the_approval_queue_do_not_wait(capped):
    waiting = [capped.open(upload(2, f"/held?{number}") + b"{}") for number in range(257)]
    answered, _, _ = select(waiting, [], [], PATIENCE)
    assert [refusal_on(connection) for connection in answered] == ["APPROVAL_PENDING"]
    capped.assert_serves()


def test_requests_past_those_that_a_silent_mcp_server_leaves_open_are_refused(veda):
    entrance = expose(veda, "stdio>command", ["sh", "-c", "cat > /dev/null"], [allow(tool="*")])
    peer = StdioPeer(veda, entrance.command)
    cap_memory(peer.process)
    for number in range(10_001):
        peer.send(message("ping", number))
    reply = peer.receive()
    assert reply["id"] == 10_000 and "OVERLOADED" in json.dumps(reply)
