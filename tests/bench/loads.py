"""HTTP load generators. Each fails on a socket error or an answer that it did not expect."""

import http.client
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from processes import Command, Failure, run
from results import Sample, from_latencies
from testbed import Testbed

CONNECTIONS = 64


@dataclass(frozen=True)
class Route:
    """Where a client sends its calls."""

    url: str
    ca: Path
    forward_proxy: str | None = None

    @property
    def is_tunnelled(self) -> bool:
        return self.forward_proxy is not None and self.url.startswith("https:")

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc

    def first_hop(self) -> tuple[str, str]:
        """The address to dial and the request target, leaving any tunnel to `tunnel`."""
        if self.forward_proxy and not self.is_tunnelled:
            return self.forward_proxy, self.url
        return self.host, urlsplit(self.url).path


Load = Callable[[Testbed, Route], Sample]


def tunnel(bed: Testbed, route: Route) -> Command:
    """A command prefix that adds CONNECT to a client that lacks it."""
    if not (route.forward_proxy and route.is_tunnelled):
        return []
    text = f"strict_chain\n[ProxyList]\nhttp {route.forward_proxy.replace(':', ' ')}\n"
    return ["proxychains4", "-q", "-f", bed.write("proxychains.conf", text)]


def wrk(
    body: str | None = None,
    *,
    headers: tuple[str, ...] = (),
    connections: int = CONNECTIONS,
    refused: bool = False,
) -> Load:
    """GETs, or POSTs of a JSON body, on connections that are kept alive."""

    def load(bed: Testbed, route: Route) -> Sample:
        address, target = route.first_hop()
        command = [*tunnel(bed, route), "wrk", "-t1", f"-c{connections}", f"-d{bed.seconds}s"]
        command += ["--timeout=10s", "--script", Path(__file__).with_name("wrk.lua")]
        content_type = ["Content-Type: application/json"] if body else []
        for header in f"Host: {route.host}", *content_type, *headers:
            command += ["--header", header]
        command += [f"{urlsplit(route.url).scheme}://{address}", "--"]
        with tempfile.NamedTemporaryFile(dir=bed.scratch) as file:
            Path(file.name).write_text(body or "")
            command += ["POST", target, file.name] if body else ["GET", target]
            seen = json.loads(run(command).stdout.splitlines()[-1])
        calls = seen["calls"]
        # wrk counts statuses from 400 up; nothing here redirects.
        if not calls or seen["socket_errors"] or seen["error_statuses"] != calls * refused:
            raise Failure(f"wrk saw {seen}")
        return Sample(calls, calls / seen["micros"] * 1e6, p50_us=seen["p50"], p99_us=seen["p99"])

    return load


def http2(bed: Testbed, route: Route) -> Sample:
    """GETs with one stream open on each connection."""
    log = bed.write("h2load.log", "")
    options = ["--npn-list=h2", f"-c{CONNECTIONS}", f"-D{bed.seconds}", f"--log-file={log}"]
    output = run([*tunnel(bed, route), "h2load", *options, route.url]).stdout
    expected = "Application protocol: h2", " 0 failed, 0 errored, 0 timeout", " 0 3xx, 0 4xx, 0 5xx"
    micros = [float(line.split()[2]) for line in log.read_text().splitlines()]
    if not (micros and all(text in output for text in expected)):
        raise Failure(f"h2load saw:\n{output}")
    return from_latencies(micros, bed.seconds)


def curl(route: Route, *options: str | Path, body_bytes: int = 0) -> Sample:
    """Also checks that each call opened a connection and moved at least `body_bytes`."""
    facts = "%{stderr}%{http_code} %{num_connects} %{size_download} %{size_upload} %{time_total}\n"
    command: list[str | Path] = ["curl", "--disable", "--no-progress-meter", "--http1.1"]
    command += ["--fail-early", "--cacert", route.ca, "--proxy", route.forward_proxy or ""]
    start = time.perf_counter()
    lines = run([*command, "--write-out", facts, *options, route.url], keep_stdout=False).stderr
    seconds = time.perf_counter() - start
    micros = []
    for line in lines.splitlines():
        status, connections, received, sent, taken = map(float, line.split())
        if status // 100 != 2 or connections != 1 or max(received, sent) < body_bytes:
            raise Failure(f"curl saw (status, connections, bytes in, bytes out, seconds) {line}")
        micros.append(taken * 1e6)
    return from_latencies(micros, seconds)


def new_connections(bed: Testbed, route: Route) -> Sample:
    """A full handshake for each GET. wrk would resume sessions, and block on each CONNECT."""
    return curl(
        replace(route, url=f"{route.url}?n=[1-{500 * bed.seconds}]"),
        *("--parallel", "--parallel-immediate", "--parallel-max", str(CONNECTIONS)),
        *("--no-sessionid", "--header", "Connection: close"),
    )


def transfer(bed: Testbed, route: Route, *options: str | Path) -> Sample:
    # Otherwise whoever goes first pays for filling the page cache.
    run(["cat", bed.large_file], keep_stdout=False)
    sample = curl(route, *options, body_bytes=bed.transfer_bytes)
    assert sample.p50_us
    return Sample(1, 1e6 / sample.p50_us, megabytes_per_second=bed.transfer_bytes / sample.p50_us)


def upload(bed: Testbed, route: Route) -> Sample:
    headers = "--header", "Content-Type: application/octet-stream", "--header", "Expect:"
    return transfer(bed, route, "--upload-file", bed.large_file, *headers)


def sized_gets(size: int, connections: int) -> Load:
    def load(bed: Testbed, route: Route) -> Sample:
        bed.sized_file(size)
        return wrk(connections=connections)(bed, route)

    return load


def few_transfers(size: int, *, uploads: bool) -> Load:
    """A fixed number, one after another, because wrk would leave too much of them unfinished."""

    def load(bed: Testbed, route: Route) -> Sample:
        document = bed.sized_file(size)
        options: list[str | Path] = ["--header", "Connection: close"]
        if uploads:
            options += ["--upload-file", document, "--header", "Expect:"]
            options += ["--header", "Content-Type: application/json"]
        several = replace(route, url=f"{route.url}?n=[1-{2 * bed.seconds}]")
        return curl(several, *options, body_bytes=size)

    return load


def status_of(route: Route, body: str) -> int:
    """Of one plain POST."""
    address, target = route.first_hop()
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", target, body, {"Content-Type": "application/json"})
        return connection.getresponse().status


def first_event(bed: Testbed, route: Route) -> Sample:
    """Times each stream from the request to its first event, on one plain connection."""
    address, target = route.first_hop()
    connection = http.client.HTTPConnection(address)
    micros = []
    end = time.perf_counter() + bed.seconds
    try:
        while (start := time.perf_counter()) < end:
            connection.request("GET", target, headers={"Accept": "text/event-stream"})
            answer = connection.getresponse()
            first = answer.readline()
            micros.append((time.perf_counter() - start) * 1e6)
            if answer.status != 200 or first + answer.read() != b"data: first\n\ndata: last\n\n":
                raise Failure(f"the stream had status {answer.status} and began with {first!r}")
    except http.client.HTTPException as error:
        raise Failure(repr(error)) from None
    finally:
        connection.close()
    # The upstream's pause sets the rate, so that says nothing.
    return replace(from_latencies(micros, bed.seconds), calls_per_second=None)
