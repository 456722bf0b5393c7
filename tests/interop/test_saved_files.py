"""Files as people and Windows editors save them read as clean ones do, or the cause is named."""

import json
import re
from pathlib import Path

import pytest

CONFIGURATION = """# Café
recipes = ["recipe.toml"]

[[rule]]
name = "site"
host = "docs.test"
action = "allow"
irreversible = true

[[rule]]
name = "secrets"
host = "docs.test"
method = "GET"
path = "/secret*"
action = "deny"

[[rule]]
name = "purges"
operation = "tickets.purge"
action = "deny"
"""
RECIPE = """# Café
name = "tickets"
host = "docs.test"

[[operation]]
name = "tickets.purge"
method = "POST"
path = "/purge"
effect = "irreversible"
"""
CASES = """# Café
[[case]]
call = "GET https://docs.test/secret"
expect = "refused"
code = "POLICY_DENIED"

[[case]]
call = "POST https://docs.test/purge"
expect = "refused"
rule = "purges"
"""
WORKFLOW = """# Café
name = "flow"

[[step]]
name = "second"
needs = ["first"]
host = "docs.test"

[[step]]
name = "first"
command = "echo one"
"""
CONTRACT = """# Café

```toml
[[check]]
name = "first"
file = "report.md"
```

```toml
[[check]]
name = "second"
file = "report.md"
expect = [{ path = "/text", contains = "Café" }]
```
"""
SERVERS = {"mcpServers": {"café": {"command": "true", "args": ["one"]}}}

TEST = ["policy", "test", "cases.toml"], "2 of 2 cases passed"
VERIFY = ["verify", "--contract", "VERIFY.md", "--run", "run.json"], "PASS (EXACT)  second"
# The command that reads each file, and what it says of the clean one.
READERS = {
    "configuration": TEST,
    "recipe": TEST,
    "cases": TEST,
    "workflow": (["workflow", "check", "flow.toml"], "first, second"),
    "contract": VERIFY,
    "record": VERIFY,
    "client": (["connect", "cursor"], "café: wrapped"),
}
SAVED = {
    "notepad": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blanks": lambda text: "\n" + text.replace("\n", " \t\n").rstrip("\n"),
}


class Files:
    def __init__(self, veda):
        self.veda, self.paths = veda, {}
        record = json.loads(veda("marker").stdout)
        record["claims"] = [{"check": "first", "id": "café"}]
        (veda.work / "report.md").write_text(f"Café {record['marker']}")
        client = Path(veda.env["HOME"], ".cursor/mcp.json")
        client.parent.mkdir()
        for kind, path, text in [
            ("configuration", veda.config, CONFIGURATION),
            ("recipe", veda.folder / "recipe.toml", RECIPE),
            ("cases", veda.work / "cases.toml", CASES),
            ("workflow", veda.work / "flow.toml", WORKFLOW),
            ("contract", veda.work / "VERIFY.md", CONTRACT),
            ("record", veda.work / "run.json", json.dumps(record, indent=2, ensure_ascii=False)),
            ("client", client, json.dumps(SERVERS, indent=2, ensure_ascii=False)),
        ]:
            path.write_text(text)
            self.paths[kind] = path

    def save(self, kind, change=str, encoding="utf-8"):
        path = self.paths[kind]
        clean = path.read_bytes()
        path.write_bytes(change(clean.decode()).encode(encoding))
        assert path.read_bytes() != clean

    def read(self, kind, status):
        return self.veda(*READERS[kind][0], status=status, input="")

    def assert_reads_as_clean(self, kind):
        assert READERS[kind][1] in self.read(kind, status=0).stdout


@pytest.fixture
def files(veda):
    return Files(veda)


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("kind", READERS)
def test_line_ends_marks_and_blanks_change_nothing(files, kind, form):
    files.save(kind, SAVED[form])
    files.assert_reads_as_clean(kind)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("kind", READERS)
def test_another_encoding_is_named_as_the_cause(files, kind, encoding):
    files.save(kind, encoding=encoding)
    done = files.read(kind, status=None)
    assert done.returncode != 0
    assert files.paths[kind].name in done.stderr and "UTF-8" in done.stderr


@pytest.mark.parametrize(
    "kind, clean, typed",
    [
        ("configuration", '"deny"', '"Deny"'),
        ("configuration", '"GET"', '"get "'),
        ("configuration", '"docs.test"', '"Docs.TEST "'),
        ("configuration", '"/secret*"', '"/secret* "'),
        ("recipe", '"POST"', '"post"'),
        ("recipe", '"docs.test"', '"Docs.TEST"'),
        ("cases", "GET", "get"),
        ("cases", "POLICY_DENIED", "policy_denied"),
        ("contract", "```toml", "``` TOML"),
        ("client", '"one"', '"one", /* why */ // and why not'),
    ],
)
def test_what_has_one_meaning_is_read_as_meant(files, kind, clean, typed):
    files.save(kind, lambda text: text.replace(clean, typed))
    files.assert_reads_as_clean(kind)


@pytest.mark.parametrize(
    "kind, clean, typed",
    [
        ("configuration", '"deny"', "“deny”"),
        ("configuration", "path =", "Path ="),
        ("configuration", '"tickets.purge"', '"Tickets.Purge"'),
        ("recipe", '"irreversible"', '"Irreversible"'),
        ("recipe", '"POST"', '"POST "'),
        ("recipe", '"/purge"', '"/purge "'),
        ("recipe", '"/purge"', '"purge"'),
        ("recipe", '"tickets.purge"', '"tickets.purge "'),
        ("workflow", '["first"]', '["First"]'),
        ("contract", "expect =", "Expect ="),
        ("contract", '```toml\n[[check]]\nname = "second"', '```\n[[check]]\nname = "second"'),
        ("record", '"café"', '"café",'),
    ],
)
def test_a_slip_is_read_as_meant_or_its_line_is_named(files, kind, clean, typed):
    files.save(kind, lambda text: text.replace(clean, typed))
    done = files.read(kind, status=None)
    is_named = done.returncode == 2 and re.search(r"\.\w+:\d+:\d+|line \d+", done.stderr)
    assert is_named or READERS[kind][1] in done.stdout, done.stdout + done.stderr
