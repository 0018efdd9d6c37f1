"""The manual names only pages, files, commands, options and functions that exist."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

import wsi_ipf
from wsi_ipf.cli import app

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
INDEX = ROOT / "docs/README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))
TEXTS = {page: page.read_text("utf-8") for page in (README, ROOT / "CHANGELOG.md", *PAGES)}
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
PROGRAM = get_command(app)


def links_in(page):
    """Return the (path, anchor) of each relative link in a page."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", TEXTS[page]))


def files_linked_from(page):
    return {(page.parent / path).resolve() for path, _ in links_in(page)}


def anchors_of(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", TEXTS[page]), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def code_in(page):
    """Return each line of a code block without its comment, and each span of inline code."""
    blocks = "\n".join(FENCED.findall(TEXTS[page])).replace("\\\n", " ")
    spans = re.findall(r"`([^`]+)`", FENCED.sub("", TEXTS[page]))
    return [line.partition(" #")[0] for line in blocks.splitlines()] + spans


def options_of(command):
    """Return the options of a command and of all its subcommands."""
    own = {name for option in command.params for name in (*option.opts, *option.secondary_opts)}
    return own.union(["--help"], *map(options_of, getattr(command, "commands", {}).values()))


def unknown_in(words):
    """Return the subcommands and options that do not exist, given the words that follow `wsi-ipf`."""
    command, rest = PROGRAM, [word.replace("METHOD", "texture") for word in words]
    while rest and hasattr(command, "commands") and not rest[0].startswith("-"):
        if rest[0] not in command.commands:
            return {rest[0]}
        command = command.commands[rest.pop(0)]
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(rest))) - options_of(command)


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in TEXTS:
        for path, anchor in links_in(page):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert not broken


def test_the_index_lists_every_page():
    unlisted = set(PAGES) - {INDEX} - files_linked_from(INDEX)
    assert not unlisted


def test_the_readme_links_to_the_index():
    assert INDEX in files_linked_from(README)


def test_an_unknown_option_or_command_is_noticed():
    assert unknown_in(["gan", "train", "store", "--folds", "3"]) == {"--folds"}
    assert unknown_in(["gan", "trian"]) == {"trian"}


def test_command_lines_name_commands_and_options_that_exist():
    unknown = []
    for page in TEXTS:
        for code in code_in(page):
            words = code.split()
            if words[:1] == ["wsi-ipf"]:
                unknown += [f"{page.relative_to(ROOT)}: {word} in {code}" for word in unknown_in(words[1:])]
            elif re.match(r"(\w+ )*--[a-z]", code) and words[0] in PROGRAM.commands:
                unknown += [f"{page.relative_to(ROOT)}: {word} in {code}" for word in unknown_in(words)]
            elif re.match(r"--[a-z]", code) and words[0] not in options_of(PROGRAM):
                unknown.append(f"{page.relative_to(ROOT)}: {code}")
    assert not unknown


@pytest.mark.slow
def test_the_files_and_functions_that_it_names_exist():
    text = "\n".join(TEXTS.values())
    files = set(re.findall(r"(?<![\w/])(?:benchmarks|tests|wsi_ipf|gan|classify)/[\w/-]+\.(?:py|toml|zip)", text))
    functions = set(re.findall(r"\bwsi_ipf\.(\w+)", text))
    assert files
    assert functions
    assert [file for file in files if "MODEL" not in file and not (ROOT / file).exists()] == []
    assert functions <= set(wsi_ipf.__all__)
