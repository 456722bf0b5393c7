"""Every protocol passes through the proxy unchanged, and none is a way round policy."""

import gzip
import hashlib
import json
import os
import queue
import re
import ssl
from http.client import IncompleteRead
from pathlib import Path

import pytest
from clients import call_grpc
from clients.sidecar import Sidecar, get, read_answer, read_head
from harness import Pki, eventually, free_port, is_listening, program
from origin import (
    EVERYTHING,
    GREETING,
    HOST,
    READS,
    TUNNEL,
    URL,
    GrpcOrigin,
    HttpOrigin,
    TcpOrigin,
    WebSocketOrigin,
    configure,
    event_stream,
    rule,
)
from websockets import ConnectionClosedError

MIB = 1 << 20
LARGE_BODY_MIB = 160
SMALL_AMOUNTS = rule("small", 'when = "int(args.amount) <= 100"\nirreversible = true')
GZIPPED_JSON = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
BANNER = b"220 ready\r\n"
NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen 127.0.0.1:{} ssl http2; ssl_certificate {}; ssl_certificate_key {};
    return 200 "$server_protocol";
  }}
}}
"""


@pytest.fixture
def origin(pki):
    with HttpOrigin(pki.server_context(HOST)) as server:
        yield server


@pytest.fixture
def proxy_to(veda, pki):
    def start(server, rules):
        configure(veda, pki, server.port, rules)
        return Sidecar(veda)

    return start


@pytest.fixture
def grpc_origin(veda, pki):
    with GrpcOrigin(pki) as server:
        configure(veda, pki, server.port, EVERYTHING)
        yield server


@pytest.fixture
def websocket(pki, proxy_to):
    with (
        WebSocketOrigin(pki) as server,
        proxy_to(server, EVERYTHING).websocket(f"wss://{HOST}/") as connection,
    ):
        yield connection


@pytest.fixture
def greeted_tunnel(proxy_to):
    """A tunnel to a server that has spoken first, as SMTP and SSH do, and now echoes."""

    def greet_then_echo(connection):
        connection.sendall(BANNER)
        while data := connection.recv(1024):
            connection.sendall(data)

    with TcpOrigin(greet_then_echo) as server, proxy_to(server, TUNNEL).connect() as connection:
        assert connection.recv(1024) == BANNER
        yield connection


@pytest.fixture
def open_events(origin, proxy_to):
    """An event stream that is open at the client, and the queue that feeds it at the server."""
    events = queue.SimpleQueue()
    origin.routes["/events"] = event_stream(events)
    with proxy_to(origin, READS).handshake() as connection:
        yield get(connection, "/events"), events
    events.put(None)


def refusal(answer):
    return answer.status_code, answer.headers.get("Veda-Code")


def logged(veda, *fields):
    return [tuple(call[field] for field in fields) for call in veda.log()]


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) << 10


@pytest.mark.parametrize("version", ["2", "1.1"])
def test_both_legs_speak_the_clients_http_version(veda, pki, version):
    port, settings = free_port(), veda.folder / "nginx.conf"
    settings.write_text(NGINX.format(port, *pki.certificate(HOST)))
    veda.spawn([program("nginx"), "-p", veda.folder, "-c", settings])
    eventually(lambda: is_listening(port))
    configure(veda, pki, port, READS)
    shown = Sidecar(veda).curl(f"--http{version}", "--write-out", " %{http_version}", URL)
    assert shown == f"HTTP/{float(version)} {version}"


def test_http2_client_reaches_a_server_without_http2(origin, proxy_to):
    words = ["--http2", "--json", '{"a":1}', "--write-out", " %{http_version}", f"{URL}/?q=1"]
    cookies = ["--header", "Cookie: a=1", "--header", "Cookie: b=2"]
    assert proxy_to(origin, EVERYTHING).curl(*words, *cookies) == f"{GREETING} 2"
    [seen] = origin.requests
    assert (seen.target, seen.headers["Host"], seen.body) == ("/?q=1", HOST, b'{"a":1}')
    # HTTP/2 may split the cookies over several fields. HTTP/1.1 may not (RFC 9113, 8.2.3).
    assert seen.headers.get_all("Cookie") == ["a=1; b=2"]


@pytest.mark.parametrize(("method", "replies"), [("Fail", []), ("ChatThenFail", ["A"])])
def test_grpc_error_arrives_with_its_details_and_trailers(veda, grpc_origin, method, replies):
    result = call_grpc(veda, method, "a")
    assert (result["status"], result["details"]) == ("NOT_FOUND", "no such thing")
    assert result["replies"] == replies
    assert "echo-length" in result["trailers"]
    assert logged(veda, "decision", "outcome") == [("allowed", "error")]


def test_grpc_streams_in_both_directions_at_once(veda, grpc_origin):
    result = call_grpc(veda, "Chat", "ping", "pong", "done")
    assert (result["status"], result["replies"]) == ("OK", ["PING", "PONG", "DONE"])


def test_websocket_carries_text_binary_pings_and_a_clean_close(veda, websocket):
    for message in ("héllo", os.urandom(MIB // 2)):
        assert websocket.echo(message) == message
    websocket.ping()
    assert websocket.hang_up() == 1000
    assert logged(veda, "operation", "effect") == [("http.upgrade", "irreversible")]


def test_each_server_sent_event_arrives_before_the_next_is_sent(open_events):
    answer, events = open_events
    for event in (b"id: 1\ndata: one\n\n", b": comment\n\n", b"event: end\ndata:\n\n"):
        events.put(event)
        assert answer.read(len(event)) == event
    events.put(None)
    assert answer.read() == b""


def offer_upload(connection):
    head = f"PUT / HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: 5\r\nExpect: 100-continue\r\n\r\n"
    connection.sendall(head.encode())
    return read_head(connection)


def test_allowed_upload_is_told_to_continue(origin, proxy_to):
    with proxy_to(origin, EVERYTHING).handshake() as connection:
        assert offer_upload(connection).startswith("HTTP/1.1 100")
        connection.sendall(b"hello")
        assert read_answer(connection).read().decode() == GREETING
    assert origin.requests[0].body == b"hello"


def test_refused_upload_is_not_told_to_continue(origin, proxy_to):
    with proxy_to(origin, READS).handshake() as connection:
        assert offer_upload(connection).startswith("HTTP/1.1 403")
    assert origin.connections == 0


def test_plain_http_inside_connect_is_judged(veda, proxy_to):
    with HttpOrigin() as origin:
        sidecar, words = proxy_to(origin, READS), ["--proxytunnel", f"http://{HOST}/a"]
        assert sidecar.curl(*words) == GREETING
        assert "NO_MATCHING_RULE" in sidecar.curl("--request", "DELETE", *words)
    assert [request.method for request in origin.requests] == ["GET"]
    assert veda.log()[0]["target"] == f"GET http://{HOST}/a"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_ipv6_loopback_is_reached_by_its_address(pki, proxy_to, scheme):
    with HttpOrigin(pki.server_context() if scheme == "https" else None, "::1") as origin:
        authority = f"[::1]:{origin.port}"
        sidecar = proxy_to(origin, rule("ipv6", host=authority))
        assert sidecar.curl(f"{scheme}://{authority}/") == GREETING
    assert origin.requests[0].headers["Host"] == authority


def test_gzip_request_is_decoded_for_rules_and_relayed_untouched(origin, proxy_to):
    sidecar = proxy_to(origin, SMALL_AMOUNTS)
    small, large = (gzip.compress(b'{"amount": %d}' % amount) for amount in (100, 101))
    assert sidecar.request("POST", URL, data=small, headers=GZIPPED_JSON).ok
    answer = sidecar.request("POST", URL, data=large, headers=GZIPPED_JSON)
    assert refusal(answer) == (403, "NO_MATCHING_RULE")
    [seen] = origin.requests
    assert (seen.body, seen.headers["Content-Encoding"]) == (small, "gzip")


def test_gzip_response_is_relayed_untouched(origin, proxy_to):
    body = gzip.compress(GREETING.encode())
    origin.publish("/", body, GZIPPED_JSON)
    answer = proxy_to(origin, READS).request("GET", URL, stream=True)
    assert (answer.raw.read(), answer.headers["Content-Encoding"]) == (body, "gzip")


def test_compression_bomb_is_refused_in_bounded_memory(origin, proxy_to):
    sidecar = proxy_to(origin, SMALL_AMOUNTS)
    bomb = gzip.compress(b'{"amount": 1}') + gzip.compress(b" " * MIB) * 1024
    answer = sidecar.request("POST", URL, data=bomb, headers=GZIPPED_JSON)
    assert refusal(answer) == (413, "BODY_TOO_LARGE")
    assert origin.connections == 0
    assert peak_memory(sidecar.process) < 192 * MIB


def digest(blocks):
    total = hashlib.sha256()
    for block in blocks:
        total.update(block)
    return total.hexdigest()


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_large_bodies_stream_both_ways_in_constant_memory(veda, origin, proxy_to, version):
    blocks, file = [os.urandom(MIB)] * LARGE_BODY_MIB, veda.work / "large"
    origin.routes["/down"] = lambda exchange: exchange.stream(blocks)
    origin.routes["/up"] = lambda exchange: exchange.stream([digest(exchange.blocks()).encode()])
    sidecar = proxy_to(origin, EVERYTHING)
    sidecar.curl(version, URL)
    at_rest = peak_memory(sidecar.process)

    sidecar.curl(version, "--output", file, f"{URL}/down")
    assert sidecar.curl(version, "--upload-file", file, f"{URL}/up") == digest(blocks)
    assert peak_memory(sidecar.process) - at_rest < 24 * MIB
    file.unlink()


def test_tunnel_carries_a_protocol_whose_server_speaks_first(veda, greeted_tunnel):
    greeted_tunnel.sendall(b"HELO\r\n")
    assert greeted_tunnel.recv(1024) == b"HELO\r\n"
    assert logged(veda, "operation", "decision") == [("http.tunnel", "allowed")]


def test_tunnel_shows_the_servers_own_certificate_to_a_client_that_pins_it(pki, origin, proxy_to):
    pinned = ssl.PEM_cert_to_DER_cert(pki.certificate(HOST)[0].read_text())
    context = ssl.create_default_context(cafile=pki.ca)
    with proxy_to(origin, TUNNEL).handshake(context) as connection:
        assert connection.getpeercert(binary_form=True) == pinned
        assert get(connection).read().decode() == GREETING


@pytest.mark.parametrize("fault", ["unknown authority", "wrong name"])
def test_bad_upstream_certificate_gives_502(pki, proxy_to, tmp_path_factory, fault):
    if fault == "wrong name":
        context = pki.server_context("other.test")
    else:
        context = Pki(tmp_path_factory.mktemp("stranger")).server_context(HOST)
    with HttpOrigin(context) as origin:
        answer = proxy_to(origin, READS).request("GET", URL)
    assert refusal(answer) == (502, "UPSTREAM_FAILED")
    assert "certificate" in answer.json()["detail"]
    assert answer.json()["tool_may_have_seen"] is False
    assert origin.requests == []


def halt(veda):
    """Engages the kill switch, and waits for the log to blame it for the open call's end."""
    veda("halt")
    eventually(lambda: logged(veda, "code") == [("KILL_SWITCH_ACTIVE",)])


def test_kill_switch_cuts_an_open_stream(veda, open_events):
    halt(veda)
    with pytest.raises((IncompleteRead, ConnectionError)):
        open_events[0].read()


def test_kill_switch_cuts_an_open_tunnel(veda, greeted_tunnel):
    halt(veda)
    assert greeted_tunnel.recv(1024) == b""


def test_kill_switch_cuts_an_open_websocket(veda, websocket):
    halt(veda)
    with pytest.raises(ConnectionClosedError):
        websocket.receive()


@pytest.mark.parametrize(
    "override",
    [
        {"headers": {"X-HTTP-Method-Override": "DELETE"}},
        {"headers": {"X-HTTP-Method": "delete"}},
        {"headers": {"X-Method-Override": "DELETE"}},
        {"params": {"_method": "DELETE"}},
        {"data": {"_method": "DELETE"}},
        {"files": {"_method": (None, "DELETE")}},
    ],
    ids=json.dumps,
)
def test_method_override_is_judged_as_the_method_it_names(origin, proxy_to, override):
    sidecar = proxy_to(origin, EVERYTHING + rule("no-deletes", 'method = "DELETE"', "deny"))
    assert sidecar.request("POST", f"{URL}/plain").ok
    assert refusal(sidecar.request("POST", URL, **override)) == (403, "POLICY_DENIED")
    assert origin.targets == ["/plain"]


def test_method_override_does_not_make_a_write_a_read(origin, proxy_to):
    sidecar = proxy_to(origin, READS)
    for method, named in (("POST", "GET"), ("GET", "DELETE")):
        answer = sidecar.request(method, URL, headers={"X-HTTP-Method-Override": named})
        assert refusal(answer) == (403, "NO_MATCHING_RULE")
    assert origin.connections == 0


def test_graphql_query_is_a_read_and_a_mutation_is_not(veda, origin, proxy_to):
    sidecar, url = proxy_to(origin, READS), f"{URL}/graphql"
    query, mutation = {"query": "query A { viewer }"}, {"query": "mutation B { erase }"}
    both = {"query": f"{query['query']} {mutation['query']}", "operationName": "B"}
    assert sidecar.request("POST", url, json=query).ok
    for body in (mutation, both, [query, mutation]):
        assert refusal(sidecar.request("POST", url, json=body)) == (403, "NO_MATCHING_RULE")
    assert refusal(sidecar.request("GET", url, params=mutation)) == (403, "NO_MATCHING_RULE")
    assert [json.loads(request.body) for request in origin.requests] == [query]
    assert logged(veda, "operation") == [("graphql.query",)] + [("graphql.mutation",)] * 4


def test_oauth_refresh_is_a_read_and_other_grants_are_not(veda, origin, proxy_to):
    sidecar, url = proxy_to(origin, READS), f"{URL}/oauth/token"
    refresh = {"grant_type": "refresh_token", "refresh_token": "abc"}
    assert sidecar.request("POST", url, data=refresh).ok
    answer = sidecar.request("POST", url, data={"grant_type": "authorization_code", "code": "abc"})
    assert refusal(answer) == (403, "NO_MATCHING_RULE")
    assert [seen.body for seen in origin.requests] == [
        b"grant_type=refresh_token&refresh_token=abc"
    ]
    assert logged(veda, "operation", "effect")[0] == ("oauth.refresh", "read")
