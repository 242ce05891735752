"""Reads the README and the pages under docs/: their code blocks, links and headings."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


class Block(NamedTuple):
    language: str
    title: str | None
    text: str
    line: int


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks_of(page):
    """Those that are only indented too, with no language."""
    for token in _tokens(page):
        if token.type in ("fence", "code_block"):
            title = re.search(r'title="(.+)"', token.info)
            yield Block(token.info.partition(" ")[0], title and title[1], token.content, token.map[0] + 1)


def links_of(page):
    inline = (it for token in _tokens(page) for it in token.children or ())
    return [it.attrs.get("href") or it.attrs["src"] for it in inline if it.type in ("link_open", "image")]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    tokens = _tokens(page)
    headings = (tokens[at + 1].children for at, it in enumerate(tokens) if it.type == "heading_open")
    texts = ("".join(it.content for it in heading).lower() for heading in headings)
    return {re.sub(r"[^\w\- ]", "", text).replace(" ", "-") for text in texts}


def rows_of(page, heading=None):
    """The first cell and the rest of each table's rows, in the whole page or under one heading."""
    text = page.read_text(encoding="utf-8")
    text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text
    return re.findall(r"^\| (`.*?) \|(.*)\|$", text, re.MULTILINE)
