"""What an operator does with veda: places a provider, reads verdicts, verifies and undoes.

Tests import this as well as loading it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import json

import pytest
from harness import eventually
from mcp_routes import toml_rules
from mcp_wire import StdioPeer

from providers.accounts import STORES

pytest_plugins = ["providers.servers", "providers.shim"]

EXIT_CODES = {"PASS": 0, "FAIL": 1, "INCONCLUSIVE": 3}
EXACT, WITNESSED, FAIL = "PASS EXACT", "PASS WITNESSED", "FAIL"


class Operator:
    def __init__(self, veda):
        self.veda = veda
        self.proxy = None

    def place(self, account, host=None, has_credential=True, **grants):
        """Tells veda where the account's provider is, and allows calls to it."""
        host = host or account.host
        text = toml_rules([{"action": "allow", **grants}], host=host)
        text += f'[provider.{account.recipe}]\nhost = "{host}"\n'
        if has_credential:
            text += f'[credential.own]\nhost = "{host}"\n'
            for key, secret in account.credential.items():
                text += f'{key} = "PROVIDER_{key.upper()}"\n'
                self.veda.env[f"PROVIDER_{key.upper()}"] = secret
        self.veda.configure(text)

    def admit(self, account, host=None, **options):
        """The same account as an agent has it, through the proxy."""
        self.place(account, host, **options)
        self.proxy = f"http://{self.veda.serve()['proxy']}"
        return account.by_way_of(host or account.host, self.proxy)

    def wrap(self, *command, settings="", **grants):
        """A client of an MCP server behind `veda mcp`."""
        self.veda.configure(settings + toml_rules([{"action": "allow", **grants}], server="tools"))
        wrapper = self.veda.command("mcp", "--name", "tools", "--", *command)
        return StdioPeer(self.veda, wrapper).initialize()

    def writes(self, *filters):
        calls = self.veda.log(*filters)
        return [
            call for call in calls if call["effect"] != "read" and call["decision"] == "allowed"
        ]

    def verdicts(self, *filters):
        """Waits until every write has one. A PASS comes with its confidence."""

        def settled():
            writes = self.writes(*filters)
            return all(call["verdict"] for call in writes) and writes

        return [
            f"PASS {call['confidence']}" if call["verdict"] == "PASS" else call["verdict"]
            for call in eventually(settled, seconds=20)
        ]

    def undo(self, subject="last", status=0):
        return self.veda.json("undo", subject, "--yes", status=status)

    def open_record(self):
        return json.loads(self.veda("marker").stdout)

    def contract(self, checks):
        """Its first check starts on line 4."""
        file = self.veda.work / "VERIFY.md"
        file.write_text(f"# What the run must do\n\n```toml\n{checks.strip()}\n```\n")
        return file

    def verify(self, checks, run, verdict):
        """Holds a run, or a run record, to a contract, and gives what was printed."""
        if isinstance(run, dict):
            (self.veda.work / "run.json").write_text(json.dumps(run))
            run = "run.json"
        words = ["verify", "--contract", self.contract(checks), "--run", run]
        printed = self.veda(*words, status=EXIT_CODES[verdict]).stdout
        assert printed.startswith(verdict), printed
        return printed


@pytest.fixture
def operator(veda):
    return Operator(veda)


@pytest.fixture(params=STORES, ids=lambda kind: kind.server)
def store(request):
    """A fresh account on each server that keeps named texts, reached without veda."""
    return request.param(request.getfixturevalue(request.param.server))
