"""What an auditor can prove of a ledger with the public key alone."""

import json
import shutil

import pytest
from harness import eventually
from ledgers import findings, open_head, root, shared_books

pytest_plugins = ["ledgers"]


@pytest.fixture(scope="module")
def written(tmp_path_factory, pki):
    with shared_books(tmp_path_factory, pki) as books:
        for count in (1, 4, 2):
            books.read(*["/page"] * count)
        books.public, books.heads = books.key(), books.keep_heads()
        shutil.copytree(books.home, books.veda.folder / "pristine")
        yield books


@pytest.fixture
def copy(written):
    shutil.rmtree(written.home)
    shutil.copytree(written.veda.folder / "pristine", written.home)
    return written


def remove(books, stream):
    shutil.rmtree(books.file(stream).parent)
    (books.home / "heads" / stream).unlink()


def test_tree_heads_are_c2sp_checkpoints_over_the_exact_lines(copy):
    vector = ",00,10,2021,3031,40414243,5051525354555657,606162636465666768696a6b6c6d6e6f"
    assert root([*map(bytes.fromhex, vector.split(","))]).hex().startswith("5dc9da79a70659a9")
    heads = [*map(json.loads, copy.veda("ledger", "heads", "--json").stdout.splitlines())]
    assert [head["subject"] for head in heads] == copy.streams()
    for head in heads:
        lines = copy.lines(head["subject"])
        expected = (f"veda/stream/{head['subject']}", len(lines), root(lines), [])
        assert open_head(head["note"], copy.public) == expected


def test_an_untouched_ledger_is_intact_without_any_secret(copy):
    shutil.rmtree(copy.home / "keys")
    report = copy.audit(copy.home, copy.public, "--heads", copy.heads)
    assert (report["status"], report["unproven"]) == ("intact", 0)
    assert report["records"] == sum(len(copy.lines(stream)) for stream in copy.streams())
    assert copy.verify(f"--public-key={copy.public}") == report
    assert not (copy.home / "keys").exists()


def test_an_edit_of_any_line_is_named(copy):
    stream = copy.streams()[1]
    lines = copy.lines(stream)
    for index, line in enumerate(lines):
        edited = line.replace(b'"agent_name":"', b'"agent_name":"x')
        copy.rewrite(stream, [*lines[:index], edited, *lines[index + 1 :]])
        assert findings(copy.audit(copy.home, copy.public, status=1)) == {stream: index + 1}


@pytest.mark.parametrize(
    "change, line",
    [
        (lambda lines: [*lines[:3], lines[4], lines[3], *lines[5:]], 4),
        (lambda lines: lines[:3] + lines[4:], 4),
        (lambda lines: lines[:4] + lines[3:], 5),
        (lambda lines: lines[:5], 6),
        (lambda lines: lines[1:], 1),
        (lambda lines: [], 1),
        (lambda lines: [*lines[:2], b"\xff\x00", *lines[2:]], 3),
    ],
    ids=["reordered", "removed", "repeated", "cut tail", "cut head", "emptied", "rubbish"],
)
def test_a_change_is_named_by_stream_and_line(copy, change, line):
    stream = copy.streams()[1]
    copy.rewrite(stream, change(copy.lines(stream)))
    assert findings(copy.audit(copy.home, copy.public, status=1)) == {stream: line}
    assert f"{stream}/spans.jsonl:{line}:" in copy.veda("ledger", "verify", status=1).stdout


def test_a_stream_that_vanished_with_its_head_is_named_by_the_next(copy):
    stream = copy.streams()[1]
    remove(copy, stream)
    assert findings(copy.audit(copy.home, copy.public, status=1)) == {stream: 1}


@pytest.mark.parametrize("kept", [0, 3])
def test_a_stream_that_another_follows_cannot_pass_as_never_signed(copy, kept):
    stream = copy.streams()[1]
    copy.rewrite(stream, copy.lines(stream)[:kept])
    (copy.home / "heads" / stream).unlink()
    (copy.home / "open-streams" / stream).touch()
    assert list(findings(copy.audit(copy.home, copy.public, status=1))) == [stream]


def test_the_newest_stream_is_missed_by_the_store_and_by_heads_kept_elsewhere(copy):
    stream = copy.streams()[-1]
    remove(copy, stream)
    assert findings(copy.verify(f"--public-key={copy.public}", status=1)) == {stream: 1}
    report = copy.audit(copy.home, copy.public, "--heads", copy.heads, status=1)
    assert findings(report) == {stream: 1}


def test_a_cut_tail_dressed_as_a_crash_is_caught_and_never_signed_anew(copy):
    stream = copy.streams()[-1]
    copy.rewrite(stream, copy.lines(stream)[:3])
    (copy.home / "heads" / stream).unlink()
    (copy.home / "open-streams" / stream).touch()
    report = copy.audit(copy.home, copy.public, "--heads", copy.heads, status=1)
    assert findings(report) == {stream: 4}
    copy.veda("ledger", "prune", "--before", "0s", "--yes")
    assert findings(copy.verify(status=1)) == {stream: 4}


def test_another_key_and_a_changed_head_prove_nothing(copy, veda):
    copy.audit(copy.home, veda.json("status")["public_key"], status=1)
    stream = copy.streams()[0]
    head = copy.home / "heads" / stream
    head.write_text(head.read_text().replace(f"\n{len(copy.lines(stream))}\n", "\n2\n"))
    assert list(findings(copy.audit(copy.home, copy.public, status=1))) == [stream]


def test_a_wrong_place_or_file_of_heads_is_a_usage_error(copy):
    words = ["ledger", "verify", f"--public-key={copy.public}"]
    assert "no ledger" in copy.veda(*words, copy.veda.work, status=2).stderr
    assert "tree heads" in copy.veda(*words, "--heads", copy.veda.config, status=2).stderr


def test_a_live_stream_is_open_and_its_early_head_holds_later(books):
    with books.agent() as http:
        http.get("/page")
        key = books.key()
        eventually(lambda: books.audit(books.home, key)["unproven"] == 0)
        report, heads = books.audit(books.home, key), books.keep_heads()
        assert (report["status"], report["streams"][0]["live"]) == ("open", True)
        http.get("/page")
    assert books.audit(books.home, key, "--heads", heads)["status"] == "intact"


def test_status_prints_the_public_key_alone(copy):
    key = copy.veda.folder / "veda.pem"
    key.write_text(copy.veda("status", "--public-key").stdout)
    assert key.read_text() == copy.public
    copy.audit(copy.home, key)


@pytest.mark.parametrize("command", ["halt", "resume", "ledger verify"])
def test_a_mistyped_home_is_no_success(veda, command):
    typo = veda.folder / "veda-hmoe"
    assert "there is no" in veda("--home", typo, *command.split(), status=2).stderr
    veda(*command.split(), env=veda.env | {"VEDA_HOME": str(typo)}, status=2)


def test_verifying_a_mistyped_home_does_not_make_it_one_to_halt(veda):
    typo = veda.folder / "veda-hmoe"
    veda("--home", typo, "ledger", "verify", status=2)
    veda("--home", typo, "halt", status=2)
