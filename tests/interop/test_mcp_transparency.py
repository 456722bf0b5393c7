"""What an ordinary MCP client relies on still holds with veda in between."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import eventually
from mcp_routes import EVERY_ROUTE, STREAMABLE, TO_HTTP, allow
from mcp_wire import MODERN_META, message, names_in, text_of, tool_call
from servers.scripted_mcp import CHALLENGE, README, RICH_RESULT

pytest_plugins = ["mcp_wire"]

every_route = pytest.mark.parametrize("route", EVERY_ROUTE)
http_to_http = pytest.mark.parametrize("route", ["listen>http", "proxy>http"])


@every_route
def test_a_call_and_its_result_keep_every_field(rig, route):
    call = tool_call(0, "rich", arguments={"large": 2**70}, _meta={"com.example/x": None}, extra=[])
    assert rig.connect(route).exchange(call) == {"jsonrpc": "2.0", "id": 0, "result": RICH_RESULT}
    assert rig.script.received("tools/call") == [call]


@every_route
def test_a_list_keeps_its_cache_hints_and_gains_nothing(rig, route):
    peer = rig.connect(route, [allow(tool="*")])
    assert peer.request("tools/list")["result"] == rig.script.page(None)
    assert peer.request("tools/list", cursor="2")["result"] == rig.script.page("2")


@every_route
def test_progress_comes_before_the_result(rig, route):
    peer = rig.connect(route)
    notice = peer.call("progress", _meta={"progressToken": "mine"})
    assert notice["params"] == {"progressToken": "mine", "progress": 1}
    assert text_of(peer.receive()) == "ran progress"


@every_route
def test_a_new_tool_is_announced_listed_and_callable(rig, route):
    peer = rig.connect(route)
    assert "grown" not in names_in(peer.request("tools/list"))
    assert peer.call("grow")["method"] == "notifications/tools/list_changed"
    assert text_of(peer.receive()) == "ran grow"
    assert "grown" in names_in(peer.request("tools/list"))
    assert text_of(peer.call("grown")) == "ran grown"


@every_route
def test_a_server_request_may_reuse_the_id_of_the_pending_call(rig, route):
    peer = rig.connect(route)
    asked = peer.exchange(tool_call(1, "sample"))
    assert (asked["method"], asked["id"]) == ("sampling/createMessage", 1)
    sampled = {"jsonrpc": "2.0", "id": 1, "result": {"content": {"type": "text", "text": "Paris"}}}
    assert text_of(peer.exchange(sampled)) == "Paris"


@every_route
def test_nothing_queues_behind_a_slow_call_and_its_cancellation_arrives(rig, route):
    peer = rig.connect(route)
    peer.send(tool_call("slow-one", "slow"))
    [slow] = eventually(lambda: rig.script.received("tools/call"))
    assert text_of(peer.call("read")) == "ran read"
    peer.send(message("notifications/cancelled", requestId="slow-one"))
    [notice] = eventually(lambda: rig.script.received("notifications/cancelled"))
    assert notice["params"]["requestId"] == slow["id"]


def test_a_cancelled_call_does_not_end_in_an_http_error(rig):
    peer = rig.connect("listen>command")
    with ThreadPoolExecutor() as pool:
        cancelled = pool.submit(peer.post, tool_call(1, "slow"))
        eventually(rig.script.called)
        peer.send(message("notifications/cancelled", requestId=1))
        eventually(lambda: rig.script.received("notifications/cancelled"))
        peer.http.delete(peer.url)
        assert cancelled.result().is_success


@every_route
def test_a_task_is_started_polled_and_collected(rig, route):
    peer = rig.connect(route)
    task = peer.call("task", task={"ttl": 60000})["result"]["task"]["taskId"]
    assert peer.request("tasks/get", taskId=task)["result"]["status"] == "completed"
    assert text_of(peer.request("tasks/result", taskId=task)) == f"output of {task}"


@pytest.mark.parametrize("route", [route for route in EVERY_ROUTE if "sse" not in route])
def test_a_task_passes_without_a_session(rig, route):
    peer = rig.expose(route).peer()
    started = peer.call("task", _meta=MODERN_META)["result"]
    assert started == {"resultType": "task", "taskId": "t1", "status": "working"}
    polled = peer.request("tasks/get", taskId="t1", _meta=MODERN_META)
    assert polled["result"]["status"] == "completed"


@pytest.mark.parametrize("route", ["stdio>http", "stdio>sse"])
@pytest.mark.parametrize("status", [401, 404, 500])
def test_an_upstream_failure_is_a_prompt_error_with_the_same_id(rig, route, status):
    peer = rig.connect(route)
    peer.call("read")
    rig.server.status = status
    reply = peer.exchange(tool_call("mine", "read"))
    assert reply["id"] == "mine" and str(status) in str(reply)
    assert "error" in reply or reply["result"]["isError"]


def test_an_answer_that_cannot_be_read_is_a_prompt_error(rig):
    peer = rig.connect("stdio>http")
    rig.server.frame = lambda _: "event: message\ndata: \u00a0{}\n\n"
    reply = peer.exchange(message("tools/list", "mine"))
    assert reply["id"] == "mine" and "error" in reply


@http_to_http
def test_an_oauth_challenge_and_the_token_pass_intact(rig, route):
    peer = rig.expose(route).peer()
    rig.server.status = 401
    for request in [message("initialize", 1), tool_call(2, "read")]:
        answer = peer.post(request, authorization="Bearer expired")
        assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, CHALLENGE)
        assert rig.server.heads[-1]["Authorization"] == "Bearer expired"


@http_to_http
def test_oauth_discovery_is_relayed_as_plain_http(rig, route):
    peer = rig.expose(route).peer()
    url = peer.url.replace("/mcp", "/.well-known/oauth-protected-resource")
    answer = peer.http.get(url, headers={"Accept": "application/json"})
    assert (answer.status_code, answer.json()) == (200, {"resource": f"{rig.server.origin}/mcp"})


@pytest.mark.parametrize("route", TO_HTTP)
def test_a_gzipped_answer_is_filtered_and_stays_readable(rig, route):
    rig.server.gzips = True
    peer = rig.connect(route)
    names = names_in(peer.request("tools/list"))
    assert "read" in names and "delete" not in names
    assert peer.call("rich")["result"] == RICH_RESULT


@pytest.mark.parametrize("route", STREAMABLE)
def test_events_are_named_message(rig, route):
    answer = rig.connect(route).post(tool_call(1, "progress", _meta={"progressToken": 1}))
    assert answer.text.count("event: message\n") == 2


def test_an_absolute_sse_endpoint_is_moved_to_the_wrappers_origin(rig):
    rig.server.endpoint_origin = rig.server.origin
    peer = rig.connect("listen-sse>sse")
    assert peer.url.startswith(rig.entrance.url.removesuffix("mcp"))
    assert text_of(peer.call("read")) == "ran read"


def test_a_second_stream_does_not_end_the_server(rig):
    peer = rig.connect("listen>command")
    server = text_of(peer.call("pid"))
    with peer.http.stream("GET", peer.url) as first, peer.http.stream("GET", peer.url) as second:
        assert first.status_code == 200 and second.status_code in (200, 409)
    assert text_of(peer.call("pid")) == server


@pytest.mark.parametrize("route", ["stdio>command", "listen>http", "proxy>http"])
def test_a_harmless_result_that_mentions_credentials_passes(rig, route):
    assert text_of(rig.connect(route).call("readme")) == README
