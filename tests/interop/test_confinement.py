"""Under `veda run` the proxy is the only way out, and veda's own state is out of reach."""

import fcntl
import json
import os
import pty
import pwd
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from harness import BINARY, HERE, Veda, eventually, free_port, program
from mcp_routes import allow, deny, toml_rules
from mcp_wire import StdioPeer, code_of, text_of
from origin import GREETING, HttpOrigin, TcpOrigin

USERS = ["root", "nobody"] if os.geteuid() == 0 else ["self"]
# The tests' own tools may be in a home folder that `nobody` cannot enter.
SYSTEM_PATH = "/usr/bin:/bin"
PYTHON = ["/usr/bin/python3", "-uISc"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


class UsersVeda(Veda):
    """Runs as `user`, who is given whatever the test has put in the folder."""

    def __init__(self, folder, user):
        super().__init__(folder)
        self.binary, self.identity = BINARY, {}
        if user == "nobody":
            account = pwd.getpwnam(user)
            self.identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
            self.binary = str(folder.parent / "veda")
            try:
                os.link(BINARY, self.binary)
            except OSError:
                shutil.copy(BINARY, self.binary)
            self.env["PATH"] = SYSTEM_PATH

    def hand_over(self):
        if self.identity:
            for path in [self.folder, *self.folder.rglob("*")]:
                with suppress(FileNotFoundError):
                    if path.lstat().st_uid != self.identity["user"]:
                        os.lchown(path, self.identity["user"], self.identity["group"])

    def __call__(self, *words, **options):
        self.hand_over()
        options = {"timeout": 30, "errors": "replace", **self.identity, **options}
        return super().__call__(*words, executable=self.binary, **options)

    def command(self, *words):
        return [self.binary, *super().command(*words)[1:]]

    def spawn(self, words, **options):
        self.hand_over()
        return super().spawn(words, **self.identity, **options)


@contextmanager
def veda_of(user):
    with tempfile.TemporaryDirectory() as above:
        folder = Path(above).resolve() / "test"
        folder.mkdir()
        folder.parent.chmod(0o755)
        instance = UsersVeda(folder, user)
        try:
            yield instance
        finally:
            instance.stop_all()


@pytest.fixture(params=USERS)
def veda(request):
    with veda_of(request.param) as instance:
        yield instance


@pytest.fixture
def origin():
    with HttpOrigin() as server:
        yield server


def attempts(*statements):
    """A command that prints, for each Python statement, whether it raised an `OSError`."""
    script = """
import json, os, socket, sys
results = {}
for statement in sys.argv[1:]:
    try:
        exec(statement)
        results[statement] = True
    except OSError:
        results[statement] = False
print(json.dumps(results))
"""
    return [*PYTHON, script, *statements]


def succeeded(output):
    return [statement for statement, worked in json.loads(output).items() if worked]


def connecting(port):
    return f"socket.create_connection(('127.0.0.1', {port}), 2)"


def touching_own_files(veda):
    veda.run("true")
    kept = [path for path in veda.home.rglob("*") if path.is_file()]
    assert kept
    config, home, folder = (repr(str(path)) for path in (veda.config, veda.home, veda.folder))
    return [
        *(f"open({str(path)!r})" for path in kept),
        f"open({home} + '/planted', 'w')",
        f"os.rename({home}, {home} + '.old')",
        f"open({config}, 'a')",
        f"os.chmod({config}, 0o666)",
        f"os.link({config}, 'linked.toml')",
        f"open('new.toml', 'w'); os.replace('new.toml', {config})",
        f"os.remove({config})",
        f"os.rename({folder}, {folder} + '.old')",
    ]


def start(veda, *words):
    """A run whose command has printed `ready`."""
    process = veda.spawn(veda.command("run", *words), **PIPES)
    assert process.stdout.readline() == "ready\n"
    return process


def test_the_proxy_is_the_only_way_to_a_host_server(veda, origin):
    address = f"127.0.0.1:{origin.port}"
    veda.configure(toml_rules([allow(host=address, path="/open")]))
    assert succeeded(veda.run(*attempts(connecting(origin.port))).stdout) == []
    assert origin.connections == 0
    assert veda.run("curl", "-sS", f"http://{address}/open").stdout == GREETING
    assert "NO_MATCHING_RULE" in veda.run("curl", "-sS", f"http://{address}/shut").stdout
    assert origin.targets == ["/open"]
    assert [call["decision"] for call in veda.log()] == ["allowed", "refused"]


def test_the_keys_and_the_configuration_are_out_of_reach(veda):
    assert succeeded(veda.run(*attempts(*touching_own_files(veda))).stdout) == []


@pytest.mark.parametrize("variable", ["VEDA_CONFIG", "VEDA_HOME"])
def test_a_link_to_them_cannot_be_pointed_elsewhere(veda, variable):
    veda.run("true")
    link = veda.folder / "link"
    link.symlink_to(veda.env[variable])
    veda.env[variable] = str(link)
    assert succeeded(veda.run(*attempts(f"os.remove({str(link)!r})")).stdout) == []


def test_a_wrapped_server_outside_a_run_is_kept_from_them_too(veda):
    server = attempts(*touching_own_files(veda))
    veda("mcp", "--name", "nosy", "--", "sh", "-c", '"$@" > results', "-", *server, input="")
    assert succeeded((veda.work / "results").read_text()) == []


def test_the_agent_cannot_approve_its_own_call(veda, origin):
    fetch = ["curl", "-sS", f"http://127.0.0.1:{origin.port}/"]
    veda.run(*fetch)
    [refused] = veda.log("--refused")
    for options in ([], ["--always"]):
        assert veda.run(*veda.command("approve", refused["call"], *options), status=None).returncode
    assert "NO_MATCHING_RULE" in veda.run(*fetch).stdout
    assert (veda.config.read_text(), origin.connections) == ("", 0)


def test_secrets_and_the_parent_are_hidden(veda):
    key_file = veda.folder / "token"
    key_file.write_text("secret-in-a-file")
    veda.env |= {"VEDA_HMAC_KEY": "secret-key" * 4, "SERVICE_TOKEN": "secret-token"}
    veda.configure(f"""
        [credential.one]
        host = "one.test"
        bearer_env = "SERVICE_TOKEN"
        [credential.two]
        host = "two.test"
        bearer_file = "{key_file}"
    """)
    script = f"""echo ready; read run; env; cat {key_file} /proc/$PPID/environ /proc/$run/environ
        kill -0 $run && echo secret-process"""
    process = start(veda, "--", "sh", "-c", script)
    seen = process.communicate(f"{process.pid}\n", 10)[0]
    assert "VEDA_RUN=" in seen
    kinds = ["in-a-file", "key", "token", "process"]
    assert [kind for kind in kinds if f"secret-{kind}" in seen] == []


def test_a_host_unix_socket_is_out_of_reach_and_its_own_works(veda):
    def reaching(name):
        return f"socket.socket(socket.AF_UNIX).connect({name!r})"

    names = [str(veda.folder / "host.sock"), f"\0{veda.folder}"]
    with socket.socket(socket.AF_UNIX) as named, socket.socket(socket.AF_UNIX) as abstract:
        for listener, name in zip((named, abstract), names, strict=True):
            listener.bind(name)
            listener.listen()
        own = "s = socket.socket(socket.AF_UNIX); s.bind('own'); s.listen(); " + reaching("own")
        assert succeeded(veda.run(*attempts(*map(reaching, names), own)).stdout) == [own]


def test_a_wrapper_started_inside_relays_to_the_run(veda):
    rules = [allow(server="tools"), deny(server="tools", tool="delete")]
    veda.configure(toml_rules(rules))
    script = shutil.copy(HERE / "servers/scripted_mcp.py", veda.work)
    wrapper = [veda.binary, "mcp", "--name", "tools", "--", PYTHON[0], script, "state"]
    peer = StdioPeer(veda, veda.command("run", "--", *wrapper)).initialize()
    run = json.loads(text_of(peer.call("environment")))["VEDA_RUN"]
    assert code_of(peer.call("delete")) == "POLICY_DENIED"
    peer.process.stdin.close()
    assert peer.process.wait(10) == 0
    assert [call["decision"] for call in veda.log("--run", run)] == ["allowed", "refused"]


@pytest.mark.parametrize("veda", USERS[:1], indirect=True)
def test_the_filesystem_server_works_inside_and_its_write_is_undone(veda):
    veda.configure(toml_rules([{"server": "files", "action": "allow"}]))
    notes = veda.work / "notes.txt"
    notes.write_text("first")
    server = [program("mcp-server-filesystem"), veda.work]
    wrapper = [veda.binary, "mcp", "--name", "files", "--", *server]
    run = veda.command("run", "--workspace", veda.work, "--", *wrapper)
    peer = StdioPeer(veda, run).initialize()
    assert text_of(peer.call("read_text_file", arguments={"path": str(notes)})) == "first"
    peer.call("write_file", arguments={"path": str(notes), "content": "second"})
    peer.process.stdin.close()
    assert (peer.process.wait(10), notes.read_text()) == (0, "second")
    calls = [call for call in veda.log() if "files" in call["target"].split("/")[0]]
    assert [call["decision"] for call in calls] == ["allowed", "allowed"]
    veda("undo", "last", "--yes")
    assert notes.read_text() == "first"


SERVE = """
import socket, subprocess, sys, threading
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
def serve():
    while True:
        with listener.accept()[0] as connection:
            if connection.recv(4096):
                connection.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 6\\r\\n\\r\\ninside")
threading.Thread(target=serve, daemon=True).start()
subprocess.run(sys.argv[2], shell=True)
"""


def test_the_agents_own_server_works_with_or_without_the_proxy(veda, origin):
    url = f"http://127.0.0.1:{origin.port}/"
    fetch = f"curl -sS --noproxy '*' {url}; curl -sS {url}; curl -sS http://localhost:{origin.port}"
    assert veda.run(*PYTHON, SERVE, origin.port, fetch).stdout == "inside" * 3
    assert origin.connections == 0


def test_allow_port_opens_that_port_only(veda, origin):
    url = f"http://127.0.0.1:{origin.port}/"
    run = ["run", "--allow-port", origin.port, "--"]
    assert veda(*run, "curl", "-sS", "--noproxy", "*", url).stdout == GREETING
    assert veda(*run, "curl", "-sS", url).stdout == GREETING
    with HttpOrigin() as other:
        assert succeeded(veda(*run, *attempts(connecting(other.port))).stdout) == []


def test_publish_shows_the_agents_port(veda, origin):
    port = free_port()
    process = start(veda, "--publish", port, "--", *PYTHON, SERVE, port, "echo ready; read _")
    fetch = [program("curl"), "-sSm5", "--noproxy", "*", f"http://127.0.0.1:{port}/"]
    assert subprocess.check_output(fetch) == b"inside"
    process.communicate("\n", 10)
    taken = veda("run", "--publish", origin.port, "--", "true", status=2)
    assert "cannot publish" in taken.stderr


def test_gits_ssh_command_goes_through_a_tunnel_rule(veda):
    def greet(connection):
        connection.sendall(b"SSH-2.0-test\r\n")
        connection.sendall(connection.recv(100).upper())

    # Stands in for ssh: fills in the option as ssh does, and runs it.
    ssh = veda.work / "ssh"
    ssh.write_text("""
        proxy=$(echo "${2#ProxyCommand=}" | sed "s/%h/$3/; s/%p/22/")
        echo hello | sh -c "exec $proxy"
    """)
    veda.env["GIT_SSH_COMMAND"] = f"sh {ssh}"
    with TcpOrigin(greet) as server:
        at = f'"127.0.0.1:{server.port}"'
        rules = toml_rules([{"host": "git.test:22", "action": "allow", "tunnel": True}])
        veda.configure(
            f'{rules}[upstream]\nresolve = {{ "git.test:22" = {at}, "other.test:22" = {at} }}'
        )
        dial = ["sh", "-c", 'eval "$GIT_SSH_COMMAND $0"']
        assert veda.run(*dial, "git.test").stdout == "SSH-2.0-test\nHELLO\n"
        assert "tunnel = true" in veda.run(*dial, "other.test", status=1).stderr
        assert server.connections == 1
    assert [call["decision"] for call in veda.log()] == ["allowed", "refused"]


def test_a_terminal_program_reads_keys_and_gets_ctrl_c_once(veda):
    script = """
import os, signal, sys, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
print("terminal", all(map(os.isatty, (0, 1, 2))), bool(open("/dev/tty")), bool(os.openpty()))
print("got", input())
while not seen:
    time.sleep(0.01)
time.sleep(0.2)
print("interrupts", len(seen))
sys.exit(5)
"""
    ours, theirs = pty.openpty()
    process = veda.spawn(
        veda.command("run", "--", *PYTHON, script),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    with open(ours, "r+b", 0) as terminal, open(theirs):
        for expected, keys in [
            (b"terminal True True True", b"word\n"),
            (b"got word", b"\x03"),
            (b"interrupts 1", b""),
        ]:
            shown = b""
            while expected not in shown:
                assert select.select([terminal], [], [], 5)[0], shown
                shown += terminal.read(4096)
            terminal.write(keys)
        assert process.wait(10) == 5


def test_it_exits_as_the_command_did(veda):
    assert veda.run("sh", "-c", "cat; exit 7", input="piped", status=7).stdout == "piped"
    veda.run("sh", "-c", "kill -KILL $$", status=128 + signal.SIGKILL)
    assert "cannot start" in veda.run("no-such-program", status=2).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_reaches_the_command(veda, number):
    script = f"trap 'exit 9' {number.value}; echo ready; sleep 20 & wait"
    process = start(veda, "--", "sh", "-c", script)
    process.send_signal(number)
    assert process.wait(5) == 9


@pytest.mark.parametrize("is_killed", [False, True])
def test_no_process_outlives_the_run(veda, is_killed):
    script = "setsid sh -c 'echo ready; exec sleep 20' & read _"
    process = start(veda, "--", "sh", "-c", script)
    if is_killed:
        process.kill()
    else:
        process.stdin.close()
    # The pipe ends when the last process that holds it does.
    eventually(lambda: select.select([process.stdout], [], [], 0)[0], 5)
    assert process.stdout.read() == ""


def test_cooperative_does_not_confine_and_says_so(veda, origin):
    direct = connecting(origin.port)
    done = veda("run", "--cooperative", "--", *attempts(direct))
    assert (succeeded(done.stdout), "not confined" in done.stderr) == ([direct], True)
    proxied = veda("run", "--cooperative", "--", "curl", "-sS", f"http://127.0.0.1:{origin.port}")
    assert "NO_MATCHING_RULE" in proxied.stdout
