"""Calls that ask for a person, and the notices that reach that person's desktop."""

import pytest
from governed import code, draft, table
from harness import eventually
from origin import EVERYTHING, READS, rule

pytest_plugins = ["governed"]

DESKTOP = table("notify", on=["held", "halt"], desktop=True)


@pytest.fixture
def desktop(veda):
    """Stands in for `notify-send`, and gives the arguments that it has had, one a line."""
    program, shown = veda.folder / "bin/notify-send", veda.folder / "shown"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" >>'{shown}'\n")
    program.chmod(0o755)
    shown.touch()
    veda.env["PATH"] = f"{program.parent}:{veda.env['PATH']}"
    return lambda: shown.read_text().splitlines()


def test_a_hold_and_a_halt_each_show_one_notice(veda, stage, desktop):
    stage.configure(rule("ask", action="hold"), DESKTOP)
    agent = stage.agent()
    held, _ = (agent.post("/a&b", json={"note": "confidential"}) for _ in range(2))
    assert code(held) == "APPROVAL_PENDING"
    end_of_options, _, text = eventually(desktop)
    assert end_of_options == "--" and f"veda approve {held.headers['Veda-Call']}" in text
    assert "/a&amp;b" in text and "confidential" not in text
    veda("halt")
    assert len(desktop()) == 6 and "halted" in desktop()[-1]


def test_a_halt_holds_without_a_desktop(veda):
    veda.configure(DESKTOP)
    veda("status")
    assert "notify-send" in veda("halt", env=veda.env | {"PATH": str(veda.work)}).stderr
    assert veda.json("status")["halted"]


def test_an_envelope_can_ask_for_a_person_whose_approval_serves_once(veda, stage, desktop):
    stage.configure(READS, DESKTOP)
    agent = stage.agent()

    def send(required):
        envelope = draft(governance={"human_approval_required": required})
        return agent.get("/", headers=stage.handoff(envelope))

    assert code(send(False)) == 200
    held = send(True)
    assert code(held) == "APPROVAL_PENDING" and eventually(desktop)
    veda("approve", held.headers["Veda-Call"])
    assert [code(send(True)), code(send(True))] == [200, "APPROVAL_PENDING"]
    assert len(stage.requests) == 2


def test_a_strict_pack_holds_a_write_that_a_rule_allows(veda, stage):
    stage.configure('packs = ["financial_services"]', EVERYTHING)
    agent = stage.agent()
    held = agent.post("/")
    assert [code(agent.get("/")), code(held)] == [200, "APPROVAL_PENDING"]
    veda("approve", held.headers["Veda-Call"])
    assert code(agent.post("/")) == 200
