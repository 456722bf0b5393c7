"""Contestants that write to a REST provider through veda, and check the verdict of each write."""

import http.client
import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from http import HTTPStatus

import rest_provider
from contestants import Contestant
from messages import DOCUMENT
from processes import LOAD_CORE, Failure, free_address, running, wait_for_listener
from results import Sample, from_latencies
from testbed import Testbed
from veda_home import SERVE, Home, fresh_home, read_ready_line

SLOW_READ_SECONDS = 0.2
BURST_CONNECTIONS = 20
POLL_SECONDS = 0.02

# Takes the proxy's address and the collection's URL.
Writes = Callable[[Testbed, str, str], Sample]


def post(address: str, target: str, count: int = 1, pause: float = 0) -> list[float]:
    """The microseconds that each POST took, on one connection."""
    micros = []
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        for _ in range(count):
            start = time.perf_counter()
            try:
                connection.request(
                    "POST", target, DOCUMENT.encode(), {"Content-Type": "application/json"}
                )
                answer = connection.getresponse()
                body = answer.read()
            except http.client.HTTPException as error:
                raise Failure(repr(error)) from None
            micros.append((time.perf_counter() - start) * 1e6)
            if answer.status not in (HTTPStatus.OK, HTTPStatus.CREATED):
                raise Failure(f"a write had status {answer.status}: {body[:300]!r}")
            time.sleep(pause)
    return micros


def paced(bed: Testbed, proxy: str, url: str) -> Sample:
    """Leaves time between writes for a prompt read-back to end, as an agent does."""
    micros = post(proxy, url, 100 * bed.seconds, pause=0.01)
    return replace(from_latencies(micros, bed.seconds), calls_per_second=None)


def unpaced(bed: Testbed, proxy: str, url: str) -> Sample:
    """Each write shares veda's core and disk with the read-back of the one before."""
    start = time.perf_counter()
    micros = post(proxy, url, 300 * bed.seconds)
    return from_latencies(micros, time.perf_counter() - start)


def burst(count: int) -> Writes:
    def writes(bed: Testbed, proxy: str, url: str) -> Sample:
        each = bed.scaled(count) // BURST_CONNECTIONS
        start = time.perf_counter()
        with ThreadPoolExecutor(BURST_CONNECTIONS) as pool:
            shares = [pool.submit(post, proxy, url, each) for _ in range(BURST_CONNECTIONS)]
            micros = [taken for share in shares for taken in share.result()]
        return from_latencies(micros, time.perf_counter() - start)

    return writes


@contextmanager
def provider(read_seconds: float) -> Iterator[str]:
    """Yields its address."""
    address = free_address()
    with running(LOAD_CORE, [sys.executable, rest_provider.__file__, address, str(read_seconds)]):
        wait_for_listener(address)
        yield address


def await_passes(home: Home, count: float) -> None:
    """Follows the ledger until `count` calls have a verdict, and fails on any but PASS."""
    passed = set()
    for line in home.follow_ledger(POLL_SECONDS):
        if b'"event_type":"TOOL_CALL_VERIFIED"' not in line:
            continue
        span = json.loads(line)
        if span["metadata"]["verdict"] != "PASS":
            raise Failure(f"an honest write did not pass: {span['metadata']}")
        passed.add(span["step_id"])
        if len(passed) == count:
            return


def verified(writes: Writes, *, read_seconds: float = 0) -> Contestant:
    """Slow reads build a backlog. They are prompt again after the last write, to time its drain."""

    def turn(bed: Testbed) -> Sample:
        with provider(read_seconds) as address:
            recipe = {"host": address, "base": rest_provider.BASE, "marker": rest_provider.MARKER}
            with fresh_home(bed, [{"host": address}], {"provider.rest": recipe}) as home:
                with home.start(*SERVE) as veda:
                    proxy = read_ready_line(veda)["proxy"]
                    sample = writes(bed, proxy, f"http://{address}{rest_provider.COLLECTION}")
                    assert sample.calls
                    post(address, rest_provider.HURRY)
                    start = time.perf_counter()
                    await_passes(home, sample.calls)
                    drain_ms = (time.perf_counter() - start) * 1e3
                    sample = replace(sample, drain_ms=drain_ms, peak_mib=veda.peak_mib())
                home.check_recorded(sample)
        return sample

    return turn


def unverified(writes: Writes) -> Contestant:
    """The same writes with no recipe: sealed and synced, but neither stamped nor read back."""

    def turn(bed: Testbed) -> Sample:
        with (
            provider(0) as address,
            fresh_home(bed, [{"host": address, "irreversible": True}]) as home,
        ):
            with home.start(*SERVE) as veda:
                proxy = read_ready_line(veda)["proxy"]
                sample = writes(bed, proxy, f"http://{address}{rest_provider.COLLECTION}")
                sample = replace(sample, peak_mib=veda.peak_mib())
            home.check_recorded(sample)
        return sample

    return turn
