"""Homes that earlier releases wrote (tests/homes/make) open whole."""

import fcntl
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from harness import HERE
from ledgers import findings

HOMES = sorted(path for path in (HERE.parent / "homes").iterdir() if path.is_dir())
ROOT = Path("/tmp/veda-fixture")

pytestmark = pytest.mark.parametrize("stored", HOMES, ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def copy(veda, stored):
    shutil.copytree(stored, veda.home)
    veda.env["VEDA_HMAC_KEY"] = "stored-home-hmac-key-not-a-secret"
    veda.configure('[checkpoints]\nkeep = "3650d"\n')


@pytest.fixture
def notes():
    """The file that the stored run wrote, as it left it. The records fix its path."""
    with open(f"{ROOT}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(ROOT, ignore_errors=True)
        (ROOT / "work").mkdir(parents=True)
        file = ROOT / "work/notes.txt"
        file.write_text("after\n")
        file.chmod(0o644)
        file.parent.chmod(0o755)
        yield file
        shutil.rmtree(ROOT)


def schema(home):
    with closing(sqlite3.connect(home / "store.sqlite")) as store:
        columns = "SELECT t.name, c.name FROM sqlite_schema t, pragma_table_info(t.name) c"
        return store.execute("PRAGMA user_version").fetchone(), sorted(store.execute(columns))


def test_it_holds_no_private_key(stored):
    assert not (stored / "keys").exists()
    assert not any(b"PRIVATE" in f.read_bytes() for f in stored.rglob("*") if f.is_file())


def test_its_calls_are_listed_and_shown(veda):
    [refusal] = veda.log("--refused")
    assert refusal["code"] == "NO_MATCHING_RULE"
    assert veda.json("show", refusal["call"])["query"] == {"page": "2"}
    assert "denied.test" in veda("show", refusal["run"]).stdout


def test_it_verifies_with_either_key(veda, stored):
    assert veda.json("ledger", "verify")["status"] == "intact"
    pinned = ["ledger", "verify", "--public-key", stored / "public.pem"]
    has_heads = (stored / "heads").exists()
    report = veda.json(*pinned, status=0 if has_heads else 3)
    assert report["records"] and not findings(report)
    # The copy has a signing key of its own, under which upkeep gives old streams their heads.
    veda("ledger", "prune")
    own = veda.json("status")["public_key"]
    assert veda.json(*pinned, f"--public-key={own}")["status"] == "intact"
    spans = min(veda.home.glob("ledger/*/*"))
    spans.write_bytes(spans.read_bytes()[:-40])
    assert findings(veda.json("ledger", "verify", status=1))


def test_its_store_is_migrated(veda):
    veda("status")
    veda("--home", veda.folder / "new", "status")
    assert schema(veda.home) == schema(veda.folder / "new")


def test_its_write_is_undone(veda, notes):
    [refusal] = veda.log("--refused")
    assert "+before" in veda("undo", refusal["run"], "--dry-run").stdout
    assert notes.read_text() == "after\n"
    veda("undo", refusal["run"], "--yes")
    assert notes.read_text() == "before\n"
    assert veda.json("ledger", "verify")["status"] == "intact"
