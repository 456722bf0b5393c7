"""The Python SDK's conformance server, on any transport: `sdk_mcp.py SOURCE TRANSPORT [PORT]`."""

import importlib
import sys
from pathlib import Path

import anyio

source, transport, *port = sys.argv[1:]
sys.path.append(f"{source}/examples/servers/everything-server")
everything = importlib.import_module("mcp_everything_server.server")


@everything.mcp.tool()
async def wait_for_cancellation(file: str) -> str:
    """Writes its state to a file."""
    Path(file).write_text("waiting")
    try:
        return await anyio.sleep_forever()
    finally:
        Path(file).write_text("cancelled")


options = {"host": "127.0.0.1", "port": int(port[0])} if port else {}
if transport == "streamable-http":
    options |= {"event_store": everything.event_store, "retry_interval": 100}
everything.mcp.run(transport=transport, **options)
