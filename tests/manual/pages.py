"""The manual's pages, as a Markdown parser reads them."""

import re
import shlex
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT)) for pattern in ("*.md", "docs/*.md", "examples/**/*.md") for path in ROOT.glob(pattern)
)


@cache
def blocks(page):
    """Each of its blocks, with the anchor of the heading that it stands under."""
    tokens, anchor, found = MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text()), "", []
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            anchor = re.sub(r"[^\w\- ]", "", tokens[index + 1].content.lower()).replace(" ", "-")  # as GitHub does
        found.append((anchor, token))
    return found


def links(page):
    inline = [child for _, token in blocks(page) for child in token.children or []]
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def listings(page, language, under=None):
    return [token.content for anchor, token in blocks(page) if token.info == language and under in (None, anchor)]


def commands(page, under=None):
    """The arguments of each `commonweight` command in its listings, fenced or indented, with a prompt or without."""
    code = [t for anchor, t in blocks(page) if t.type in ("fence", "code_block") and under in (None, anchor)]
    text = "".join(token.content for token in code).replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"(?m)^ *(?:\$ )?commonweight (.*)", text)]
