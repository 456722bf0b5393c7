"""As much of the filesystem MCP server as one write needs. It starts in a few milliseconds."""

import json
import sys

TOOLS = ["write_file", "edit_file", "move_file", "create_directory", "list_allowed_directories"]


def answer(method, params):
    if method == "initialize":
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "files", "version": "1"},
        }
    if method == "tools/list":
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}
    if params.get("name") == "write_file":
        with open(params["arguments"]["path"], "w") as file:
            file.write(params["arguments"]["content"])
    return {"content": [{"type": "text", "text": f"Allowed directories:\n{sys.argv[1]}"}]}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = answer(request["method"], request.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
