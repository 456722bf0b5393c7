"""The bodies that are sent and answered, each about 1 KB unless it is given a size."""

import json

FILLER = "x" * 1000
DOCUMENT = json.dumps({"text": FILLER})

TOOL = {"name": "lookup", "inputSchema": {"type": "object"}}
TOOL_CALL = {"name": TOOL["name"], "arguments": {"text": FILLER}}
TOOL_RESULT = {"content": [{"type": "text", "text": FILLER}]}
MCP_REVISION = "2025-06-18"
MCP_GREETING = {"protocolVersion": MCP_REVISION, "capabilities": {"tools": {}}}
MCP_PEER = {"name": "bench", "version": "1"}

PROSE = "Order 48213 left the depot on 4 March, and the customer was told to expect it by noon. "


def sized_document(size: int) -> str:
    """JSON of exactly that many bytes, with words and numbers for the detectors to read."""
    room = size - len('{"text": ""}')
    return json.dumps({"text": (PROSE * (room // len(PROSE) + 1))[:room]})


def json_rpc(**members: object) -> str:
    return json.dumps({"jsonrpc": "2.0", **members})


# Over HTTP each request stands alone, so one id serves them all and nginx can answer from a string.
HTTP_TOOL_CALL = json_rpc(id=1, method="tools/call", params=TOOL_CALL)
HTTP_TOOL_RESULT = json_rpc(id=1, result=TOOL_RESULT)
