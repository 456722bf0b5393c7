"""Under `veda run`, makes libraries that ignore the proxy and CA variables follow them.

Python imports this at start-up, from PYTHONPATH. Nothing is patched until it is imported.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_AUTHORITY = os.path.join(os.path.dirname(_HERE), "ca.pem")


def _trust_the_proxy(ssl: ModuleType) -> None:
    """A client that brings its own roots, as Stripe's SDK does, gets the proxy's beside them."""
    load = ssl.SSLContext.load_verify_locations

    def load_verify_locations(context: Any, *args: Any, **keywords: Any) -> None:
        load(context, *args, **keywords)
        if context.protocol != ssl.PROTOCOL_TLS_SERVER and os.path.exists(_AUTHORITY):
            load(context, _AUTHORITY)

    ssl.SSLContext.load_verify_locations = load_verify_locations


def _use_the_proxy(client: ModuleType) -> None:
    """aiohttp reads the proxy variables only if it is told to."""
    defaults = client.ClientSession.__init__.__kwdefaults__ or {}
    if "trust_env" in defaults:
        defaults["trust_env"] = True


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "ssl": _trust_the_proxy,
    "aiohttp.client": _use_the_proxy,
}


class _Patcher:
    """Finds a module as Python would, and patches it once it has run."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec is None or not hasattr(spec.loader, "path"):
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run(module)
            _PATCHES[name](module)

        loader.exec_module = exec_module
        return spec


def _run_the_hidden_sitecustomize() -> None:
    """This module hides any other of its name, which must still run."""
    from importlib.machinery import PathFinder

    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = PathFinder.find_spec("sitecustomize", elsewhere)
    is_another_run = spec is not None and "veda-trust-" in (spec.origin or "")
    if spec is not None and spec.loader is not None and not is_another_run:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


for _name, _patch in _PATCHES.items():
    if _name in sys.modules:
        _patch(sys.modules[_name])
sys.meta_path.insert(0, _Patcher())
_run_the_hidden_sitecustomize()
