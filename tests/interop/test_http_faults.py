"""Faults that other intercepting proxies have shipped, each reduced to one case."""

import os
import queue
import shutil
import ssl

import h2.connection
import h2.events
import pytest
from clients import FOLDER, as_agent, call_grpc
from clients.sidecar import Sidecar, get
from harness import eventually
from origin import (
    DENIED_HOST,
    EVERYTHING,
    GREETING,
    HOST,
    READS,
    TUNNEL,
    URL,
    GitRepository,
    GrpcOrigin,
    HttpOrigin,
    WebSocketOrigin,
    configure,
    event_stream,
    rule,
)

DENY_LIST = rule("any-test-host", host="*.test") + rule("denied", action="deny", host=DENIED_HOST)


@pytest.fixture
def origin(veda, pki):
    with HttpOrigin(pki.server_context(HOST)) as server:
        configure(veda, pki, server.port, READS)
        yield server


@pytest.mark.parametrize("spelling", ["[denied.test]", "[[denied.test]]", "x@[denied.test]"])
def test_brackets_do_not_evade_a_deny_list(veda, pki, origin, spelling):
    configure(veda, pki, origin.port, DENY_LIST)
    connection, head = Sidecar(veda).ask_to_connect(f"{spelling}:443")
    connection.close()
    assert head.startswith("HTTP/1.1 400")
    assert "veda-code: request_" in head.lower()
    assert origin.connections == 0


@pytest.mark.parametrize("spelling", ["DENIED.test", "denied.test."])
def test_case_and_a_final_dot_do_not_evade_a_deny_list(veda, pki, origin, spelling):
    configure(veda, pki, origin.port, DENY_LIST)
    with Sidecar(veda).connect(f"{spelling}:443") as connection:
        assert get(connection, host=spelling).headers["Veda-Code"] == "POLICY_DENIED"
    assert origin.connections == 0


@pytest.mark.parametrize("rules", [READS, TUNNEL], ids=["intercepted", "tunnelled"])
def test_handshake_that_names_another_host_than_connect_is_closed(veda, pki, origin, rules):
    configure(veda, pki, origin.port, rules)
    sidecar = Sidecar(veda)
    context = sidecar.context()
    context.load_verify_locations(pki.ca)
    with pytest.raises((ssl.SSLEOFError, ConnectionError)):
        sidecar.handshake(context, DENIED_HOST)
    eventually(lambda: [call["code"] for call in veda.log()] == ["REQUEST_AMBIGUOUS"])
    assert origin.requests == []


def test_host_header_that_names_another_host_than_connect_is_refused(veda, origin):
    with Sidecar(veda).handshake() as connection:
        assert get(connection, host=DENIED_HOST).headers["Veda-Code"] == "REQUEST_AMBIGUOUS"
    assert origin.connections == 0


def test_node_fetch_of_a_loopback_url_does_not_miss_the_proxy(veda):
    veda.env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "*"}
    with HttpOrigin() as origin:
        command = ["node", FOLDER / "fetch.mjs", f"http://127.0.0.1:{origin.port}/"]
        assert "NO_MATCHING_RULE" in as_agent(veda, *command, succeeds=False)
    assert origin.connections == 0


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_proxy_credential_does_not_reach_the_server(veda, pki, scheme):
    headers = {"Proxy-Authorization": "Basic YTpi", "Authorization": "Bearer for-the-server"}
    with HttpOrigin(pki.server_context(HOST) if scheme == "https" else None) as origin:
        configure(veda, pki, origin.port, READS)
        words = [word for pair in headers.items() for word in ("--header", ": ".join(pair))]
        assert as_agent(veda, "curl", "-sS", *words, f"{scheme}://{HOST}/") == GREETING
    [seen] = origin.requests
    assert [name for name in seen.headers if name.lower().startswith("proxy-")] == []
    assert seen.headers["Authorization"] == "Bearer for-the-server"


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_event_arrives_while_its_stream_stays_open(veda, pki, origin, method):
    events = queue.SimpleQueue()
    origin.routes["/events"] = event_stream(events)
    configure(veda, pki, origin.port, EVERYTHING)
    with Sidecar(veda).request(method, f"{URL}/events", stream=True) as answer:
        assert answer.headers["Content-Type"] == "text/event-stream"
        events.put(b"data: first\n\n")
        assert next(answer.iter_lines()) == b"data: first"
    events.put(None)


@pytest.mark.parametrize("name", [HOST, "127.0.0.1", f"{'a' * 60}.{'b' * 60}.test"])
def test_certificates_pass_strict_checks(veda, name):
    sidecar = Sidecar(veda)
    context = sidecar.context()
    assert context.verify_flags & ssl.VERIFY_X509_STRICT
    with context.wrap_socket(sidecar.connect(f"{name}:443"), server_hostname=name) as connection:
        assert name in [value for _, value in connection.getpeercert()["subjectAltName"]]


def test_grpc_call_works_under_interception_with_its_trailers(veda, pki):
    with GrpcOrigin(pki) as server:
        configure(veda, pki, server.port, EVERYTHING)
        result = call_grpc(veda, "Say", "hello")
    assert (result["status"], result["replies"]) == ("OK", ["HELLO"])
    assert result["trailers"] == {"echo-length": "5"}


def await_event(connection, session, kinds):
    while True:
        connection.sendall(session.data_to_send())
        data = connection.recv(1 << 16)
        assert data, "the connection closed without an answer"
        for event in session.receive_data(data):
            if isinstance(event, kinds):
                return event


def test_websocket_over_http2_is_steered_to_http1(veda, pki):
    with WebSocketOrigin(pki) as server:
        configure(veda, pki, server.port, EVERYTHING)
        sidecar, session = Sidecar(veda), h2.connection.H2Connection()
        context = sidecar.context()
        context.set_alpn_protocols(["h2", "http/1.1"])
        with sidecar.handshake(context) as connection:
            assert connection.selected_alpn_protocol() == "h2"
            session.initiate_connection()
            await_event(connection, session, h2.events.RemoteSettingsChanged)
            # Without this setting, a client opens its WebSockets over HTTP/1.1 (RFC 8441).
            assert not session.remote_settings.enable_connect_protocol

            # One that tries anyway is told at once.
            head = {":method": "CONNECT", ":protocol": "websocket", ":scheme": "https"}
            session.send_headers(1, [*head.items(), (":authority", HOST), (":path", "/http2")])
            await_event(connection, session, h2.events.StreamReset)

        with sidecar.websocket(f"wss://{HOST}/http1") as websocket:
            assert websocket.echo("hello") == "hello"
    assert server.paths == ["/http1"]


def test_clone_over_100_mib_arrives_whole(veda, origin):
    content = os.urandom(101 << 20)
    repository = origin.routes["/large"] = GitRepository(veda.folder / "large")
    repository.commit("noise", content)
    as_agent(veda, "git", "clone", f"{URL}/large", ".")
    is_whole = (veda.work / "noise").read_bytes() == content
    assert is_whole  # pytest would try to show both sides of a comparison
    for folder in (veda.work, repository.folder):
        shutil.rmtree(folder)


def test_download_that_the_server_cuts_short_is_a_visible_error(veda, origin):
    def cut_short(exchange):
        exchange.start({"Transfer-Encoding": "chunked"})
        exchange.wfile.write(b"5\r\nstart\r\n")
        exchange.close_connection = True

    origin.routes["/"] = cut_short
    for version in ("--http1.1", "--http2"):
        assert "curl: (" in as_agent(veda, "curl", "-sS", version, URL, succeeds=False)


def test_encoded_slash_is_forwarded_as_sent(veda, origin):
    sidecar, targets = Sidecar(veda), ["/@scope%2fname", "/@scope%2Fname?a=%2f"]
    assert [sidecar.curl(URL + target) for target in targets] == [GREETING] * 2
    assert origin.targets == targets


def test_encoded_slash_does_not_change_the_verdict(veda, pki, origin):
    configure(veda, pki, origin.port, READS + rule("private", 'path = "/@private/*"', "deny"))
    sidecar = Sidecar(veda)
    for target in ("/@private/name", "/@private%2fname", "/@private%252Fname"):
        assert "POLICY_DENIED" in sidecar.curl(URL + target)
    assert "REQUEST_AMBIGUOUS" in sidecar.curl(f"{URL}/@scope%2f..%2f@private/name")
    assert origin.connections == 0
