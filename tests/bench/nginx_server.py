"""Starts nginx from the templates in nginx/."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import Template

from processes import Process, running, wait_for_listener


class Configuration(Template):
    delimiter = "@"  # `$` is nginx's own.


@contextmanager
def nginx(
    role: str, core: int, address: str, scratch: Path, **values: str | int | Path
) -> Iterator[Process]:
    """Yields once `address` accepts connections. The certificates are those in `scratch`."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for source, name in ("main", "main.conf"), (role, "role.conf"):
            template = Configuration((Path(__file__).parent / f"nginx/{source}.conf").read_text())
            text = template.substitute(values, folder=folder, certificates=scratch)
            Path(folder, name).write_text(text)
        with running(core, ["nginx", "-p", folder, "-c", f"{folder}/main.conf"]) as process:
            wait_for_listener(address)
            yield process
