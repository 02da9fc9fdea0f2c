import os
import re
import tomllib
from argparse import _SubParsersAction

import pytest

from commonweight.cli.parser import build_parser
from commonweight.coordinator.config import settings
from tests.manual.pages import PAGES, ROOT, blocks, commands, links, listings


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings_that_exist(page):
    broken = []
    for link in links(page):
        if not link.startswith(("http://", "https://")):
            name, _, anchor = link.partition("#")
            target = os.path.normpath(os.path.join(os.path.dirname(page), name)) if name else page
            if not (ROOT / target).exists() or (anchor and anchor not in dict(blocks(target))):
                broken.append(link)
    assert not broken


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    folders = "|".join(path.name for parent in (ROOT, ROOT / "commonweight") for path in parent.glob("[a-z]*/"))
    named = re.findall(rf"(?<![\w/.-])((?:{folders})/[\w/-]+\.py)", (ROOT / page).read_text())
    assert not [name for name in named if not (ROOT / name).exists() and not (ROOT / "commonweight" / name).exists()]


@pytest.mark.parametrize("page", PAGES)
def test_listings_hold_commands_that_the_parser_takes(page):
    for arguments in commands(page):
        build_parser().parse_args(arguments)


@pytest.mark.parametrize("page", PAGES)
def test_toml_listings_hold_only_settings_that_exist(page):
    known = dict(settings())
    for listing in listings(page, "toml"):
        assert not [key for key in _keys(tomllib.loads(listing), known) if key not in known]


def test_the_readme_leads_to_every_page():
    linked = {link.partition("#")[0] for link in links("README.md")}
    assert {page for page in PAGES if page.startswith("docs/")} <= linked


def test_every_command_and_flag_is_promised_to_keep_working():
    promised = [token.content for _, token in blocks("docs/compatibility.md") if token.type == "inline"]
    missing = []
    for name, flags in _commands(build_parser()):
        usage = " ".join(cell for cell in promised if re.search(rf"`{name}[ `]", cell))
        listed = {*re.findall(r"(?<![\w-])--?[\w-]+", usage), "-h", "--help", "--json"}
        missing += [f"{name}: {flag}" for flag in flags if flag not in listed] if usage else [name]
    assert not missing


def _keys(table, known, prefix=""):
    """By dotted name. What a setting itself holds is its value, even if that is a table."""
    for key, value in table.items():
        inner = value if isinstance(value, list) else [value]
        if prefix + key not in known and any(inner) and all(isinstance(each, dict) for each in inner):
            for each in inner:
                yield from _keys(each, known, f"{prefix}{key}.")
        else:
            yield prefix + key


def _commands(parser, *words):
    groups = [action for action in parser._actions if isinstance(action, _SubParsersAction)]
    if not groups:
        yield " ".join(words), [flag for action in parser._actions for flag in action.option_strings]
    for group in groups:
        for name, child in group.choices.items():
            yield from _commands(child, *words, name)
