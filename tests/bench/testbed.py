"""What every row shares: a scratch folder on disk, certificates and the upstream servers."""

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import messages
from nginx_server import nginx
from processes import LOAD_CORE, LOOPBACK, Failure, free_address, run
from upload_sink import upload_sink

Upstream = Literal["plain", "tls", "sink"]


@dataclass
class Testbed:
    veda: Path
    seconds: int
    scratch: Path
    upstreams: dict[Upstream, str]
    # The least number of calls in the large ledger.
    records: int

    @property
    def transfer_bytes(self) -> int:
        return 5_000_000_000 if self.seconds >= 2 else 200_000_000

    def scaled(self, size: int) -> int:
        """A tenth, in a trial run."""
        return size if self.seconds >= 2 else size // 10

    @property
    def row_scratch(self) -> Path:
        """For what the turns of one row share."""
        return self.scratch / "row"

    def clear_row_scratch(self) -> None:
        shutil.rmtree(self.row_scratch, ignore_errors=True)

    @property
    def ca(self) -> Path:
        return self.scratch / "ca.pem"

    @cached_property
    def large_file(self) -> Path:
        """Sparse, so it takes no room."""
        path = self.scratch / "large"
        path.touch()
        os.truncate(path, self.transfer_bytes)
        return path

    def sized_file(self, size: int) -> Path:
        """A document that the upstream also serves, at /sized/SIZE."""
        path = self.scratch / f"sized-{size}"
        if not path.exists():
            path.write_text(messages.sized_document(size))
        return path

    @cached_property
    def fdatasync_us(self) -> float:
        """The median cost of appending 4 KB and syncing it, on the disk that holds the ledger."""
        costs = []
        with tempfile.TemporaryFile(dir=self.scratch, buffering=0) as file:
            for _ in range(200):
                start = time.perf_counter()
                file.write(bytes(4096))
                os.fdatasync(file)
                costs.append(time.perf_counter() - start)
        return statistics.median(costs) * 1e6

    def write(self, name: str, text: str) -> Path:
        path = self.scratch / name
        path.write_text(text)
        return path


def make_certificates(folder: Path) -> None:
    def issue(name: str, *options: str | Path) -> None:
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"
        files = ["-keyout", f"{folder}/{name}.key", "-out", f"{folder}/{name}.pem"]
        run([*request.split(), "-subj", f"/CN=bench {name}", *files, *options])

    issue("ca")
    issue(
        "server",
        *("-CA", folder / "ca.pem", "-CAkey", folder / "ca.key"),
        *("-addext", "basicConstraints=critical,CA:FALSE"),
        *("-addext", f"subjectAltName=DNS:localhost,IP:{LOOPBACK}"),
    )


@contextmanager
def open_testbed(veda: Path, seconds: int, records: int) -> Iterator[Testbed]:
    parent = os.environ.get("TMPDIR", "/var/tmp")
    if run(["stat", "--file-system", "--format=%T", parent]).stdout.strip() in ("tmpfs", "ramfs"):
        raise Failure(f"{parent} is in memory, where a sync is free: set TMPDIR to a disk")
    with (
        tempfile.TemporaryDirectory(prefix="veda-bench-", dir=parent) as folder,
        upload_sink() as sink,
    ):
        plain, tls = free_address(), free_address()
        scratch = Path(folder).resolve()
        bed = Testbed(veda, seconds, scratch, {"plain": plain, "tls": tls, "sink": sink}, records)
        make_certificates(scratch)
        with nginx(
            "upstream",
            LOAD_CORE,
            plain,
            scratch,
            worker_connections=16_384,
            plain=plain,
            tls=tls,
            document=messages.DOCUMENT,
            tool_result=messages.HTTP_TOOL_RESULT,
            large_file=bed.large_file,
        ):
            yield bed
