"""The benchmark's rows and their targets. To add a row, add an entry to ROWS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import loads
import workspace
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
from figures import Conclusion, added_p50, fdatasync, memory, rate_ratio, ratio, ready
from messages import DOCUMENT, HTTP_TOOL_CALL, MCP_REVISION
from read_back import SLOW_READ_SECONDS, burst, paced, unpaced, unverified, verified
from testbed import Testbed
from trees import Tree
from veda_home import Rule


@dataclass(frozen=True)
class Row:
    name: str
    about: str
    # By label: the subject, the baseline, and perhaps a further baseline.
    contestants: dict[str, Contestant]
    figures: Sequence[Conclusion]
    further_figures: Sequence[Conclusion] = ()
    # Unless --rounds is given. For a row that would take minutes.
    rounds: int | None = None


def against_nginx(traffic: Traffic) -> dict[str, Contestant]:
    return {"veda": veda_proxy(traffic), "nginx": nginx_proxy(traffic)}


def many_rules_against_few(unmatched: Callable[[Testbed, int], Rule]) -> dict[str, Contestant]:
    def with_rules(count: int) -> Contestant:
        traffic = replace(GET, rule={"path": GET.path})
        return veda_proxy(traffic, lambda bed: [unmatched(bed, n) for n in range(count - 1)])

    return {f"{count:,} rules": with_rules(count) for count in (10_000, 10)}


def checkpoint_row(
    size: str, about: str, tree: Tree, *, rounds: int | None = None, of_status: float | None = None
) -> Row:
    contestants = {"veda": workspace.veda_checkpoints(tree), "cp, sync": workspace.copy(tree)}
    # git would spend its time compressing a large file.
    if tree.files > 1:
        contestants["git"] = workspace.git_add(tree)
    return Row(
        f"checkpoint-{size}",
        f"{about}: saved, saved again after a few edits, and a few edits undone",
        contestants,
        [ratio(f"{step}, time over cp's", f"{step}_ms") for step in ("first", "again", "undo")],
        [
            *(ratio(f"{step}, time over git add's", f"{step}_ms") for step in ("first", "again")),
            ratio("again, time over git status's", "again_ms", to="status_ms", at_most=of_status),
        ],
        rounds,
    )


def restore_row(size: str, about: str, tree: Tree, *, rounds: int | None = None) -> Row:
    return Row(
        f"restore-{size}",
        f"{about}: the undo of a run that deleted everything",
        {"veda": workspace.veda_restores(tree), "cp, sync": workspace.copy(tree)},
        [ratio("undo, time over cp's", "undo_ms")],
        rounds=rounds,
    )


IRREVERSIBLE: Rule = {"irreversible": True}
GET = Traffic(loads.wrk())
POST = Traffic(loads.wrk(DOCUMENT), rule=IRREVERSIBLE)
MCP_HEADERS = "Accept: application/json, text/event-stream", f"MCP-Protocol-Version: {MCP_REVISION}"
LOADED_MEMORY = memory(at_most=48)
TRANSFER_TARGETS = [rate_ratio(at_least=0.7), memory(at_most=64)]
SMALL_TREE = "1k", "1,000 files of 2 KB", Tree(1_000, 2_000)
LARGE_TREE = "100k", "100,000 files of 2 KB", Tree(100_000, 2_000)
LARGE_FILE = "2gb", "one file of 2 GB", Tree(1, 2_000_000_000)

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
    Row(
        "readback-slow",
        "a verified POST every 10 ms, when the provider's reads take 200 ms and when they do not",
        {
            "slow reads": verified(paced, read_seconds=SLOW_READ_SECONDS),
            "prompt reads": verified(paced),
        },
        [ratio("p50 ratio", "p50_us", at_most=1.1), ratio("p99 ratio", "p99_us")],
    ),
    Row(
        "readback-recipe",
        "a POST every 10 ms, verified and with no recipe",
        {"verified": verified(paced), "no recipe": unverified(paced)},
        [ratio("p50 ratio", "p50_us"), added_p50(), fdatasync],
    ),
    Row(
        "readback-busy",
        "the same with no pause, so that writes and read-backs compete",
        {"verified": verified(unpaced), "no recipe": unverified(unpaced)},
        [ratio("p50 ratio", "p50_us"), added_p50(), fdatasync],
    ),
    Row(
        "burst",
        "verified POSTs that outrun their read-backs, then drain; each must pass",
        {
            f"{count:,} writes": verified(burst(count), read_seconds=SLOW_READ_SECONDS)
            for count in (10_000, 1_000)
        },
        [
            ratio("drain time ratio (10 is linear)", "drain_ms"),
            ratio("peak memory ratio", "peak_mib", at_most=1.5),
            LOADED_MEMORY,
        ],
        rounds=1,
    ),
    checkpoint_row(*SMALL_TREE),
    checkpoint_row(*LARGE_TREE, rounds=1, of_status=2),
    checkpoint_row(*LARGE_FILE, rounds=1),
    restore_row(*SMALL_TREE),
    restore_row(*LARGE_TREE, rounds=1),
    restore_row(*LARGE_FILE, rounds=1),
]
