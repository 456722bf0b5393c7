"""The ways from an MCP client through veda to a server, named `FRONT>BACK`.

The front is `stdio`, `listen` or `proxy`, the last two with `-sse` for a 2024-11-05 client.
The back is `command`, `http` or `sse`.
"""

import json
from dataclasses import dataclass
from urllib.parse import urlsplit

STDIO = ["stdio>command", "stdio>http", "stdio>sse"]
STREAMABLE = ["listen>command", "listen>http", "proxy>http"]
OLD_SSE = ["listen-sse>command", "listen-sse>sse", "proxy-sse>sse"]
EVERY_ROUTE = STDIO + STREAMABLE + OLD_SSE
TO_HTTP = [route for route in EVERY_ROUTE if route.endswith(">http")]
MODERN = "2026-07-28"
NAME = "tools"


@dataclass
class Entrance:
    """Where a client connects: a command to start, or a URL, perhaps behind a proxy."""

    command: list[str] | None = None
    url: str | None = None
    proxy: str | None = None
    is_sse: bool = False


def allow(**members):
    """A rule that lets calls through although they have no undo."""
    return {"action": "allow", "irreversible": True, **members}


def deny(**members):
    return {"action": "deny", **members}


def toml_rules(rules, **scope):
    tables = [{"name": f"rule-{number}", **scope, **rule} for number, rule in enumerate(rules)]
    return "".join(
        "[[rule]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for table in tables
    )


def back_of(route):
    return route.partition(">")[2]


def expose(veda, route, server, rules):
    """Puts veda with these rules before `server`, which is a URL or a command line."""
    is_sse = route.partition(">")[0].endswith("-sse")
    if route.startswith("proxy"):
        veda.configure(toml_rules(rules, host=urlsplit(server).netloc))
        return Entrance(url=server, proxy=f"http://{veda.serve()['proxy']}", is_sse=is_sse)
    veda.configure(toml_rules(rules, server=NAME))
    target = ["--url", server] if isinstance(server, str) else ["--", *server]
    if route.startswith("stdio"):
        return Entrance(command=veda.command("mcp", "--name", NAME, *target))
    ready = veda.start("mcp", "--name", NAME, "--listen", "127.0.0.1:0", *target)
    return Entrance(url=ready["url"], is_sse=is_sse)
