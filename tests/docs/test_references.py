"""What the manual points to is there: files, headings and messages."""

import ast
import re

import pytest

from tests.docs.pages import PAGES, ROOT, prose_of


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page))
    assert not [link for link in links if not resolves(link, page)]


def texts_in(module):
    """Its strings, with `...` for each value that is filled in."""
    for node in ast.walk(ast.parse(module.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "..." for p in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_the_messages_in_the_index_of_errors_are_in_the_source():
    ours = prose_of(ROOT / "docs/errors.md").split("## From truetune")[1]
    rows = re.findall(r"^\| (?!Message|---)(.*?) \|", ours, re.MULTILINE)
    texts = "\n".join(text for module in (ROOT / "src").rglob("*.py") for text in texts_in(module))
    patterns = {row: ".*".join(map(re.escape, row.strip("`. ").split("..."))) for row in rows}
    assert patterns
    assert not [row for row, pattern in patterns.items() if not re.search(pattern, texts)]
