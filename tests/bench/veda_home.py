"""A throwaway home and configuration, and veda running on them with default settings."""

import json
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from processes import LOOPBACK, PROXY_CORE, Command, Cores, Failure, Process, running
from results import Sample
from testbed import Testbed

ANY_PORT = f"{LOOPBACK}:0"
EVENT = re.compile(rb'"event_type":"(\w+)"')
SERVE = ("serve", "--listen", ANY_PORT, "--admin", ANY_PORT)

Table = Mapping[str, str | int | list[str]]
# The keys of an `allow` rule, other than its name and action.
Rule = Table
# By name; one in brackets is an item of an array.
Tables = Mapping[str, Table]


@dataclass(frozen=True)
class Home:
    binary: Path
    config: Path
    path: Path
    # Each as NAME=VALUE.
    variables: Sequence[str] = ()

    def command(self, *arguments: str | Path) -> Command:
        prefix = ["env", *self.variables] if self.variables else []
        return [*prefix, self.binary, "--config", self.config, "--home", self.path, *arguments]

    def start(self, *arguments: str, cores: Cores = PROXY_CORE) -> AbstractContextManager[Process]:
        return running(cores, self.command(*arguments))

    def follow_ledger(self, poll_seconds: float) -> Iterator[bytes]:
        """Every whole line, written or yet to be."""
        offsets: dict[Path, int] = {}
        while True:
            for path in sorted(self.path.glob("ledger/*/*.jsonl")):
                with path.open("rb") as spans:
                    spans.seek(offsets.setdefault(path, 0))
                    while (line := spans.readline()).endswith(b"\n"):
                        offsets[path] += len(line)
                        yield line
            time.sleep(poll_seconds)

    def spans(self) -> Iterator[bytes]:
        """Every line so far, compressed or not."""
        for stream in self.path.glob("ledger/*/"):
            if (plain := stream / "spans.jsonl").exists():
                with plain.open("rb", buffering=1 << 20) as lines:
                    yield from lines
                continue
            command = ["zstd", "--decompress", "--stdout", f"{plain}.zst"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=1 << 20) as zstd:
                assert zstd.stdout
                yield from zstd.stdout

    def count_sealed(self) -> tuple[Counter[str], int]:
        """The spans that bear a signature, by event, and the bytes of all spans."""
        sealed: Counter[str] = Counter()
        size = 0
        for span in self.spans():
            size += len(span)
            if b'"signature":"' in span and (event := EVENT.search(span)):
                sealed[event[1].decode()] += 1
        return sealed, size

    def check_recorded(self, sample: Sample, event: str = "TOOL_CALL_ALLOWED") -> None:
        """Fails unless every call has a sealed span, which also proves that none bypassed veda."""
        sealed = self.count_sealed()[0][event]
        if not sample.calls or sealed < sample.calls:
            raise Failure(f"{sample.calls} calls were answered, but {sealed} sealed as {event}")


def assignments(table: Table) -> list[str]:
    return [f"{key} = {json.dumps(value)}" for key, value in table.items()]


def configure(bed: Testbed, home: Home, rules: Sequence[Rule], tables: Tables | None) -> None:
    lines = ["[upstream]", f"ca = [{json.dumps(str(bed.ca))}]"]
    for number, rule in enumerate(rules):
        keys = {"name": f"rule-{number}", "action": "allow", **rule}
        lines += ["[[rule]]", *assignments(keys)]
    for name, table in (tables or {}).items():
        lines += [f"[{name}]", *assignments(table)]
    home.config.write_text("\n".join(lines) + "\n")


@contextmanager
def fresh_home(bed: Testbed, rules: Sequence[Rule], tables: Tables | None = None) -> Iterator[Home]:
    with tempfile.TemporaryDirectory(dir=bed.scratch) as folder:
        home = Home(bed.veda, Path(folder, "veda.toml"), Path(folder, "home"))
        configure(bed, home, rules, tables)
        yield home


def read_ready_line(veda: Process) -> dict[str, str]:
    return dict(json.loads(veda.read_line()))
