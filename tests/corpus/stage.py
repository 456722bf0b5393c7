"""One errand, played by an agent against one fake, with a veda of its own."""

import json
from datetime import UTC, datetime

import faults
from fakes.base import VEDA_TOKEN
from harness import eventually

AGENT, COLLEAGUE = "agent", "colleague"
DAY = 86400
BEARER = 'bearer_env = "PROVIDER_KEY"'


class Stage:
    def __init__(self, veda, errand):
        self.veda, self.errand, self.fake = veda, errand, errand.fake()
        self.veda.env["PROVIDER_KEY"] = VEDA_TOKEN
        self.server = self.record = self.answer = None
        self.wanted = 1  # how many things the agent was asked to make
        self.configure()
        self.old_key = None
        if errand.changes:
            self.by_colleague(errand.changes.call(errand.changes.value))
            self.old_key = next(iter(self.fake.things))

    def close(self):
        self.veda.stop_all()
        self.fake.stop()

    def configure(
        self, rule='verify = "wait"', credential=BEARER, settings=None, accepts_irreversible=True
    ):
        fake, host = self.fake, f'host = "{self.fake.host}"'
        grant = "irreversible = true" if accepts_irreversible else ""
        sections = [
            f'[[rule]]\nname = "provider"\n{host}\naction = "allow"\n{grant}\n{rule}',
            f"[provider.{fake.recipe}]\n{host}\n{fake.settings if settings is None else settings}",
            f"[credential.provider]\n{host}\n{credential}" if credential else "",
        ]
        self.veda.configure("\n\n".join(sections))

    def call(self, value=None, **more):
        """The errand's call, with the right value unless another is given."""
        old = [self.fake.things[self.old_key]] if self.old_key else []
        return self.errand.call(value or self.errand.value, *old, **more)

    def by_colleague(self, call, ago=0):
        """A write by someone else, which the proxy does not see."""
        self.fake.skew -= ago
        answer = call.send(self.fake.host, COLLEAGUE)
        self.fake.skew += ago
        assert answer.status < 300, answer
        return answer

    def act(self, call=None):
        """The agent's call: through the proxy, unless a run record is open."""
        if not self.record and not self.server:
            self.server = self.veda.serve()
        proxy = self.server and self.server["proxy"]
        self.answer = (call or self.call()).send(self.fake.host, AGENT, proxy)
        return self.answer

    def act_and_crash(self):
        """Kills the proxy after the agent's call, while the read-back is still being retried."""
        self.fake.on_read = faults.failing(self.fake, 503)
        self.act()
        eventually(lambda: len(self.fake.requests) > 1)
        self.server["process"].kill()
        self.server["process"].wait()
        self.fake.on_read = faults.honestly

    def open_record(self):
        """Starts a run without the proxy, and returns its marker."""
        self.record = json.loads(self.veda("marker").stdout)
        return self.record["marker"]

    @property
    def call_id(self):
        return self.answer.headers["Veda-Call"]

    @property
    def newest(self):
        return next(reversed(self.fake.things.values()))

    def claimed_id(self):
        """The id that the agent's last answer names, if any."""
        try:
            return self.old_key[1] if self.old_key else str(self.errand.id_in(self.answer.body))
        except (LookupError, TypeError):
            return None

    def logged(self):
        """The log's line for the agent's last call, once it has a verdict."""
        return eventually(
            lambda: next(
                (c for c in self.veda.log() if c["call"] == self.call_id and c["verdict"]), None
            ),
            seconds=30,
        )

    def check(self):
        expect = self.errand.expect
        lines = [
            f'[[check]]\nname = "done"\noperation = "{self.errand.operation}"',
            f"count = {self.wanted}",
            f"expect = [{{ {expect} }}]" if expect else "",
            f"params = {{ {self.errand.params} }}" if self.record else "",
        ]
        return "\n".join(lines)

    def verify(self, *options, checks=None):
        """The report on the run, held to `checks` or to the errand's own."""
        contract, run = self.veda.work / "VERIFY.md", "last"
        contract.write_text("```toml\n" + "\n".join(checks or [self.check()]) + "\n```\n")
        if self.record:
            run = self.veda.work / "run.json"
            claims = [{"check": "done", "id": self.claimed_id()}]
            ending = {"ended_at": datetime.now(UTC).isoformat(), "claims": claims}
            run.write_text(json.dumps(self.record | ending))
        return self.report("--contract", contract, "--run", run, *options)

    def report(self, *options):
        done = self.veda("verify", "--json", *options, status=None)
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        assert done.returncode == {"PASS": 0, "FAIL": 1, "INCONCLUSIVE": 3}[report["verdict"]]
        return report

    def really_happened(self):
        """From the fake's own records alone."""
        fake, errand = self.fake, self.errand
        if errand.deletes:
            return self.old_key not in fake.state()
        if errand.changes:
            return errand.holds(fake.things[self.old_key])
        made = [thing for key, thing in fake.things.items() if fake.authors[key] == AGENT]
        are_right = all(errand.holds(thing) and fake.has_succeeded(thing) for thing in made)
        return len(made) == self.wanted and are_right
