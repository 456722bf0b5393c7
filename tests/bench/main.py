"""Measures veda against nginx, cp and git, in interleaved rounds, and prints the medians.

The proxy runs on core 0; the upstream and the load generator share core 1. Scratch files go to
TMPDIR (default /var/tmp), which must be on a disk. Exits 1 if a row fails; a missed target is
reported and does not change the exit status.
"""

import argparse
import json
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import report
from processes import LOAD_CORE, PROXY_CORE, Failure, deadline
from results import Result, Sample, medians
from rows import ROWS, Row
from testbed import Testbed, open_testbed

# How much longer than its load a contestant's turn may take: start-up, 5 GB, 100,000 files.
SLACK_SECONDS = 300
ROUNDS = 3


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tests/bench/run",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {row.name:17}{row.about}" for row in ROWS),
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
    add("--rounds", type=positive, metavar="N", help=f"default {ROUNDS}; 1 for long rows")
    add("--json", type=Path, metavar="FILE", help="also write the results, with every round")
    add("rows", nargs="*", metavar="ROW", help="a row, or `rules` for rules-*; default: all")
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
    """A name selects its own row or, failing that, the rows that it is the first word of."""
    chosen = [
        [row for row in ROWS if row.name == name]
        or [row for row in ROWS if row.name.startswith(f"{name}-")]
        for name in names
    ]
    return [row for rows in chosen for row in rows] if names else ROWS


def measure(row: Row, bed: Testbed, rounds: int) -> Result:
    result = Result(row.name, row.about)
    samples: dict[str, list[Sample]] = {label: [] for label in row.contestants}
    for number in range(rounds):
        # Taking turns to go first cancels a steady drift in the machine's speed.
        for label in reversed(samples) if number % 2 else samples:
            try:
                with deadline(2 * bed.seconds + SLACK_SECONDS):
                    samples[label].append(row.contestants[label](bed))
            except (Failure, OSError) as error:
                result.failure = f"{label}: {error}"
                return result
    result.rounds = samples
    result.medians = {label: medians(taken) for label, taken in samples.items()}
    subject, baseline, *others = result.medians.values()
    result.figures = [figure(subject, baseline, bed) for figure in row.figures]
    for other in others:
        result.figures += [figure(subject, other, bed) for figure in row.further_figures]
    return result


def main() -> int:
    arguments = parse_arguments()
    os.sched_setaffinity(0, {LOAD_CORE})
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    results = []
    with open_testbed(arguments.veda.resolve(), arguments.seconds) as bed:
        rounds = arguments.rounds or ROUNDS
        setting = report.setting(bed, rounds)
        print(report.heading(setting), flush=True)
        for row in select(arguments.rows):
            results.append(measure(row, bed, arguments.rounds or row.rounds or ROUNDS))
            bed.clear_row_scratch()
            print(report.block(results[-1], rounds), flush=True)
    if arguments.json:
        document = {"setting": setting, "rows": [asdict(result) for result in results]}
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    return int(any(result.failure for result in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(f"bench: {failure}")
