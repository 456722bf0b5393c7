"""An MCP server on standard input and output, with one tool that answers at once."""

import json
import sys

from messages import MCP_GREETING, MCP_PEER, TOOL, TOOL_RESULT, json_rpc

RESULTS = {
    "initialize": {**MCP_GREETING, "serverInfo": MCP_PEER},
    "tools/list": {"tools": [TOOL]},
    "tools/call": TOOL_RESULT,
}

if __name__ == "__main__":
    for line in sys.stdin.buffer:
        request = json.loads(line)
        if "id" in request:
            reply = json_rpc(id=request["id"], result=RESULTS.get(request["method"], {}))
            sys.stdout.write(reply + "\n")
            sys.stdout.flush()
