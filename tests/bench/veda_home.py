"""A throwaway home and configuration, and veda running on them with default settings."""

import json
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from processes import LOOPBACK, PROXY_CORE, Command, Failure, Process, running
from results import Sample
from testbed import Testbed

ANY_PORT = f"{LOOPBACK}:0"
SERVE = ("serve", "--listen", ANY_PORT, "--admin", ANY_PORT)

Table = Mapping[str, str | bool]
# The keys of an `allow` rule, other than its name and action.
Rule = Table


@dataclass(frozen=True)
class Home:
    binary: Path
    config: Path
    path: Path

    def command(self, *arguments: str | Path) -> Command:
        return [self.binary, "--config", self.config, "--home", self.path, *arguments]

    def start(self, *arguments: str) -> AbstractContextManager[Process]:
        return running(PROXY_CORE, self.command(*arguments))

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

    def check_recorded(self, sample: Sample, event: str = "TOOL_CALL_ALLOWED") -> None:
        """Fails unless every call has a sealed span, which also proves that none bypassed veda."""
        marker = f'"event_type":"{event}"'.encode()
        sealed = 0
        for path in self.path.glob("ledger/*/*.jsonl"):
            with path.open("rb", buffering=1 << 20) as spans:
                sealed += sum(marker in span and b'"signature":"' in span for span in spans)
        if not sample.calls or sealed < sample.calls:
            raise Failure(f"{sample.calls} calls were answered, but {sealed} sealed as {event}")


def assignments(table: Table) -> list[str]:
    return [f"{key} = {json.dumps(value)}" for key, value in table.items()]


@contextmanager
def fresh_home(
    bed: Testbed, rules: Sequence[Rule], tables: Mapping[str, Table] | None = None
) -> Iterator[Home]:
    lines = ["[upstream]", f"ca = [{json.dumps(str(bed.ca))}]"]
    for number, rule in enumerate(rules):
        keys = {"name": f"rule-{number}", "action": "allow", **rule}
        lines += ["[[rule]]", *assignments(keys)]
    for name, table in (tables or {}).items():
        lines += [f"[{name}]", *assignments(table)]
    with tempfile.TemporaryDirectory(dir=bed.scratch) as folder:
        home = Home(bed.veda, Path(folder, "veda.toml"), Path(folder, "home"))
        home.config.write_text("\n".join(lines) + "\n")
        yield home


def read_ready_line(veda: Process) -> dict[str, str]:
    return dict(json.loads(veda.read_line()))
