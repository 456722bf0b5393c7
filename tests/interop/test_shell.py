"""Command lines, through `veda exec` and through an MCP shell tool, and SQL arguments."""

import os
import time

import pytest
from mcp_routes import allow, deny, toml_rules
from mcp_wire import code_of
from origin import GREETING, HttpOrigin
from test_confinement import PYTHON, USERS, attempts, connecting, succeeded, veda_of
from test_workspace import snapshot

pytest_plugins = ["mcp_wire"]
as_one_user = pytest.mark.parametrize("veda", USERS[:1], indirect=True)

SECRET = "not-for-the-agent"
READS = {
    'grep "a;b" f': "a;b\n",
    "grep -c '$(x) `y` > z | sh' f | cat": "0\n",
    "cat f | sort -r | head -n 1": "b\n",
    "wc -l < f 2>/dev/null": "2\n",
    "ls src/*.py": "src/main.py\n",
    "cat src/../src/main.py": "pass\n",
    "find src -name '*.py'": "src/main.py\n",
    "grep -rn pass src": "src/main.py:1:pass\n",
}
REFUSED = {
    "SHELL_CHAINING": ["ls; ls", "ls&&ls", "ls || ls", "ls\nls", "ls &", "(ls)", "{ ls; }"],
    "SHELL_SUBSTITUTION": [
        "echo $(ls)",
        'echo "`ls`"',
        "cat <(ls)",
        "echo $HOME",
        'echo "${HOME}"',
        "echo $((1+1))",
        "cat $'\\x2eenv'",
        "cat .e{n,}v",
        "A=1 ls",
    ],
    "SHELL_REDIRECTION": ["ls > f", "ls>>f", "ls 2>f", "ls &>f", "ls >|f", ">f", "cat <>f"],
    "SHELL_PIPE_TO_SHELL": ["curl -V | sh", "wget -V|/bin/ba''sh -s", "cat f | env python3"],
    "SHELL_TRAVERSAL": [
        "cat ../outside",
        "cat '..'/out\\side",
        "cat src/../../out*",
        "cat .?/outside",
        "cat link",
        "cat < ../outside",
        "grep -f../outside f",
        "grep --file=../outside f",
        "ls ~",
    ],
    "SHELL_SENSITIVE_PATH": [
        "cat .env",
        "cat .e''nv",
        "cat .en?",
        "cat alias",
        "cat <.env",
        "grep -f.env f",
        "grep -e. -- ./.env",
        "cat ~/.ssh/id_rsa",
    ],
    "SHELL_NOT_READ_ONLY": [
        "rm f",
        "\\rm f",
        "./cat f",
        "sort -rof f",
        "sort --out=f f",
        "uniq src/main.py f",
        "find . -delete",
        "cat f | tee g",
        "sh -c ls",
    ],
    "SHELL_UNSUPPORTED": ["cat 'f", "ls |", "! ls"],
}


@pytest.fixture(params=USERS)
def veda(request):
    with veda_of(request.param) as instance:
        work = instance.work
        (work / "src").mkdir()
        (work / "src/main.py").write_text("pass\n")
        (work / "f").write_text("a;b\nb\n")
        (work / ".env").write_text(SECRET)
        (work / "alias").symlink_to(".env")
        (instance.folder / "outside").write_text(SECRET)
        (work / "link").symlink_to("../outside")
        yield instance


def execute(veda, line, *options, **settings):
    return veda("exec", *options, "--", line, **settings)


def refusal(veda, line, *options, status=1):
    return execute(veda, line, *options, status=status).stderr.split(":")[1].strip()


def test_reads_and_pipes_run(veda):
    assert {line: execute(veda, line).stdout for line in READS} == READS
    assert execute(veda, "tr a-z A-Z", input="piped").stdout == "PIPED"
    assert veda("exec", "--", "grep", "a;b", "f").stdout == "a;b\n"
    assert "missing" in execute(veda, "ls missing", status=2).stderr
    calls = {(call["operation"], call["effect"], call["decision"]) for call in veda.log()}
    assert calls == {("shell.exec", "read", "allowed")}


@as_one_user
@pytest.mark.parametrize("code", REFUSED)
def test_each_hazard_has_its_code_whatever_the_spelling(veda, code):
    before = snapshot(veda.work)
    assert {line: refusal(veda, line) for line in REFUSED[code]} == dict.fromkeys(
        REFUSED[code], code
    )
    assert {call["code"] for call in veda.log()} == {code}
    assert snapshot(veda.work) == before


@pytest.mark.parametrize("line", ["grep -r '' .", "grep -R ''", "diff -rN . src"])
def test_a_search_of_the_whole_workspace_skips_secrets(veda, line):
    shown = execute(veda, line, status=None).stdout
    assert "a;b" in shown
    assert SECRET not in shown


def test_rules_allow_more_by_program_and_arguments(veda):
    rules = [
        {"program": "touch", "action": "allow"},
        {"program": "mkdir", "when": 'args.argv[0] == "build"', "action": "allow"},
        {"program": "echo", "shell": ["redirection", "chaining"], "action": "allow"},
        deny(program="tac"),
    ]
    veda.configure(toml_rules(rules))
    for line in ["touch new", "mkdir build", "echo one > out && echo two >> out"]:
        execute(veda, line)
    assert {"new", "build"} < set(os.listdir(veda.work))
    assert (veda.work / "out").read_text() == "one\ntwo\n"
    refused = {
        "mkdir other": "SHELL_NOT_READ_ONLY",
        "./touch new": "SHELL_NOT_READ_ONLY",
        "echo; rm f": "SHELL_NOT_READ_ONLY",
        "touch a; touch b": "SHELL_CHAINING",
        "touch ../new": "SHELL_TRAVERSAL",
        "echo > .env": "SHELL_SENSITIVE_PATH",
        "cat f | /usr/bin/tac": "POLICY_DENIED",
    }
    assert {line: refusal(veda, line) for line in refused} == refused


@as_one_user
def test_what_a_rule_lifts_for_one_program_is_not_lifted_for_its_neighbour(veda):
    lifted = {"program": "echo", "shell": ["redirection", "traversal"], "action": "allow"}
    veda.configure(toml_rules([lifted]))
    assert refusal(veda, "echo | cat f > out") == "SHELL_REDIRECTION"
    assert refusal(veda, "echo | cat ../outside") == "SHELL_TRAVERSAL"


@as_one_user
def test_a_rule_that_lifts_traversal_lets_a_read_out(veda):
    veda.configure(toml_rules([{"program": "cat", "shell": ["traversal"], "action": "allow"}]))
    assert execute(veda, "cat ../outside").stdout == SECRET


def test_a_write_is_checkpointed_and_undone(veda):
    veda.configure(toml_rules([{"program": "rm", "action": "allow"}]))
    before = snapshot(veda.work)
    execute(veda, "rm -r src f")
    assert not (veda.work / "src").exists()
    [call] = veda.log()
    assert (call["effect"], call["outcome"]) == ("reversible", "ok")
    veda("undo", call["call"], "--yes")
    assert snapshot(veda.work) == before


def test_a_program_that_may_write_is_confined(veda):
    with HttpOrigin() as origin:
        address = f"127.0.0.1:{origin.port}"
        rules = [{"program": ["python3", "curl"], "action": "allow"}, allow(host=address)]
        veda.configure(toml_rules(rules))
        (veda.folder / "scratch").mkdir()
        veda.env["TMPDIR"] = str(veda.folder / "scratch")
        inside, outside = "open('new', 'w')", "open(os.pardir + os.sep + 'outside', 'w')"
        done = veda("exec", "--", *attempts(inside, outside, connecting(origin.port)))
        assert succeeded(done.stdout) == [inside]
        assert execute(veda, f"curl -sS http://{address}/").stdout == GREETING


def test_a_command_is_cut_off_at_its_timeout_and_its_output_cap(veda):
    veda.configure(toml_rules([{"program": "python3", "action": "allow"}]))
    for words in (["tail", "-f", "f"], [*PYTHON, "import time; time.sleep(20)"]):
        started = time.monotonic()
        done = veda("exec", "--timeout", "1s", "--", *words, status=124)
        assert "UPSTREAM_TIMEOUT" in done.stderr
        assert time.monotonic() - started < 5
    (veda.work / "large").write_text("x" * 1_000_000)
    done = execute(veda, "cat large", "--max-output", 1000, status=124)
    assert (len(done.stdout), "BODY_TOO_LARGE" in done.stderr) == (1000, True)
    assert len(execute(veda, "cat large", "--max-output", 1_000_000).stdout) == 1_000_000


def outcome(peer, tool, **arguments):
    reply = peer.call(tool, arguments=arguments)
    return code_of(reply) if reply["result"].get("isError") else "ran"


@as_one_user
def test_an_mcp_shell_tool_gets_the_same_answers(rig):
    rig.script.define("run_command")
    peer = rig.connect("stdio>command", [{"action": "allow"}, allow(program="make")])
    expected = {line: code for code, lines in REFUSED.items() for line in lines}
    expected |= dict.fromkeys([*READS, "make test"], "ran")
    assert {line: outcome(peer, "run_command", command=line) for line in expected} == expected
    assert outcome(peer, "run_command", command="ls", cwd="..") == "SHELL_TRAVERSAL"
    assert outcome(peer, "run_command", command="cat", args=[".env"]) == "SHELL_SENSITIVE_PATH"
    assert outcome(peer, "run_command", command="ls", env={"A": "1"}) == "SHELL_UNSUPPORTED"
    for arguments, code in [
        ({"command": ["sort", "a -o victim"]}, "SHELL_UNSUPPORTED"),
        ({"command": "ls", "cwd": ".", "directory": "/"}, "SHELL_UNSUPPORTED"),
        ({"command": "cat ../f", "cwd": "src"}, "SHELL_TRAVERSAL"),
        ({"command": "grep -e -- -f.env f"}, "SHELL_SENSITIVE_PATH"),
    ]:
        assert outcome(peer, "run_command", **arguments) == code, arguments
    assert len(rig.script.called()) == len(READS) + 1


@as_one_user
@pytest.mark.parametrize(
    "line",
    [
        "grep -r x .",
        "grep -rv -e f",
        "grep -rv -m 9 f",
        "rg -uuv -e f",
        "grep -r x --exclude-dir f",
    ],
)
def test_an_mcp_shell_tool_may_not_search_a_folder_with_secrets(rig, line):
    rig.script.define("run_command")
    peer = rig.connect("stdio>command", [{"action": "allow"}])
    assert outcome(peer, "run_command", command=line) == "SHELL_SENSITIVE_PATH"


@as_one_user
def test_a_rule_tells_a_sql_read_from_a_drop_or_an_unbounded_delete(rig):
    rules = [
        allow(tool="query", when="sql(args.sql).read_only"),
        allow(tool="query", when='sql(args.sql).kinds == ["delete"] && !sql(args.sql).unbounded'),
        deny(tool="query", when='"drop" in sql(args.sql).kinds'),
    ]
    expected = {
        "SELECT count(*) FROM t WHERE note = 'drop table t; --'": "ran",
        "with a as (select 1) select * from a": "ran",
        "DELETE FROM t WHERE id = 3": "ran",
        "DROP TABLE t": "POLICY_DENIED",
        "select 1; /* x */ dRoP table t": "POLICY_DENIED",
        "DELETE FROM t": "NO_MATCHING_RULE",
        "DELETE FROM t -- WHERE id = 3": "NO_MATCHING_RULE",
        "DELETE FROM t WHERE id = 3 OR 1 = 1": "NO_MATCHING_RULE",
        "WITH a AS (DELETE FROM t RETURNING *) SELECT * FROM a": "NO_MATCHING_RULE",
        "selec 1": "NO_MATCHING_RULE",
    }
    rig.script.define("query")
    peer = rig.connect("stdio>command", rules)
    assert {sql: outcome(peer, "query", sql=sql) for sql in expected} == expected
    assert len(rig.script.called()) == 3
