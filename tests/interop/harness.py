"""A veda with a home and a configuration of its own, and what tests need around one."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import time
from pathlib import Path

BINARY = os.environ["VEDA_BIN"]
HERE = Path(__file__).parent
PREFIX = (HERE / "node_modules").resolve().parent


def program(name):
    """A program that the tests need. A missing one fails the test."""
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    assert found, f"{name} is not installed; run tests/interop/install"
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(probe, seconds=10):
    """The first true value that `probe` returns."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def stop(processes, seconds):
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


class Veda:
    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "veda-home"
        self.config = folder / "veda.toml"
        self.work = folder / "work"
        self.work.mkdir()
        (folder / "user").mkdir()
        self.config.write_text("")
        self.env = {
            **{
                name: value
                for name, value in os.environ.items()
                if not name.lower().endswith("_proxy") and not name.startswith(("VEDA_", "XDG_"))
            },
            "HOME": str(folder / "user"),
            "VEDA_HOME": str(self.home),
            "VEDA_CONFIG": str(self.config),
        }
        self.processes = []

    def configure(self, text):
        self.config.write_text(text)

    def command(self, *words, home=None):
        """A command line that needs no variables, for clients that strip them."""
        places = ["--home", home or self.home, "--config", self.config]
        return [BINARY, *map(str, [*places, *words])]

    def __call__(self, *words, status=0, **options):
        """Runs a command to its end, and checks its exit status unless `status` is None."""
        options = {"env": self.env, "cwd": self.work, "timeout": 120, **options}
        done = subprocess.run([BINARY, *map(str, words)], capture_output=True, text=True, **options)
        assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def run(self, *words, **options):
        """Runs a command as an agent."""
        return self("run", "--", *words, **options)

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)

    def log(self, *filters):
        return [json.loads(line) for line in self("log", "--json", *filters).stdout.splitlines()]

    def spawn(self, words, **options):
        """Starts any program, which is stopped when the test ends."""
        options = {"env": self.env, "cwd": self.work, **options}
        self.processes.append(subprocess.Popen([str(word) for word in words], **options))
        return self.processes[-1]

    def start(self, *words):
        """Starts a command that listens, and returns its ready line, with `process` added."""
        process = self.spawn([BINARY, *words], stdout=subprocess.PIPE)
        return {**json.loads(process.stdout.readline()), "process": process}

    def serve(self, *options):
        return self.start("serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0", *options)

    def stop_all(self):
        stop(self.processes, seconds=3)


class Pki:
    """An authority for the tests' own servers, which only veda is told to trust."""

    def __init__(self, folder):
        self.folder = folder
        self.ca = folder / "ca.pem"
        self._issue("ca", "keyUsage=critical,keyCertSign")

    def certificate(self, *names):
        """The certificate and key files for these names and for loopback."""
        stem = "_".join(names) or "loopback"
        names = ",".join(f"DNS:{name}" for name in (*names, "localhost"))
        if not (self.folder / f"{stem}.pem").exists():
            extensions = [
                f"subjectAltName={names},IP:127.0.0.1,IP:::1",
                "basicConstraints=CA:FALSE",
            ]
            self._issue(stem, *extensions, issuer=["-CA", "ca.pem", "-CAkey", "ca.key"])
        return self.folder / f"{stem}.pem", self.folder / f"{stem}.key"

    def server_context(self, *names):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self.certificate(*names))
        return context

    def _issue(self, stem, *extensions, issuer=()):
        words = [
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-noenc",
            "-days",
            "2",
        ]
        words += ["-subj", f"/CN={stem[:60]}", "-keyout", f"{stem}.key", "-out", f"{stem}.pem"]
        words += [word for extension in extensions for word in ("-addext", extension)]
        subprocess.run(
            [program("openssl"), *words, *issuer], cwd=self.folder, check=True, capture_output=True
        )
