import pytest
from harness import Pki, Veda


@pytest.fixture
def veda(tmp_path):
    instance = Veda(tmp_path)
    yield instance
    instance.stop_all()


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("pki"))
