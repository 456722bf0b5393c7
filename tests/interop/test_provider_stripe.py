"""Refunds, payment intents and customers on localstripe."""

import pytest
from providers.accounts import Stripe
from providers.operator import EXACT, FAIL, WITNESSED

pytest_plugins = ["providers.operator"]

REFUND_OF = """
[[check]]
name = "refund-issued"
operation = "stripe.refund.create"
count = 1
expect = [{{ path = "/amount", equals = {} }}, {{ path = "/status", equals = "succeeded" }}]
"""


@pytest.fixture
def stripe(localstripe):
    return Stripe(localstripe)


def test_a_refund_passes_its_contract_and_no_other(veda, operator, stripe):
    operator.admit(stripe, irreversible=True).post("refunds", charge=stripe.charge(), amount=4200)
    assert operator.verdicts() == [EXACT]
    operator.verify(REFUND_OF.format(4200), "last", "PASS")
    printed = operator.verify(REFUND_OF.format(4300), "last", "FAIL")
    assert "4300" in printed and "4200" in printed
    veda("verify", "--run", "last", "--replay", status=1)


@pytest.mark.parametrize(
    "fault, setting",
    [("swallows_writes", True), ("repeats_writes", True), ("replaces", (b"=4200", b"=420"))],
)
def test_a_mishandled_refund_fails(operator, stripe, shim_before, fault, setting):
    shim = shim_before(stripe.host)
    setattr(shim, fault, setting)
    agent = operator.admit(stripe, shim.host, irreversible=True)
    agent.send("POST", "refunds", data={"charge": stripe.charge(), "amount": 4200})
    assert operator.verdicts() == [FAIL]


def test_customers_and_payment_intents_are_verified_and_undone(operator, stripe):
    old = stripe.post("customers", email="old@example.com")["id"]
    agent = operator.admit(stripe)
    new = agent.post("customers", email="new@example.com")["id"]
    agent.post(f"customers/{old}", email="changed@example.com")
    intent = agent.post("payment_intents", amount=500, currency="usd")["id"]
    assert operator.verdicts() == [EXACT, WITNESSED, EXACT]
    operator.undo()
    assert stripe.http.get(f"customers/{new}").status_code == 404
    assert stripe.http.get(f"customers/{old}").json()["email"] == "old@example.com"
    assert stripe.http.get(f"payment_intents/{intent}").json()["status"] == "canceled"
