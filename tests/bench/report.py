"""Results as text."""

import re
from pathlib import Path

from processes import run
from results import Figure, Result, Sample
from testbed import Testbed

COLUMNS = {
    "calls_per_second": "calls/s",
    "megabytes_per_second": "MB/s",
    "cpu_us_per_call": "CPU µs/call",
    "p50_us": "p50 µs",
    "p99_us": "p99 µs",
    "peak_mib": "peak MiB",
    "ready_ms": "ready ms",
    "drain_ms": "drain ms",
    "first_ms": "first ms",
    "again_ms": "again ms",
    "status_ms": "status ms",
    "undo_ms": "undo ms",
}


def setting(bed: Testbed, rounds: int) -> dict[str, str | int]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "veda": run([bed.veda, "--version"]).stdout.strip(),
        "nginx": run(["nginx", "-v"]).stderr.split(":")[-1].strip(),
        "cpu": model[1] if model else "an unknown processor",
        "rounds": rounds,
        "seconds": bed.seconds,
        "transfer_bytes": bed.transfer_bytes,
        "scale_percent": bed.scaled(100),
    }


def heading(setting: dict[str, str | int]) -> str:
    return (
        "{veda} and {nginx} on {cpu}\n"
        "Medians of {rounds} x {seconds} s; transfers of {transfer_bytes:,} bytes; "
        "trees and bursts at {scale_percent}% of their stated size\n"
    ).format_map(setting)


def block(result: Result, usual_rounds: int) -> str:
    if result.failure:
        lines = f"FAILED: {result.failure}".strip().splitlines()
    else:
        lines = [*table(result.medians), *map(verdict, result.figures)]
        if (rounds := min(map(len, result.rounds.values()))) != usual_rounds:
            lines.append(f"rounds: {rounds}")
    return f"{result.name}: {result.about}\n" + "".join(f"  {line}\n" for line in lines)


def table(medians: dict[str, Sample]) -> list[str]:
    shown = [name for name in COLUMNS if any(getattr(each, name) for each in medians.values())]
    cells = {"": [COLUMNS[name] for name in shown]}
    for label, sample in medians.items():
        cells[label] = [number(getattr(sample, name)) for name in shown]
    return [f"{label:13}" + "".join(f"{cell:>13}" for cell in row) for label, row in cells.items()]


def verdict(figure: Figure) -> str:
    text = f"{figure.name}: {number(figure.value)}"
    if figure.target is None:
        return text
    return f"{text} (target {figure.target}: {'met' if figure.met else 'MISSED'})"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{3 if abs(value) < 2 else 1 if abs(value) < 100 else 0}f}"
