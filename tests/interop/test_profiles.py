"""Execution profiles queue calls across processes; a full configuration loads."""

import queue
import time

import httpx
import pytest
from governed import CHAT, code, table
from harness import eventually
from origin import EVERYTHING, HOST, event_stream

pytest_plugins = ["governed"]

ONE_AT_A_TIME = 'profile = "local_safe"'


def occupy(stage, agent):
    """Takes the only slot, until the stage is released."""
    stage.on("/slow", stage.stall)
    call = stage.pool.submit(agent.get, "/slow")
    eventually(lambda: stage.requests)
    return call


@pytest.mark.parametrize("profile, at_once", [("local_safe", 1), ("standard", 4), (None, 8)])
def test_calls_queue_across_processes_and_none_is_lost(stage, profile, at_once):
    stage.configure(f'profile = "{profile}"' if profile else "", EVERYTHING)
    stage.on("/", stage.stall)
    calls = [stage.pool.submit(agent.get, "/") for agent in [stage.agent(), stage.agent()] * 4]
    eventually(lambda: len(stage.requests) >= at_once)
    time.sleep(0.3)
    assert len(stage.requests) == at_once
    stage.released.set()
    assert [code(call.result()) for call in calls] == [200] * 8


def test_an_open_stream_holds_no_slot(stage):
    stage.configure(ONE_AT_A_TIME, EVERYTHING)
    events = queue.Queue()
    stage.on("/events", event_stream(events))
    with stage.agent().stream("GET", "/events") as stream:
        assert code(stage.agent("another").get("/", timeout=3)) == 200
        for event in (b"data: late\n\n", None):
            events.put(event)
        assert stream.read() == b"data: late\n\n"


def test_a_killed_process_gives_up_its_slot(stage):
    stage.configure(ONE_AT_A_TIME, EVERYTHING)
    holder, waiter = stage.agent(), stage.agent()
    occupy(stage, holder)
    stage.veda.processes[0].kill()
    assert code(waiter.get("/")) == 200


def test_a_halt_reaches_a_queued_call(stage):
    stage.configure(ONE_AT_A_TIME, EVERYTHING)
    occupy(stage, stage.agent())
    queued = stage.pool.submit(stage.agent("another").post, "/write")
    time.sleep(0.2)
    stage.veda("halt", "--agent", "another")
    assert code(queued.result()) == "KILL_SWITCH_ACTIVE"
    assert stage.origin.targets == ["/slow"]


def test_a_write_given_up_in_the_queue_is_not_sent_beside_its_retry(stage):
    stage.configure(ONE_AT_A_TIME, EVERYTHING)
    agent = stage.agent()
    occupy(stage, agent)
    with pytest.raises(httpx.ReadTimeout):
        agent.post("/write", json={}, timeout=0.4)
    time.sleep(0.2)
    stage.released.set()
    assert code(agent.post("/write", json={})) == 200
    assert stage.origin.targets == ["/slow", "/write"]


def test_a_model_call_is_followed_by_a_rest_that_tools_do_not_wait_for(stage):
    stage.configure(ONE_AT_A_TIME, 'packs = ["llm"]', EVERYTHING)
    agent = stage.agent()
    assert code(agent.post(CHAT, json={})) == code(agent.get("/", timeout=3)) == 200
    with pytest.raises(httpx.ReadTimeout):
        agent.post(CHAT, json={}, timeout=0.7)
    assert len(stage.requests) == 2


def test_a_configuration_with_every_kind_of_section_loads(veda, pki):
    (veda.folder / "own-recipes").mkdir()
    veda.env |= {"PAY_KEY": "a-key-for-payments", "HOOK": "http://127.0.0.1:9/hook"}
    refund = {"operation": "stripe.refund.create"}
    rules = [
        {"host": ["wiki.test", "*.manuals.test"], "method": "GET"},
        {"host": HOST, "path": "/query", "treat_as": "read"},
        {"host": "code.test:22", "tunnel": True},
        {"server": "notes"},
        refund | {"when": "has(args.amount) && int(args.amount) < 100", "irreversible": True},
        refund | {"when": "!has(args.amount) || int(args.amount) >= 100", "action": "hold"},
    ]
    sections = [
        'packs = ["git-read", "llm", "standard"]\nrecipes = ["own-recipes/"]',
        'profile = "pro_cloud"',
        *(
            table("rule", **{"name": f"rule-{number}", "action": "allow"} | members)
            for number, members in enumerate(rules)
        ),
        table("limit", name="queries", host=HOST, calls=5, every="10s", per="run"),
        table("budget", name="money", amount="int(args.amount)", max=900, every="12h", **refund),
        table("notify", on=["halt", "fail", "held"], webhook_env="HOOK"),
        '[credential.pay]\nhost = "pay.test"\nbearer_env = "PAY_KEY"\ninject = true',
        '[provider.gitea]\nhost = "code.test"',
        f'[upstream]\nca = ["{pki.ca}"]\nproxy = "http://127.0.0.1:9"',
        f'resolve = {{ "{HOST}:443" = "127.0.0.1:9" }}',
    ]
    veda.configure("\n".join(sections))
    assert veda.json("policy", "check")["valid"]
    veda.configure('profile = "pro_clod"')
    assert "pro_cloud" in veda("policy", "check", status=2).stderr
