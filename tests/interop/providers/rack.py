"""Runs servers without privileges, each in a scratch folder of its own."""

import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import eventually, is_listening, program, stop

IS_ROOT = os.geteuid() == 0
# Gitea and Postgres do not run as root.
ACCOUNT = pwd.getpwnam("nobody") if IS_ROOT else pwd.getpwuid(os.geteuid())


class Rack:
    def __init__(self):
        # Not under pytest's own scratch folder, which only its owner may enter.
        self.root = Path(tempfile.mkdtemp(prefix="veda-providers-"))
        self.root.chmod(0o755)
        self.processes = []

    def reachable(self, name):
        """A self-contained program where the account can run it: root's cache is closed to it."""
        return (
            shutil.copy(program(name), self.root / f"{name}-program") if IS_ROOT else program(name)
        )

    def folder(self, name):
        folder = self.root / name
        folder.mkdir()
        os.chown(folder, ACCOUNT.pw_uid, ACCOUNT.pw_gid)
        return folder

    def file(self, path, text):
        path.write_text(text)
        os.chown(path, ACCOUNT.pw_uid, ACCOUNT.pw_gid)
        return path

    def run(self, folder, *words):
        assert self._spawn(folder, words, {}).wait() == 0, (folder / "output").read_text()

    def serve(self, folder, port, *words, is_ready=lambda: True, **variables):
        """Starts a server, and gives its address once it answers."""
        process = self._spawn(folder, words, variables)

        def has_started():
            assert process.poll() is None, (folder / "output").read_text()
            return is_listening(port) and is_ready()

        eventually(has_started, seconds=90)
        return f"127.0.0.1:{port}"

    def stop_all(self):
        stop(self.processes, seconds=5)
        shutil.rmtree(self.root, ignore_errors=True)

    def _spawn(self, folder, words, variables):
        account = {"user": ACCOUNT.pw_uid, "group": ACCOUNT.pw_gid, "extra_groups": []}
        with (folder / "output").open("a") as output:
            process = subprocess.Popen(
                [str(word) for word in words],
                cwd=folder,
                env={"PATH": os.defpath, "HOME": str(folder), "USER": ACCOUNT.pw_name, **variables},
                stdout=output,
                stderr=output,
                # Apache signals its whole process group when it stops.
                start_new_session=True,
                **(account if IS_ROOT else {}),
            )
        self.processes.append(process)
        return process
