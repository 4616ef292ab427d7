"""The manual's pages, and the fenced blocks in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^ *(`{3,}|~{3,})([^\n]*)\n(.*?)^ *\1 *$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def commands(self):
        """Each as its words, without the variables that are set in front of it."""
        for line in self.text.replace("\\\n", " ").splitlines():
            if words := shlex.split(re.sub(r"^(\w+=\S* +)+", "", line), comments=True):
                yield words


def blocks_in(page):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[2].strip() or "sh", found[3])
        for found in _FENCED.finditer(text)
    ]


def prose_of(page):
    return _FENCED.sub("", page.read_text())


BLOCKS = [block for page in PAGES for block in blocks_in(page)]
