"""Writes to real stores pass when the server holds them, and fail when it only says so."""

import pytest
from providers.accounts import Calendar, Folder, Repository
from providers.operator import EXACT, FAIL, WITNESSED

pytest_plugins = ["providers.operator"]


def test_honest_writes_pass(operator, store):
    agent = operator.admit(store)
    agent.put("plan", "first")
    agent.put("plan", "second")
    agent.put("café menu", "crème")
    agent.delete("plan")
    put = EXACT if store.recipe in ("s3", "caldav") else WITNESSED
    assert operator.verdicts() == [put, put, put, WITNESSED]


def test_swallowed_writes_fail(operator, store, shim_before):
    store.put("kept", "old")
    store.put("doomed", "old")
    shim = shim_before(store.host)
    shim.swallows_writes = True
    agent = operator.admit(store, shim.host)
    agent.put("new", "text")
    agent.put("kept", "text")
    agent.delete("doomed")
    assert operator.verdicts() == [FAIL] * 3


@pytest.mark.parametrize(
    "store, replaces",
    # Gitea takes base64. MinIO would refuse a body that differs from its signature.
    [
        (Repository, (b"bm9vbg==", b"ZHVzaw==")),
        (Calendar, (b"noon", b"dusk")),
        (Folder, (b"noon", b"dusk")),
    ],
    indirect=["store"],
    ids=["gitea", "radicale", "apache"],
)
def test_an_altered_write_fails(operator, store, shim_before, replaces):
    shim = shim_before(store.host)
    shim.replaces = replaces
    operator.admit(store, shim.host).put("lunch", "noon")
    assert operator.verdicts() == [FAIL]
