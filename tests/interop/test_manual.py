"""The manual against the binary and the source. test_config_schema.py loads its TOML examples."""

import json
import re
import shlex
import subprocess
from functools import cache

from harness import BINARY, HERE

ROOT = HERE.parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob(".github/*.md"), *ROOT.glob("docs/**/*.md")])
SCHEMA = json.loads((ROOT / "proxy/src/config/schema.json").read_text())
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
# commands.md gives these once, and not in each row.
COMMON = {"--help", "--json", "--config", "--home"}
CARRYING = {"--agent", "--observe"}


def read(name):
    return (ROOT / name).read_text()


def prose(page):
    return FENCE.sub("", page.read_text())


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def rows(text, heading):
    """The cells of each row, in every table whose first heading matches."""
    for table in re.findall(rf"^\| {heading} \|.*\n\|[-|]+\n((?:\|.*\n)+)", text, re.M):
        for line in table.splitlines():
            yield [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]


@cache
def source():
    folders = ("certs", "policies", "proxy", "verifiers")
    files = [file for name in folders for file in (ROOT / name).glob("**/src/**/*.rs")]
    return "".join(file.read_text() for file in files if file.name != "tests.rs")


@cache
def usage(*command):
    return subprocess.check_output([BINARY, *command, "--help"], text=True)


def subcommands(*command):
    listing = usage(*command).partition("\nCommands:\n")[2].partition("\n\n")[0]
    return set(re.findall(r"^  (\S+)", listing, re.M)) - {"help"}


def commands(*parent):
    if not subcommands(*parent):
        yield parent
    for name in subcommands(*parent):
        yield from commands(*parent, name)


def flags(*command):
    return set(re.findall(r"^  (?:-\w, |    )(--[a-z-]+)", usage(*command), re.M))


def command_in(words):
    command = ()
    for word in words:
        if word in subcommands(*command):
            command += (word,)
    return command


@cache
def documented_commands():
    """What each command has in the tables of commands.md."""
    found = {}
    for section in read("docs/commands.md").split("\n## "):
        shared = sorted(CARRYING) if section.startswith("Carrying calls") else []
        for names, _, options in rows(section, "Command"):
            for name in spans(names):
                command = tuple(re.match(r"[a-z]+(?: [a-z]+)?", name)[0].split())
                found.setdefault(command, []).extend([name, options, *shared])
    return found


def test_the_reference_has_every_command_and_no_other():
    assert set(documented_commands()) == set(commands())


def test_the_reference_has_every_flag_and_no_other():
    wrong = {}
    for command in set(documented_commands()) & set(commands()):
        written = set(FLAG.findall(" ".join(documented_commands()[command])))
        if difference := (written ^ flags(*command)) - COMMON:
            wrong[command] = difference
    assert not wrong


def test_the_defaults_in_the_reference_are_the_binarys():
    defaults = [
        (command, flag, value)
        for command, texts in documented_commands().items()
        for flag, value in re.findall(r"`(--[a-z-]+) \w+` \(`([^`]+)`\)", " ".join(texts))
    ]
    assert defaults
    for command, flag, value in defaults:
        entry = re.search(rf"{flag} <(?:(?! --\w).)*", " ".join(usage(*command).split()))
        assert f"[default: {value}]" in entry[0], (command, flag)


def command_lines(page):
    """The words after each `veda` in a page's shell examples and code spans, up to any `--`."""
    blocks = [text for language, text in FENCE.findall(page.read_text()) if language == "sh"]
    lines = [line for text in blocks for line in text.replace("\\\n", " ").splitlines()]
    for line in lines + [" ".join(span.split()) for span in spans(prose(page).replace("\\|", "|"))]:
        for rest in re.findall(r"(?:^|[(|;&] *)veda ((?:'[^']*'|\"[^\"]*\"|[^'\"|;&)#])+)", line):
            words = shlex.split(rest)
            yield words[: words.index("--")] if "--" in words else words


def test_every_command_line_uses_real_commands_and_flags():
    lines = [(page.name, words) for page in PAGES for words in command_lines(page) if words]
    assert lines
    for page, words in lines:
        command = command_in(words)
        if subcommands(*command):
            assert all(word.startswith("-") for word in words[len(command) :]), (page, words)
        used = {word.partition("=")[0] for word in words if FLAG.match(word)}
        assert used <= flags(*command), (page, words)


def variants(file, name):
    body = re.search(rf"enum {name} \{{\n(.*?)^\}}", read(file), re.M | re.S)[1]
    names = re.findall(r"^    (\w+),$", body, re.M)
    return {re.sub(r"(?<=.)([A-Z])", r"_\1", name).upper() for name in names}


def test_the_reference_has_every_code_and_no_other():
    page = read("docs/codes.md")
    refusals = variants("proxy/src/refusal.rs", "Code")
    hazards = {f"SHELL_{name}" for name in variants("policies/src/shell/mod.rs", "Hazard")}
    assert {code for row in rows(page, "Code") for code in spans(row[0])} == refusals | hazards
    faults = variants("proxy/handoff/src/presented.rs", "Code")
    assert {code for row in rows(page, "Concerns") for code in spans(row[1])} == faults


def test_the_reference_has_every_variable_and_no_other():
    table = rows(read("docs/commands.md"), "Name")
    written = {name for row in table for name in spans(row[0]) if name.startswith("VEDA_")}
    numbered = {f"{stem}N" for stem in re.findall(r"(VEDA_[A-Z_]+_)\{", source())}
    assert written == set(re.findall(r'"(VEDA_[A-Z_]+)"', source())) | numbered


def sections(node=SCHEMA, path=""):
    """The keys of each table of the configuration, by its name."""
    yield path, set(node["properties"])
    for key, member in node["properties"].items():
        for inner in (member, member.get("items"), member.get("additionalProperties")):
            if isinstance(inner, dict) and "properties" in inner:
                yield from sections(inner, key)


def test_every_configuration_key_is_in_the_manual():
    texts = [page.read_text() for page in PAGES if page.parent.name == "docs"]
    for section, keys in sections():
        # A section's keys count only on a page that names the section.
        pages = [text for text in texts if not section or re.search(rf"[\[`]{section}\b", text)]
        # Each `_env` key has a `_file` twin, which the manual says once.
        for key in keys - {key.replace("_env", "_file") for key in keys if "_env" in key}:
            mention = re.compile(rf"[`\[]{key}\b|\b{key} = ")
            assert any(map(mention.search, pages)), (section, key)


def test_the_tables_of_keys_have_only_real_ones():
    manual = "\n".join(page.read_text() for page in PAGES)
    listed = {
        (section, span.split()[0])
        for section, _ in sections()
        for row in rows(manual, rf"`\[+{section}(?:\.NAME)?\]+` key")
        for span in spans(row[0])
    }
    assert listed
    assert listed <= {(section, key) for section, keys in sections() for key in keys}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s:]+)\)", re.sub(r"`[^`]+`", "", prose(page))):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def test_every_link_leads_somewhere():
    broken = [
        (page.name, file.name, anchor)
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_links_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {file for file, _ in links(readme)} == {readme}


def test_bash_completes_a_command(veda):
    ask = 'COMP_WORDS=(veda appr); COMP_CWORD=1; _veda veda appr veda; echo "${COMPREPLY[@]}"'
    script = veda("completions", "bash").stdout + ask
    assert subprocess.check_output(["bash"], input=script, text=True) == "approve\n"


def test_man_writes_a_page_for_each_command(veda):
    veda("man", "--to", "pages")
    assert ".TH veda 1" in veda("man").stdout
    assert "public\\-key" in (veda.work / "pages/veda-ledger-verify.1").read_text()
