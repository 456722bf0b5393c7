"""A wrapped server gets the environment that it needs, and is never left behind."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import eventually
from mcp_routes import NAME, allow, expose, toml_rules
from mcp_wire import message, text_of, tool_call

pytest_plugins = ["mcp_wire"]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def start_family(rig, route):
    """A server under a shell, beside a grandchild. Neither shell nor grandchild heeds SIGTERM."""
    listed = rig.veda.work / "pids"
    line = f"trap '' TERM; sleep 60 & echo $$ $! >{listed}; {shlex.join(rig.script.command)}; wait"
    rig.entrance = expose(rig.veda, route, ["sh", "-c", line], [allow()])
    peer = rig.peer().initialize()
    family = [text_of(peer.call("pid")), *listed.read_text().split()]
    assert all(map(is_running, family))
    return peer, family


def assert_ends(family):
    eventually(lambda: not any(map(is_running, family)))


def test_nothing_is_left_when_the_client_closes_its_end(rig):
    peer, family = start_family(rig, "stdio>command")
    peer.process.stdin.close()
    peer.process.wait(5)
    assert_ends(family)


@pytest.mark.parametrize("route", ["stdio>command", "listen>command"])
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_nothing_is_left_when_the_wrapper_is_ended(rig, veda, route, ending):
    _, family = start_family(rig, route)
    [wrapper] = veda.processes
    wrapper.send_signal(ending)
    wrapper.wait(5)
    assert_ends(family)


def test_nothing_is_left_when_a_session_is_deleted(rig):
    peer, family = start_family(rig, "listen>command")
    assert peer.http.delete(peer.url).is_success
    assert_ends(family)
    assert peer.post(tool_call(1, "read")).status_code == 404


def test_a_server_that_dies_fails_the_open_call_and_passes_on_its_status(rig, veda):
    rig.entrance = expose(veda, "stdio>command", ["sh", "-c", "read -r _; exit 7"], [allow()])
    peer = rig.peer()
    reply = peer.exchange(message("tools/list", 1))
    assert reply["id"] == 1 and "error" in reply
    assert peer.process.wait(5) == 7


@pytest.fixture
def server_environment(rig, veda):
    """What a server sees when, inside `veda run`, its wrapper starts with no variables."""
    veda.configure(toml_rules([allow()], server=NAME))
    wrapper = veda.command("mcp", "--name", NAME, "--", *rig.script.command)
    call = json.dumps(tool_call(1, "environment")) + "\n"
    done = veda.run("env", "-i", *wrapper, input=call)
    return json.loads(text_of(json.loads(done.stdout)))


def test_a_server_gets_the_proxy_settings_that_its_client_stripped(veda, server_environment):
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"]:
        assert "127.0.0.1" in server_environment[name]
    for name in ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"]:
        assert Path(server_environment[name]).is_absolute()
    assert server_environment["NODE_USE_ENV_PROXY"] == "1"
    [call] = veda.log("--run", "last")
    assert call["target"].endswith("environment")


def test_the_injected_proxy_exemptions_do_not_crash_httpx(server_environment):
    proxies = {
        name: value for name, value in server_environment.items() if name.lower().endswith("_proxy")
    }
    assert proxies and "[::1]" not in str(proxies)
    subprocess.run([sys.executable, "-c", "import httpx; httpx.Client()"], env=proxies, check=True)
