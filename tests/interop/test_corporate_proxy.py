"""veda reaches the outside through a real squid that asks for a password."""

import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import pytest
from clients.sidecar import Sidecar, get
from harness import eventually, free_port, is_listening, program
from origin import GREETING, HOST, READS, HttpOrigin, rule

USER, PASSWORD = "employee", "p@ss word"

# Only squid knows where the test name leads, and it may go nowhere else.
SQUID = """
http_port 127.0.0.1:{port}
hosts_file {folder}/hosts
dns_nameservers 127.0.0.1
udp_incoming_address 127.0.0.1
auth_param basic program /usr/lib/squid/basic_ncsa_auth {folder}/passwords
acl origin dstdomain -n {host}
acl employees proxy_auth REQUIRED
http_access deny !origin
http_access allow employees
http_access deny all
logformat brief %un %rm %ru
access_log stdio:{folder}/access.log brief
cache_log {folder}/cache.log
cache deny all
pid_filename none
pinger_enable off
netdb_filename none
visible_hostname squid.test
shutdown_lifetime 0 seconds
"""


class Squid:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        hashed = subprocess.check_output([program("openssl"), "passwd", "-apr1", PASSWORD])
        (folder / "passwords").write_bytes(f"{USER}:".encode() + hashed)
        (folder / "hosts").write_text(f"127.0.0.1 {HOST}\n")
        (folder / "squid.conf").write_text(SQUID.format(port=self.port, folder=folder, host=HOST))
        if os.getuid() == 0:  # squid gives up root
            shutil.chown(folder, "proxy")
        words = ["-N", "-n", f"veda{self.port}", "-f", folder / "squid.conf"]
        self.process = subprocess.Popen([program("squid"), *words])

    def url(self, login=""):
        return f"http://{login}127.0.0.1:{self.port}"

    def lines_about(self, origin):
        lines = (self.folder / "access.log").read_text().splitlines()
        return [line for line in lines if f"{HOST}:{origin.port}" in line]


@pytest.fixture(scope="module")
def squid():
    with tempfile.TemporaryDirectory() as folder:
        server = Squid(Path(folder))
        try:
            eventually(lambda: is_listening(server.port))
            yield server
        finally:
            server.process.terminate()
            server.process.wait()


@pytest.fixture(params=["http", "https"])
def origin(request, pki):
    with HttpOrigin(pki.server_context(HOST) if request.param == "https" else None) as server:
        server.url = f"{request.param}://{HOST}:{server.port}/"
        yield server


@pytest.fixture
def behind_squid(veda, pki, squid):
    def start(rules=READS, login="", secret=f"{USER}:{PASSWORD}"):
        # The test name must not resolve for veda, and this way glibc asks no name server.
        veda.env |= {"RES_OPTIONS": "attempts:0", "PROXY_LOGIN": secret}
        upstream = f'[upstream]\nca = ["{pki.ca}"]\nproxy = "{squid.url(login)}"\n'
        veda.configure(rules + upstream + ("" if login else 'proxy_auth_env = "PROXY_LOGIN"'))
        return Sidecar(veda)

    return start


@pytest.mark.parametrize("login", ["", f"{USER}:{quote(PASSWORD)}@"], ids=["variable", "url"])
def test_call_goes_through_squid_and_the_password_stops_there(squid, origin, behind_squid, login):
    sidecar = behind_squid(login=login)
    assert sidecar.curl(origin.url) == GREETING
    assert "Proxy-Authorization" not in origin.requests[0].headers
    sidecar.process.terminate()  # squid logs a tunnel when it closes
    [line] = eventually(lambda: squid.lines_about(origin))
    assert line.startswith(f"{USER} ")


def test_refused_call_does_not_reach_squid(squid, origin, behind_squid):
    assert "NO_MATCHING_RULE" in behind_squid().curl("--request", "DELETE", origin.url)
    assert (squid.lines_about(origin), origin.connections) == ([], 0)


def test_wrong_password_gives_502_that_names_the_cause(origin, behind_squid):
    answer = behind_squid(secret=f"{USER}:mistyped").request("GET", origin.url)
    assert (answer.status_code, answer.headers.get("Veda-Code")) == (502, "UPSTREAM_FAILED")
    assert "407" in answer.json()["detail"]
    assert "mistyped" not in answer.text
    assert origin.connections == 0


@pytest.mark.parametrize("origin", ["https"], indirect=True)
def test_tunnel_goes_through_squid(pki, origin, behind_squid):
    target = f"{HOST}:{origin.port}"
    tunnel = behind_squid(rule("tunnel", "tunnel = true", host=target)).connect(target)
    context = ssl.create_default_context(cafile=pki.ca)
    with context.wrap_socket(tunnel, server_hostname=HOST) as connection:
        assert get(connection).read().decode() == GREETING
