"""`veda doctor` tells the clients that go through the proxy from those that do not."""

from pathlib import Path

from clients import ignore_this_machines_settings
from harness import program

LIBRARIES = ["urllib", "requests", "httpx", "aiohttp", "stripe"]
INSTALLED = ["curl", "wget", "git", "pip", "npm", "node fetch", "java"]
INSTALLED += [f"python {library}" for library in LIBRARIES]


def findings(veda, status):
    ignore_this_machines_settings(veda)
    return {found["client"]: found for found in veda.json("doctor", status=status)["clients"]}


def install_only(veda, name):
    (veda.work / name).symlink_to(program(name))
    veda.env["PATH"] = str(veda.work)


def write_settings(veda, name, text):
    (Path(veda.env["HOME"]) / name).write_text(text)


def test_installed_clients_are_ok(veda):
    found = findings(veda, status=0)
    assert {name: found[name]["status"] for name in INSTALLED} == dict.fromkeys(INSTALLED, "ok")


def test_missing_clients_are_no_failure(veda):
    install_only(veda, "curl")
    found = findings(veda, status=0)
    assert found.pop("curl")["status"] == "ok"
    assert {finding["status"] for finding in found.values()} == {"not_installed"}


def test_client_that_bypasses_the_proxy_is_reported_with_a_fix(veda):
    install_only(veda, "curl")
    write_settings(veda, ".curlrc", 'noproxy = "*"\n')
    curl = findings(veda, status=1)["curl"]
    assert curl["status"] == "bypasses"
    assert "noproxy" in curl["fix"]


def test_client_that_distrusts_the_proxy_is_reported_with_a_fix(veda, pki):
    install_only(veda, "curl")
    write_settings(veda, ".curlrc", f'cacert = "{pki.ca}"\n')
    curl = findings(veda, status=1)["curl"]
    assert curl["status"] == "distrusts"
    assert "cacert" in curl["fix"]
