from contextlib import ExitStack, closing

import pytest
from harness import Veda
from stage import Stage

SUMMARY = []


@pytest.fixture
def stage_for(tmp_path):
    """Sets the stage for one errand, and clears it when the test ends."""
    with ExitStack() as stack:
        yield lambda errand: stack.enter_context(closing(Stage(Veda(tmp_path), errand)))


@pytest.fixture(scope="session")
def summary():
    """Lines to print after the last test."""
    return SUMMARY


def pytest_terminal_summary(terminalreporter):
    if SUMMARY:
        terminalreporter.section("verification corpus")
        terminalreporter.line("\n".join(SUMMARY))
