"""The real binary is killed under load, and runs out of disk."""

import errno
import itertools
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from random import Random

import pytest
from harness import BINARY, eventually, program
from storage_fake.scenes import BEFORE, SERVE, Provider, assert_verifies, recover

KILLS = 200
KINDS = ("files", "events")
REFUSALS = {"LEDGER_UNAVAILABLE", "CHECKPOINT_FAILED", "STORE_UNAVAILABLE"}


@pytest.fixture
def provider(veda):
    with Provider() as instance:
        instance.place(veda)
        yield instance


def assert_recorded(provider, log):
    calls = map(json.loads, log.splitlines())
    targets = [call["target"] for call in calls if call["decision"] == "allowed"]
    assert set(provider.writes) <= {target.partition(provider.host)[2] for target in targets}


def test_kills_under_load_lose_no_write_and_leave_a_ledger_that_verifies(veda, provider):
    numbers, random = itertools.count(), Random(0)

    def load(proxy, kind):
        with suppress(OSError, HTTPException):
            while True:
                assert provider.write(proxy, f"/{kind}/{next(numbers)}") == 200

    with ThreadPoolExecutor(4) as pool:
        for kill in range(1, KILLS + 1):
            ready, seen = veda.serve(), len(provider.writes)
            agents = [pool.submit(load, ready["proxy"], kind) for kind in KINDS * 2]
            try:
                # One kill in four comes early, while the last one is being recovered from.
                deadline = time.monotonic() + 10
                while kill % 4 and len(provider.writes) == seen:
                    assert time.monotonic() < deadline, f"no write gets through after {kill} starts"
                    time.sleep(0.001)
                # A few come about when the first tree head is signed.
                time.sleep(random.uniform(0.08, 0.12) if kill % 10 == 1 else random.random() / 100)
            finally:
                ready["process"].kill()
                ready["process"].communicate()
            for agent in agents:
                agent.result()
            assert_verifies(veda, f"after kill {kill}")

    # A record that any kill had lost would still be missing.
    assert_recorded(provider, veda("log", "--json").stdout)
    assert {path.split("/")[1] for path in provider.writes} == set(KINDS)
    recover(veda)
    assert assert_verifies(veda, "after recovery")["status"] == "intact"
    print(f"{len(provider.writes)} writes")


class SmallDisk:
    """A tmpfs over the home, which only this test's own mount namespace has."""

    def __init__(self, veda):
        self.veda = veda
        veda.home.mkdir()
        script = 'mount -t tmpfs -o size=8m,mode=700 small "$0" && echo mounted && exec cat'
        words = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, veda.home]
        holder = veda.spawn(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert holder.stdout.readline(), "cannot mount a tmpfs in a user namespace"
        self.enter = [program("nsenter"), f"-t{holder.pid}", "-U", "-m", "--preserve-credentials"]
        self.ballast = Path(f"/proc/{holder.pid}/root{veda.home}/ballast")

    def start(self, *words):
        return self.veda.spawn([*self.enter, BINARY, *words], stdout=subprocess.PIPE, text=True)

    def run(self, *words):
        process = self.start(*words)
        printed, _ = process.communicate(timeout=60)
        assert process.returncode == 0, printed
        return printed

    def fill(self):
        with self.ballast.open("ab", buffering=0) as file, pytest.raises(OSError) as full:
            while True:
                file.write(bytes(4096))
        assert full.value.errno == errno.ENOSPC


def test_a_full_disk_refuses_writes_until_there_is_room_again(veda, provider):
    disk, numbers = SmallDisk(veda), itertools.count()
    server = disk.start(*SERVE)
    proxy = json.loads(server.stdout.readline())["proxy"]

    def write(kind):
        return provider.write(proxy, f"/{kind}/{next(numbers)}")

    for _ in range(2):
        assert [write(kind) for kind in KINDS] == [200, 200]
        disk.fill()
        # The last page of a file may have room for a few more records.
        assert any(write("events") != 200 for _ in range(20))
        seen = provider.writes
        # Long enough for the ledger to try a new stream.
        deadline = time.monotonic() + 1.5
        while time.monotonic() < deadline:
            disk.fill()
            assert {write(kind) for kind in KINDS} <= REFUSALS
            time.sleep(0.05)
        assert provider.writes == seen
        disk.run("ledger", "verify")

        disk.ballast.unlink()
        for kind in KINDS:
            eventually(lambda kind=kind: write(kind) == 200)
        disk.run("ledger", "verify")

    server.terminate()
    assert server.wait(30) == 0
    log = disk.run("log", "--json")
    assert_recorded(provider, log)
    for call in map(json.loads, log.splitlines()):
        if call["target"].partition(provider.host)[2] in provider.files:
            disk.run("undo", call["call"], "--yes")
    assert set(provider.files.values()) == {BEFORE}
    assert json.loads(disk.run("ledger", "verify", "--json"))["status"] == "intact"
