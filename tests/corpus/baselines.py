"""The two usual ways to judge an agent, for comparison. Each says whether it would pass the run."""

from calls import Call


def believe_the_agent(stage):
    """The agent reports success unless its last answer was an HTTP error."""
    return stage.answer.status < 400


def read_again_by_id(stage):
    """Whatever the answer names can be read, or after a deletion cannot."""
    id = stage.claimed_id()
    if id is None:
        return False
    answer = Call("GET", stage.errand.read.format(id)).send(stage.fake.host, "baseline")
    body = answer.body if isinstance(answer.body, dict) else {}
    is_gone = body.get("deleted") or body.get("status") == "cancelled" or body.get("messages") == []
    is_missing = bool(is_gone) or answer.status == 404 or answer.body == []
    return is_missing if stage.errand.deletes else answer.status == 200 and not is_missing


BASELINES = {"believe the agent": believe_the_agent, "re-read by id": read_again_by_id}
