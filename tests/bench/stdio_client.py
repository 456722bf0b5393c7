"""Calls the stdio server's tool, one call at a time."""

import itertools
import json
import sys
import time
from pathlib import Path

from messages import MCP_GREETING, MCP_PEER, TOOL_CALL, TOOL_RESULT, json_rpc
from processes import Failure, Process
from results import Sample, from_latencies

SERVER = [sys.executable, str(Path(__file__).with_name("stdio_server.py"))]


def send(server: Process, message: str) -> None:
    server.stdin.write(message.encode() + b"\n")
    server.stdin.flush()


def greet(server: Process) -> None:
    greeting = {**MCP_GREETING, "capabilities": {}, "clientInfo": MCP_PEER}
    send(server, json_rpc(id="greet", method="initialize", params=greeting))
    server.read_line()
    send(server, json_rpc(method="notifications/initialized"))
    send(server, json_rpc(id="list", method="tools/list"))
    server.read_line()


def call_tool(server: Process, seconds: int) -> Sample:
    """The rate counts only the time spent waiting, not the client's own work."""
    micros = []
    end = time.perf_counter() + seconds
    for number in itertools.count():
        request = json_rpc(id=number, method="tools/call", params=TOOL_CALL)
        start = time.perf_counter()
        send(server, request)
        line = server.read_line()
        micros.append((time.perf_counter() - start) * 1e6)
        reply = json.loads(line)
        if (
            reply.get("id") != number
            or reply.get("result", {}).get("content") != TOOL_RESULT["content"]
        ):
            raise Failure(f"the tool answered {line[:300]!r}")
        if start > end:
            break
    return from_latencies(micros, sum(micros) / 1e6)
