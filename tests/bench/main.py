"""Measures veda against its peers in interleaved rounds, and prints the medians and their ratios.

The proxy runs on core 0; the upstream and the load generator share core 1. Scratch files go to
TMPDIR (default /var/tmp), which must be on a disk. Exits 1 if a row fails; a missed target is
reported and does not change the exit status.
"""

import argparse
import json
import os
import resource
import signal
import sys
import time
from dataclasses import asdict, replace
from http.client import HTTPException
from pathlib import Path

import peers
import plot
import report
from processes import LOAD_CORE, PROXY_CORE, Failure, deadline
from results import Result, Sample, medians
from rows import ROWS, Row
from testbed import Testbed, open_testbed

# How much longer than its load a contestant's turn may take: start-up, 5 GB, 100,000 files.
SLACK_SECONDS = 300
ROUNDS = 3
# The slowest that the large ledger may be made or read.
RECORDS_PER_SECOND = 2_000


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tests/bench/run",
        description=__doc__,
        epilog="rows:\n"
        + "\n".join(
            f"  {row.name:22}{row.about}{'' if row.is_default else ' (only by name)'}"
            for row in ROWS
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--veda", type=Path, metavar="PATH", help="the binary (default: build the release one)")
    add(
        "--seconds",
        type=positive,
        default=5,
        metavar="N",
        help="default 5; 1 shrinks the large work",
    )
    add("--rounds", type=positive, metavar="N", help=f"default {ROUNDS}; long rows take 1")
    add(
        "--records",
        type=positive,
        default=1_000_000,
        metavar="N",
        help="the least number of calls in the large ledger; default a million",
    )
    add("--mitmproxy", default="mitmdump", metavar="PATH", help="mitmdump (default: Debian's)")
    add("--agentgateway", type=Path, metavar="PATH", help="also run this agentgateway binary")
    add(
        "--gateway",
        type=peers.from_command,
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="also run this one-process reverse proxy in get and post; the command may use "
        "{listen}, {port} and {upstream}",
    )
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="also draw the figures against their targets, in SVG",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results, with every round")
    add("rows", nargs="*", metavar="ROW", help="a row, `rules` for rules-*, `default` or `all`")
    arguments = parser.parse_intermixed_args()
    if not (arguments.veda and os.access(arguments.veda, os.X_OK)):
        parser.error("--veda must name an executable")
    if not {PROXY_CORE, LOAD_CORE} <= os.sched_getaffinity(0):
        parser.error(f"cores {PROXY_CORE} and {LOAD_CORE} must be available")
    for name in arguments.rows:
        if not select([name]):
            parser.error(f"there is no row {name!r}; --help lists them")
    return arguments


def select(names: list[str]) -> list[Row]:
    """A name selects a group, a row or, failing that, the rows that it is the first word of."""
    groups = {"all": ROWS, "default": [row for row in ROWS if row.is_default]}
    chosen = [
        groups.get(name)
        or [row for row in ROWS if row.name == name]
        or [row for row in ROWS if row.name.startswith(f"{name}-")]
        for name in names or ["default"]
    ]
    return [row for rows in chosen for row in rows]


def measure(row: Row, bed: Testbed, rounds: int) -> Result:
    result = Result(row.name, row.about, is_comparison=not row.each_figures)
    if row.is_brief:
        bed = replace(bed, seconds=max(1, bed.seconds // 2))
    samples: dict[str, list[Sample]] = {label: [] for label in row.contestants}
    for number in range(rounds):
        # Taking turns to go first cancels a steady drift in the machine's speed.
        for label in reversed(samples) if number % 2 else samples:
            try:
                with deadline(2 * bed.seconds + SLACK_SECONDS + bed.records // RECORDS_PER_SECOND):
                    samples[label].append(row.contestants[label](bed))
            except (Failure, OSError, HTTPException) as error:
                result.failure = f"{label}: {error}"
                return result
    result.rounds = samples
    result.medians = {label: medians(taken) for label, taken in samples.items()}
    subject, *others = result.medians.values()
    baseline = others[0] if others else subject
    result.figures = [figure(subject, baseline, bed) for figure in row.figures]
    for label, other in list(result.medians.items())[2:]:
        result.figures += [
            replace(figure(subject, other, bed), contestant=label) for figure in row.further_figures
        ]
    for label, each in result.medians.items():
        result.figures += [
            replace(figure(each, each, bed), contestant=label) for figure in row.each_figures
        ]
    return result


def main() -> int:
    arguments = parse_arguments()
    os.sched_setaffinity(0, {LOAD_CORE})
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    others = {"squid": peers.SQUID, "mitmproxy": peers.mitmproxy(arguments.mitmproxy)}
    if arguments.agentgateway:
        others["agentgateway"] = peers.agentgateway(arguments.agentgateway.resolve())
    others |= arguments.gateway
    results = []
    with open_testbed(arguments.veda.resolve(), arguments.seconds, arguments.records) as bed:
        rounds = arguments.rounds or ROUNDS
        setting = report.setting(bed, rounds)
        print(report.heading(setting), flush=True)
        for row in select(arguments.rows):
            started = time.monotonic()
            results.append(measure(row.joined_by(others), bed, row.rounds or rounds))
            bed.clear_row_scratch()
            results[-1].seconds = time.monotonic() - started
            print(report.block(results[-1], rounds), flush=True)
    print(report.markdown(results), end="")
    if arguments.plot:
        arguments.plot.write_text(plot.svg(results))
    if arguments.json:
        document = {"setting": setting, "rows": [asdict(result) for result in results]}
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(f"bench: {failure}")
