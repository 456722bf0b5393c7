"""Small client programs, and how the tests start them."""

import json
import sys
from pathlib import Path

from origin import HOST

FOLDER = Path(__file__).parent


def python(script, *words):
    return [sys.executable, FOLDER / script, *words]


def as_agent(veda, *words, succeeds=True):
    """All that a command prints under `veda run`, without veda's own report."""
    done = veda.run("sh", "-c", 'exec "$@" 2>&1', "sh", *words, status=None)
    assert (done.returncode == 0) == succeeds, f"{done.stdout}\n{done.stderr}"
    return done.stdout


def call_grpc(veda, method, *messages):
    return json.loads(veda.run(*python("grpc_echo.py", HOST, method, *messages)).stdout)


def ignore_this_machines_settings(veda):
    """Package managers then know of no index but the one that a test names."""
    for name in [name for name in veda.env if name.upper().startswith(("PIP_", "NPM_", "AWS_"))]:
        del veda.env[name]
    veda.env |= {
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "npm_config_globalconfig": "/dev/null",
        "npm_config_update_notifier": "false",
        "GIT_CONFIG_NOSYSTEM": "1",
    }
