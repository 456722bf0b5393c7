"""The store's own Rust tests, on Postgres."""

import os
import subprocess
from pathlib import Path

from providers.servers import PASSWORD, USER

TABLE = "SELECT count(*) FROM nonce_registry"


def test_postgres_passes_the_same_tests_as_sqlite(postgres):
    server = f"postgres://{USER}:{PASSWORD}@{postgres}"
    subprocess.run(["psql", f"{server}/postgres", "-c", "CREATE DATABASE store"], check=True)
    subprocess.run(
        ["cargo", "test", "--locked", "--workspace", "--lib", "store::tests"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "VEDA_TEST_DATABASE_URL": f"{server}/store"},
        check=True,
    )
    assert subprocess.check_output(["psql", f"{server}/store", "-Atc", TABLE]).strip() == b"20"
