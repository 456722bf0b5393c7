"""Contestants that take veda past a limit, time its refusals, and check that it recovers."""

import select
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from http import HTTPStatus

import loads
from contestants import Contestant, Traffic, serving
from loads import Route
from messages import DOCUMENT
from processes import Failure
from results import Sample, from_latencies
from testbed import Testbed
from veda_home import fresh_home

# As in docs/limits.md.
MAX_CONNECTIONS = 16_384
HELD_BYTES = 256 << 20

STALLED_BYTES = 1 << 20
PROBE_BYTES = 4 << 20
PIECE = b" " * (64 << 10)
PROBES = 200
# The condition makes veda hold each body.
INSPECTED = Traffic(loads.wrk(), "/sink", rule={"irreversible": True, "when": "has(args.text)"})


def dial(route: Route) -> socket.socket:
    host, port = route.first_hop()[0].split(":")
    return socket.create_connection((host, int(port)), timeout=30)


def offer(connection: socket.socket, route: Route, size: int) -> None:
    """Sends all of a POST but its last byte, or as much as goes before veda answers."""
    head = f"POST {route.url} HTTP/1.1\r\nHost: {route.host}\r\nContent-Length: {size + 1}\r\n"
    events = select.poll()
    events.register(connection, select.POLLIN | select.POLLOUT)
    with suppress(ConnectionError):
        connection.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode())
        while size and events.poll()[0][1] == select.POLLOUT:
            size -= connection.send(PIECE[:size])


def refusal_micros(route: Route, size: int) -> float:
    start = time.perf_counter()
    with dial(route) as connection:
        offer(connection, route, size)
        answer = connection.recv(4096)
        micros = (time.perf_counter() - start) * 1e6
    if not answer.startswith(b"HTTP/1.1 503"):
        raise Failure(f"a call beyond the limit got {answer[:300]!r}")
    return micros


def open_connections(held: ExitStack, route: Route) -> None:
    for _ in range(MAX_CONNECTIONS):
        held.enter_context(dial(route))


def stall_uploads(held: ExitStack, route: Route, times: int) -> None:
    def stall(size: int) -> socket.socket:
        connection = held.enter_context(dial(route))
        offer(connection, route, size)
        return connection

    for _ in range(times * HELD_BYTES // STALLED_BYTES):
        stall(STALLED_BYTES)
    # Uploads that were refused together gave their room back, so fill that one at a time.
    for size in 16 * STALLED_BYTES, 4 * STALLED_BYTES, STALLED_BYTES:
        for _ in range(HELD_BYTES // size):
            answers = select.poll()
            answers.register(stall(size), select.POLLIN)
            if answers.poll(200):
                break


def await_recovery(route: Route) -> None:
    for _ in range(100):
        with suppress(ConnectionError):
            if loads.status_of(route, DOCUMENT) == HTTPStatus.OK:
                return
        time.sleep(0.1)
    raise Failure("calls were still refused 10 s after the load had gone")


def overloaded(occupy: Callable[[ExitStack, Route], None], probe_bytes: int) -> Contestant:
    def turn(bed: Testbed) -> Sample:
        with (
            fresh_home(bed, INSPECTED.rules(bed)) as home,
            serving(bed, home, INSPECTED) as (veda, route),
        ):
            with ExitStack() as held:
                occupy(held, route)
                # Lets veda take in what is queued.
                time.sleep(0.5)
                start = time.perf_counter()
                micros = [refusal_micros(route, probe_bytes) for _ in range(PROBES)]
                sample = from_latencies(micros, time.perf_counter() - start)
            await_recovery(route)
            return replace(sample, peak_mib=veda.peak_mib())

    return turn


too_many_connections = overloaded(open_connections, 0)


def too_many_bodies(times: int) -> Contestant:
    return overloaded(lambda held, route: stall_uploads(held, route, times), PROBE_BYTES)
