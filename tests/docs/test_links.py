"""Every relative link in the Markdown files leads to a file, and to a heading if it names one."""

import functools
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


@functools.cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def anchors(page):
    """Returns the anchors that GitHub makes of a page's headings. It numbers a heading that repeats."""
    titles = Counter(
        "".join(part.content for part in inline.children)
        for opening, inline in pairwise(tokens(page))
        if opening.type == "heading_open"
    )
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") + (f"-{repeat}" if repeat else "")
        for title, count in titles.items()
        for repeat in range(count)
    }


def resolves(page, link):
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    if not target.exists():
        return False
    return not url.fragment or target.suffix != ".md" or unquote(url.fragment) in anchors(target)


def broken_links(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    links = [part.attrs.get("href") or part.attrs["src"] for part in parts if part.type in ("link_open", "image")]
    return [link for link in links if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_missing_files_and_headings_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# Use `top`, and more\n\n## Twice\n\n## Twice\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Here\n\n"
        "[good](other.md#use-top-and-more) [good](other.md#twice-1) [good](#here) [good](https://example.com/a#b)\n"
        "`[code](gone.md)` [bad](gone.md) [bad](other.md#comment) ![bad](gone.png)\n\n"
        "| Cell |\n|---|\n| [bad](#there) |\n"
    )
    assert broken_links(page) == ["gone.md", "other.md#comment", "gone.png", "#there"]
