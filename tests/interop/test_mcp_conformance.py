"""The official conformance suite passes as many checks through veda as directly."""

import functools
import json
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from harness import program
from mcp_routes import NAME, allow, expose

pytest_plugins = ["mcp_sdk"]

PASSES = {"2025-11-25": 84, "2026-07-28": 169}
each_revision = pytest.mark.parametrize("revision", PASSES)


def passed_checks(url, revision):
    """How often each check passed. Every scored scenario must."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["server", "--url", url, "--requirements", revision, "--timeout", "10000"]
        done = subprocess.run(
            [program("conformance"), *words, "--output-dir", folder], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout.partition("=== SUMMARY")[2] + done.stderr
        reports = [json.loads(path.read_text()) for path in Path(folder).rglob("checks.json")]
    return Counter(
        check["id"] for report in reports for check in report if check["status"] == "SUCCESS"
    )


passed_directly = functools.cache(passed_checks)


@each_revision
def test_the_reference_server_passes_directly(sdk_servers, revision):
    assert passed_directly(sdk_servers["http"], revision).total() == PASSES[revision]


@each_revision
def test_the_same_checks_pass_through_veda(veda, sdk_servers, revision):
    entrance = expose(veda, "listen>http", sdk_servers["http"], [allow()])
    assert passed_checks(entrance.url, revision) == passed_directly(sdk_servers["http"], revision)
    assert veda.log() and not veda.log("--code", "NO_MATCHING_RULE")


@each_revision
def test_every_scored_scenario_passes_from_http_to_stdio_and_back(veda, sdk_servers, revision):
    # A wrapped server is kept from its wrapper's home, so this one has its own.
    home = veda.work / "inner-home"
    bridge = veda.command("mcp", "--name", NAME, "--url", sdk_servers["http"], home=home)
    entrance = expose(veda, "listen>command", bridge, [allow()])
    # Checks of the HTTP transport itself, such as resuming a stream, end at the stdio leg.
    assert passed_checks(entrance.url, revision)
