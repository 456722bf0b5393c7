"""The official SDK's client and server, with veda between them on every pairing of transports."""

import anyio
import pytest
from harness import eventually
from mcp import MCPError, types
from mcp_routes import EVERY_ROUTE, MODERN, TO_HTTP, allow, back_of, deny, expose
from mcp_sdk import connect, text_of
from mcp_wire import HttpPeer, message

pytest_plugins = ["mcp_sdk"]
pytestmark = pytest.mark.anyio

RULES = [
    allow(tool=["test_*", "wait_for_cancellation"]),
    allow(operation=["mcp.resource", "mcp.prompt"]),
    deny(tool="test_image_content"),
    deny(tool="test_sampling", when='args.prompt == "forbidden"'),
]
PAIRINGS = [(route, "legacy") for route in EVERY_ROUTE] + [
    (route, "auto") for route in EVERY_ROUTE if "sse" not in route
]


async def sample(_context, _params):
    content = types.TextContent(type="text", text="sampled")
    return types.CreateMessageResult(role="assistant", content=content, model="none")


async def elicit(_context, params):
    answers = dict.fromkeys(params.requested_schema["properties"], "elicited")
    return types.ElicitResult(action="accept", content=answers)


async def check_policy(client):
    listed = [tool.name for tool in (await client.list_tools()).tools]
    assert "test_sampling" in listed
    assert not {"test_image_content", "json_schema_2020_12_tool"} & set(listed)
    assert "simple text" in text_of(await client.call_tool("test_simple_text"))
    for tool, arguments, code in [
        ("test_image_content", {}, "POLICY_DENIED"),
        ("test_sampling", {"prompt": "forbidden"}, "POLICY_DENIED"),
        ("json_schema_2020_12_tool", {}, "NO_MATCHING_RULE"),
    ]:
        result = await client.call_tool(tool, arguments)
        assert result.is_error and text_of(result).startswith(code)


async def check_progress(client):
    steps = []

    async def note(progress, _total, _message):
        steps.append(progress)

    await client.call_tool("test_tool_with_progress", progress_callback=note)
    assert steps == [0, 50, 100]


async def check_server_requests(client):
    assert "sampled" in text_of(await client.call_tool("test_sampling", {"prompt": "hello"}))
    assert "elicited" in text_of(await client.call_tool("test_elicitation", {"message": "who?"}))


async def check_round_trips(client):
    result = await client.call_tool("test_input_required_result_sampling")
    assert text_of(result) == "Model said: sampled"
    result = await client.call_tool("test_input_required_result_multi_round")
    assert text_of(result) == "elicited likes elicited."


async def check_cancellation(client, file):
    async def reaches(state):
        await anyio.to_thread.run_sync(
            eventually, lambda: file.exists() and file.read_text() == state
        )

    async with anyio.create_task_group() as calls:
        calls.start_soon(client.call_tool, "wait_for_cancellation", {"file": str(file)})
        await reaches("waiting")
        calls.cancel_scope.cancel()
    await reaches("cancelled")


@pytest.mark.parametrize(("route", "mode"), PAIRINGS)
async def test_a_whole_conversation_passes_under_policy(veda, sdk_servers, route, mode):
    entrance = expose(veda, route, sdk_servers[back_of(route)], RULES)
    callbacks = {"sampling_callback": sample, "elicitation_callback": elicit}
    async with connect(entrance, mode=mode, **callbacks) as client:
        is_modern = client.protocol_version == MODERN
        assert is_modern == (mode == "auto")
        await check_policy(client)
        await check_progress(client)
        await (check_round_trips if is_modern else check_server_requests)(client)
        await check_cancellation(client, veda.work / "state")
        assert (await client.read_resource("test://static-text")).contents[0].text
        assert (await client.get_prompt("test_simple_prompt")).messages

    def answered():
        return {call["operation"]: call["call"] for call in veda.log() if call["outcome"] == "ok"}

    eventually(lambda: set(answered()) >= {"mcp.tool", "mcp.resource", "mcp.prompt"})
    assert "test://static-text" in veda("show", answered()["mcp.resource"]).stdout
    assert len(veda.log("--code", "POLICY_DENIED")) == 2


@pytest.mark.parametrize("route", ["stdio>sse", "listen-sse>sse"])
async def test_a_client_that_probes_falls_back_on_an_old_server(veda, sdk_servers, route):
    async with connect(expose(veda, route, sdk_servers["sse"], RULES)) as client:
        assert "simple text" in text_of(await client.call_tool("test_simple_text"))


@pytest.mark.parametrize("route", TO_HTTP)
async def test_resources_and_prompts_need_a_rule_too(veda, sdk_servers, route):
    entrance = expose(veda, route, sdk_servers["http"], [allow(tool="test_simple_text")])
    async with connect(entrance) as client:
        with pytest.raises(MCPError, match="NO_MATCHING_RULE"):
            await client.read_resource("test://static-text")
        with pytest.raises(MCPError, match="NO_MATCHING_RULE"):
            await client.get_prompt("test_simple_prompt")
    assert len(veda.log("--refused")) == 2


@pytest.mark.parametrize("route", TO_HTTP)
async def test_a_result_on_a_resumed_stream_arrives_and_is_recorded(veda, sdk_servers, route):
    async with connect(expose(veda, route, sdk_servers["http"], RULES), mode="legacy") as client:
        assert "completed" in text_of(await client.call_tool("test_reconnection"))
    outcomes = eventually(
        lambda: [c["outcome"] for c in veda.log() if c["operation"] == "mcp.tool" and c["outcome"]]
    )
    assert outcomes == ["ok"]


@pytest.mark.parametrize("route", TO_HTTP)
async def test_arguments_that_are_mirrored_in_headers_pass(veda, sdk_servers, route):
    async with connect(expose(veda, route, sdk_servers["http"], RULES)) as client:
        await client.list_tools()
        assert "zürich" in text_of(
            await client.call_tool("test_x_mcp_header", {"region": "zürich"})
        )


async def test_one_bad_request_does_not_spoil_the_shared_server_for_others(veda, sdk_servers):
    entrance = expose(veda, "listen>command", sdk_servers["command"], RULES)
    without_meta = HttpPeer(entrance).post(
        message("server/discover", 1), mcp_protocol_version=MODERN, mcp_method="server/discover"
    )
    async with connect(entrance, mode=MODERN) as client:
        assert "simple text" in text_of(await client.call_tool("test_simple_text"))
    assert (without_meta.status_code, without_meta.json()["error"]["code"]) == (400, -32602)
