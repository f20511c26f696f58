"""The README and the manual, as a Markdown renderer sees them."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[2]
README = CHECKOUT / "README.md"
PAGES = [README, *sorted((CHECKOUT / "docs").glob("*.md"))]


def _blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def _inlines(page):
    return [token for block in _blocks(page) for token in block.children or ()]


def fenced(page, language):
    return [block.content for block in _blocks(page) if block.type == "fence" and block.info == language]


def inline_code(page):
    return [token.content for token in _inlines(page) if token.type == "code_inline"]


def links(page):
    return [target for token in _inlines(page) if (target := token.attrGet("href") or token.attrGet("src"))]


def anchors(page):
    """As GitHub makes them of headings."""
    blocks = _blocks(page)
    headings = [blocks[at + 1].content for at, block in enumerate(blocks) if block.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
