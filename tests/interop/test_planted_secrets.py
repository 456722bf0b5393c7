"""Secrets that pass through veda appear in no record, log, export or bundle."""

import json
from base64 import b64encode

import pytest
from governed import reply, table
from harness import program
from ledgers import ITEM, OWN_KEY, shared_books
from origin import DENIED_HOST, URL

PLACES = [
    *("bearer", "header", "cookie", "basic", "query", "refused query", "json", "nested json"),
    *("form", "refused body", "held body", "written body", "environment", "hmac key"),
    *("echoed bearer", "echoed query", "answer", "command line"),
]
SECRETS = {place: f"Zq{index:02}x7Lm4Vt9Rb2Kw8Nc5" for index, place in enumerate(PLACES)}
SECRETS |= {"own credential": OWN_KEY, "shaped": "ghp_" + "a1B2c3D4e5F6" * 3}
SECRETS["encoded basic"] = b64encode(f"ada:{SECRETS['basic']}".encode()).decode()


def calls(s):
    """Arguments for curl."""
    put = ["-X", "PUT", "--json"]
    return [
        [URL, "-H", f"Authorization: Bearer {s['bearer']}", "-H", f"X-Api-Key: {s['header']}"],
        [f"{URL}/?api_key={s['query']}", "-b", f"session={s['cookie']}", "-u", f"ada:{s['basic']}"],
        [f"https://{DENIED_HOST}/?access_token={s['refused query']}"],
        [f"{URL}/post", "--json", json.dumps({"password": s["json"], "note": "plain-note"})],
        [f"{URL}/post", "--json", json.dumps({"a": [{"client_secret": s["nested json"]}]})],
        [f"{URL}/post", "--json", json.dumps({"note": f"use {s['shaped']} today"})],
        [f"{URL}/post", "-d", f"token={s['form']}"],
        [f"{URL}/nowhere", "--json", json.dumps({"password": s["refused body"]})],
        [f"{URL}/held", "--json", json.dumps({"password": s["held body"]})],
        [
            f"{URL}{ITEM}?api_key={s['echoed query']}",
            *["-H", f"Authorization: Bearer {s['echoed bearer']}"],
            *[*put, json.dumps({"id": 1, "title": "second", "password": s["written body"]})],
        ],
    ]


@pytest.fixture(scope="module")
def written(tmp_path_factory, pki):
    """All that veda printed or kept, by where."""
    with shared_books(tmp_path_factory, pki) as books:
        veda, heard = books.veda, []

        def echo(exchange):
            body = b"".join(exchange.blocks())
            if exchange.command == "PUT":
                books.item = json.loads(body)
                heard.append(f"{exchange.path} {exchange.headers['Authorization']}")
            said = f"{heard} {exchange.headers['Authorization']}"
            reply(exchange, 200, books.item | {"debug": said, "api_token": SECRETS["answer"]})

        books.origin.routes["/api"] = echo
        # A body is kept only where a rule has made veda read it.
        reads_bodies = table("rule", path="/post", when="has(args.never)", action="deny")
        books.configure(reads_bodies + table("rule", program="echo", action="allow"))
        veda.env |= {"API_TOKEN": SECRETS["environment"], "VEDA_HMAC_KEY": SECRETS["hmac key"] * 2}
        curls = ("".join(f"{word}\n" for word in words) for words in calls(SECRETS))
        script = 'for f in call*; do xargs -d "\\n" -a "$f" "$0" -s -o /dev/null; done'
        for index, words in enumerate(curls):
            (veda.work / f"call{index}").write_text(words)
        texts = {"run": veda.run("sh", "-c", script, program("curl")).stderr}
        [run] = {call["run"] for call in veda.log()}
        assert len(veda.log()) == len(calls(SECRETS)) and heard
        texts["exec"] = veda("exec", f"echo --password={SECRETS['command line']}").stderr
        commands = [["log"], ["log", "--json"], ["status"], ["support"], ["show", run]]
        commands += [["show", call["call"], "--json"] for call in veda.log()]
        commands += [["ledger", "export", "--format", f] for f in ("jsonl", "ocsf", "csv", "otlp")]
        commands += [["ledger", "bundle", *words] for words in ([run], [run, "--hmac"], ["last"])]
        for words in commands:
            done = veda(*words)
            texts[" ".join(words)] = done.stdout + done.stderr
        # Checkpoints keep exactly what an undo must put back, so they are left out.
        for pattern in ("ledger/*/*", "details/*", "heads/*", "index.sqlite*"):
            for file in books.home.glob(pattern):
                texts[str(file.relative_to(books.home))] = file.read_text("latin-1")
        bundle = texts[f"ledger bundle {run}"]
        assert "plain-note" in bundle and '"evidence"' in bundle
        texts["store"] = "".join(f.read_text("latin-1") for f in books.home.glob("store.sqlite*"))
        return texts


@pytest.mark.parametrize("place", SECRETS)
def test_a_secret_is_in_no_record_log_export_or_bundle(written, place):
    holders = [name for name, text in written.items() if SECRETS[place] in text]
    is_needed_for_undo = place in ("written body", "answer")
    assert [name for name in holders if not (name == "store" and is_needed_for_undo)] == []
