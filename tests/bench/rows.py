"""The benchmark's rows and their targets. To add a row, add an entry to ROWS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import loads
from contestants import (
    Contestant,
    Traffic,
    direct_stdio,
    nginx_idle,
    nginx_proxy,
    veda_idle,
    veda_mcp_http,
    veda_proxy,
    veda_stdio,
)
from figures import Conclusion, added_p50, fdatasync, memory, rate_ratio, ready
from messages import DOCUMENT, HTTP_TOOL_CALL, MCP_REVISION
from testbed import Testbed
from veda_home import Rule


@dataclass(frozen=True)
class Row:
    name: str
    about: str
    # Two, by label: the subject, then the baseline.
    contestants: dict[str, Contestant]
    figures: Sequence[Conclusion]


def against_nginx(traffic: Traffic) -> dict[str, Contestant]:
    return {"veda": veda_proxy(traffic), "nginx": nginx_proxy(traffic)}


def many_rules_against_few(unmatched: Callable[[Testbed, int], Rule]) -> dict[str, Contestant]:
    def with_rules(count: int) -> Contestant:
        traffic = replace(GET, rule={"path": GET.path})
        return veda_proxy(traffic, lambda bed: [unmatched(bed, n) for n in range(count - 1)])

    return {f"{count:,} rules": with_rules(count) for count in (10_000, 10)}


IRREVERSIBLE: Rule = {"irreversible": True}
GET = Traffic(loads.wrk())
POST = Traffic(loads.wrk(DOCUMENT), rule=IRREVERSIBLE)
MCP_HEADERS = "Accept: application/json, text/event-stream", f"MCP-Protocol-Version: {MCP_REVISION}"
LOADED_MEMORY = memory(at_most=48)
TRANSFER_TARGETS = [rate_ratio(at_least=0.7), memory(at_most=64)]

ROWS = [
    Row("get", "GET", against_nginx(GET), [rate_ratio(at_least=0.5), LOADED_MEMORY]),
    Row(
        "post",
        "POST of JSON, synced before it is forwarded",
        against_nginx(POST),
        [rate_ratio(at_least=0.45), LOADED_MEMORY],
    ),
    Row(
        "https",
        "GET, intercepted, with TLS on both sides",
        against_nginx(replace(GET, upstream="tls")),
        [rate_ratio(at_least=0.65), LOADED_MEMORY],
    ),
    Row(
        "http2",
        "as https, with HTTP/2 from the client",
        against_nginx(Traffic(loads.http2, upstream="tls")),
        [rate_ratio(), LOADED_MEMORY],
    ),
    Row(
        "new-tls",
        "a full TLS handshake for each GET; the client limits the rate, so compare CPU",
        against_nginx(Traffic(loads.new_connections, upstream="tls")),
        [rate_ratio(), LOADED_MEMORY],
    ),
    Row(
        "mcp-http",
        "a read-only tools/call over HTTP, against nginx's POST",
        {
            "veda": veda_mcp_http(loads.wrk(HTTP_TOOL_CALL, headers=MCP_HEADERS)),
            "nginx": nginx_proxy(POST),
        },
        [rate_ratio(at_least=0.4), LOADED_MEMORY],
    ),
    Row(
        "refused",
        "a GET that no rule allows, against nginx's `return 403`",
        against_nginx(
            Traffic(
                loads.wrk(refused=True),
                "/forbidden",
                rule={"path": GET.path},
                event="TOOL_CALL_REFUSED",
            )
        ),
        [rate_ratio(), LOADED_MEMORY],
    ),
    Row(
        "latency-read",
        "GET on one connection",
        against_nginx(replace(GET, load=loads.wrk(connections=1))),
        [rate_ratio(), added_p50(at_most=40)],
    ),
    Row(
        "latency-write",
        "synced POST on one connection",
        against_nginx(replace(POST, load=loads.wrk(DOCUMENT, connections=1))),
        [rate_ratio(), added_p50(at_most=40, plus_fdatasync=True), fdatasync],
    ),
    Row(
        "first-event",
        "time to the first server-sent event",
        against_nginx(Traffic(loads.first_event, "/stream/events")),
        [added_p50()],
    ),
    Row(
        "rules-hosts",
        "GET with a rule for each of many hosts",
        many_rules_against_few(lambda _, n: {"host": f"host-{n}.example.test"}),
        [rate_ratio(at_least=0.9)],
    ),
    Row(
        "rules-paths",
        "GET with a rule for each of many paths on its host",
        many_rules_against_few(lambda bed, n: {"host": bed.upstreams["plain"], "path": f"/{n}/*"}),
        [rate_ratio(at_least=0.9)],
    ),
    Row(
        "download",
        "one large GET",
        against_nginx(Traffic(loads.transfer, "/stream/download")),
        TRANSFER_TARGETS,
    ),
    Row(
        "upload",
        "one large PUT",
        against_nginx(Traffic(loads.upload, "/stream/upload", "sink", IRREVERSIBLE)),
        TRANSFER_TARGETS,
    ),
    Row(
        "stdio",
        "a read-only tools/call on stdio, wrapped and direct",
        {"veda": veda_stdio, "direct": direct_stdio},
        [rate_ratio(), added_p50(at_most=60)],
    ),
    Row(
        "idle",
        "memory and start-up on a new home, whose keys must be made",
        {"veda": veda_idle(GET, on_used_home=False), "nginx": nginx_idle(GET)},
        [memory(at_most=15), ready(at_most=30)],
    ),
    Row(
        "start-up",
        "the same on the ledger that a round of GETs left",
        {"veda": veda_idle(GET, on_used_home=True), "nginx": nginx_idle(GET)},
        [memory(at_most=15), ready(at_most=30)],
    ),
]
