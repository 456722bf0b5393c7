"""Whole commands on a small workspace, in a home that has been used once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from results import Sample
from testbed import Testbed
from trees import Tree
from veda_home import Home, fresh_home
from workspace import run_agent, run_and_undo, timed

TREE = Tree(100, 2_000)
CONTRACT = """```toml
[[check]]
name = "written"
file = "{file}"
expect = [{{ path = "/text", contains = "done" }}]
```
"""


@contextmanager
def used_home(bed: Testbed) -> Iterator[tuple[Home, Path]]:
    """Yields it and the workspace."""
    root = TREE.plant(bed)
    (root / "result").unlink(missing_ok=True)
    with fresh_home(bed, [{"program": "true"}]) as home:
        run_agent(home, root, "true")
        yield home, root


def writer(root: Path) -> list[str | Path]:
    return ["sh", "-c", 'echo done >"$0"', root / "result"]


def bare(_: Testbed) -> Sample:
    return timed(["true"]).sample()


def run_true(bed: Testbed) -> Sample:
    with used_home(bed) as (home, root):
        return run_agent(home, root, "true").sample()


def exec_true(bed: Testbed) -> Sample:
    with used_home(bed) as (home, root):
        cost = timed(home.command("exec", "--workspace", root, "--", "true"))
        home.check_recorded(Sample(calls=1))
    return cost.sample()


def undo(bed: Testbed) -> Sample:
    with used_home(bed) as (home, root):
        return run_and_undo(home, root, *writer(root)).sample()


def verify(bed: Testbed) -> Sample:
    """Its exit status shows that the verdict is PASS."""
    with used_home(bed) as (home, root):
        contract = bed.write("VERIFY.md", CONTRACT.format(file=root / "result"))
        run_agent(home, root, *writer(root))
        return timed(home.command("verify", "--contract", contract, "--run", "last")).sample()
