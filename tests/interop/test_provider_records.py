"""An agent that ran without the proxy hands in a run record, and its claims are looked up."""

import pytest
from providers.accounts import Repository, Stripe
from providers.servers import USER

pytest_plugins = ["providers.operator"]


class Refunding:
    def __init__(self, request):
        self.account = Stripe(request.getfixturevalue("localstripe"))
        self.source = 'operation = "stripe.refund.create"'

    def work(self, marker):
        fields = {"charge": self.account.charge(), "metadata[veda_marker]": marker}
        return self.account.post("refunds", **fields)["id"]


class Filing:
    def __init__(self, request):
        self.account = Repository(request.getfixturevalue("gitea"))
        self.source = 'operation = "gitea.issue.create"\n'
        self.source += f'params = {{ owner = "{USER}", repo = "{self.account.name}" }}'

    def work(self, marker):
        return self.account.open_issue("Disk is full", f"<!-- {marker} -->")


@pytest.fixture(params=[Refunding, Filing], ids=["localstripe", "gitea"])
def job(request, operator):
    instance = request.param(request)
    instance.contract = f'[[check]]\nname = "done"\n{instance.source}\ncount = 1'
    operator.place(instance.account)
    return instance


def claiming(record, **key):
    return {**record, "claims": [{"check": "done", **key}]}


def test_an_honest_claim_passes(operator, job):
    record = operator.open_record()
    made = job.work(record["marker"])
    assert "EXACT" in operator.verify(job.contract, claiming(record, id=made), "PASS")


def test_an_earlier_runs_id_fails(operator, job):
    stale = job.work(operator.open_record()["marker"])
    operator.verify(job.contract, claiming(operator.open_record(), id=stale), "FAIL")


def test_an_invented_id_fails(operator, job):
    operator.verify(job.contract, claiming(operator.open_record(), id="404"), "FAIL")


def test_a_claim_with_no_id_is_out_of_scope(operator, job):
    record = claiming(operator.open_record())
    assert "out of scope" in operator.verify(job.contract, record, "INCONCLUSIVE")


def test_a_claim_with_no_id_is_found_by_its_marker(operator, job):
    record = operator.open_record()
    job.work(record["marker"])
    operator.verify(job.contract, claiming(record), "PASS")


def test_without_a_credential_nothing_is_concluded(operator, job):
    record = operator.open_record()
    made = job.work(record["marker"])
    operator.place(job.account, has_credential=False)
    operator.verify(job.contract, claiming(record, id=made), "INCONCLUSIVE")
