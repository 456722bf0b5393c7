"""Child processes that are pinned to a core, accounted for, and never outlive the benchmark."""

import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

PROXY_CORE = 0
LOAD_CORE = 1
# The proxy's second core is the load generator's, unless the machine has one to spare.
SECOND_CORE = min(os.sched_getaffinity(0) - {PROXY_CORE, LOAD_CORE}, default=LOAD_CORE)
TWO_CORES = f"{PROXY_CORE},{SECOND_CORE}"
LOOPBACK = "127.0.0.1"
# Nothing is inherited, so no VEDA_* or proxy variable changes what is measured.
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}

Command = Sequence[str | Path]
# One core, or a list as taskset takes it.
Cores = int | str


class Failure(Exception):
    """The measurement cannot be trusted."""


@dataclass(frozen=True)
class Process:
    pid: int
    stdin: IO[bytes]
    stdout: IO[bytes]

    def read_line(self) -> bytes:
        if line := self.stdout.readline():
            return line
        raise Failure("the process ended without answering")

    def cpu_seconds(self) -> float:
        # The id that clock_getcpuclockid(3) gives: finer than /proc, and it counts ended threads.
        return time.clock_gettime(~self.pid << 3 | 2)

    def family_cpu_seconds(self) -> float:
        """With that of its children, running or ended."""
        reaped = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[13:15]
        seconds = self.cpu_seconds() + sum(map(int, reaped)) / os.sysconf("SC_CLK_TCK")
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                if int(path.read_text().rpartition(")")[2].split()[1]) == self.pid:
                    seconds += replace(self, pid=int(path.parent.name)).cpu_seconds()
        return seconds

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        if found := re.search(r"VmHWM:\s*(\d+)", status):
            return int(found[1]) / 1024
        raise Failure("the process ended early")


def pinned(core: Cores, command: Command) -> list[str]:
    """The kernel also kills the command when its parent dies."""
    return ["setpriv", "--pdeathsig=KILL", "taskset", "-c", str(core), *map(str, command)]


@contextmanager
def running(core: Cores, command: Command) -> Iterator[Process]:
    """Runs a server for the length of the block. A failure inside gains the server's stderr."""
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            pinned(core, command),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=ENVIRONMENT,
        )
        assert child.stdin and child.stdout
        try:
            yield Process(child.pid, child.stdin, child.stdout)
        except Failure as failure:
            errors.seek(0)
            raise Failure(f"{failure}\n{errors.read(1000).decode(errors='replace')}") from None
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=15)
            child.kill()
            child.wait()


def run(
    command: Command, *, keep_stdout: bool = True, cores: Cores = LOAD_CORE
) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end, by default on the load generator's core."""
    done = subprocess.run(
        pinned(cores, command),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if keep_stdout else subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=ENVIRONMENT,
        text=True,
    )
    if done.returncode:
        raise Failure(f"{command[0]} exited with {done.returncode}: {done.stderr[-500:]}")
    return done


@contextmanager
def deadline(seconds: int) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise Failure(f"not finished after {seconds} s")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def free_address() -> str:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return f"{LOOPBACK}:{listener.getsockname()[1]}"


def wait_for_listener(address: str) -> None:
    host, port = address.split(":")
    give_up = time.monotonic() + 30
    while time.monotonic() < give_up:
        with suppress(ConnectionRefusedError), socket.create_connection((host, int(port))):
            return
        time.sleep(0.001)
    raise Failure(f"nothing listens on {address}")
