"""The official Python SDK's client and server.

Tests import this as well as loading it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import httpx2
import pytest
from harness import HERE, PREFIX, eventually, free_port, is_listening
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

SERVER = [sys.executable, str(HERE / "servers/sdk_mcp.py"), str(PREFIX / "mcp-source")]


def connect(entrance, variables=None, **options):
    """A client, which gives a command only the SDK's few default variables and these."""
    options = {"read_timeout_seconds": 15, "cache": None, **options}
    if entrance.command:
        command, *arguments = entrance.command
        server = StdioServerParameters(command=command, args=arguments, env=variables)
    elif entrance.is_sse:
        server = sse_client(
            entrance.url, httpx_client_factory=lambda **given: http_client(entrance, **given)
        )
    else:
        server = streamable(entrance)
    return Client(server, **options)


def http_client(entrance, **options):
    return httpx2.AsyncClient(proxy=entrance.proxy, trust_env=False, **{"timeout": 30, **options})


@asynccontextmanager
async def streamable(entrance):
    async with (
        http_client(entrance) as http,
        streamable_http_client(entrance.url, http_client=http) as streams,
    ):
        yield streams


def text_of(result):
    return result.content[0].text


@contextmanager
def listening(transport, path):
    port = free_port()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*SERVER, transport, str(port)], **quiet) as process:
        try:
            eventually(lambda: is_listening(port), 30)
            yield f"http://127.0.0.1:{port}{path}"
        finally:
            process.kill()


@pytest.fixture(scope="session")
def sdk_servers():
    """The conformance server, for each back of a route."""
    with listening("streamable-http", "/mcp") as http, listening("sse", "/sse") as sse:
        yield {"command": [*SERVER, "stdio"], "http": http, "sse": sse}


@pytest.fixture
def anyio_backend():
    return "asyncio"
