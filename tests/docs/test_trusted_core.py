"""The contributors' page, the import contract and the source agree on the trusted core."""

import re
import tomllib

import pytest

from tests.docs.pages import ROOT

PAGE = (ROOT / "docs/contributing.md").read_text()
SOURCE = ROOT / "src/truetune"
_SECTION = PAGE.split("\n## The trusted core\n")[1].split("\n## ")[0]
CORE = re.findall(r"^- `(\S+\.py)`", _SECTION, re.MULTILINE)


def test_the_page_lists_the_files_of_the_import_contract():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    contracts = project["tool"]["importlinter"]["contracts"]
    (contract,) = (each for each in contracts if each["name"].startswith("The trusted core"))
    modules = ["truetune." + name.removesuffix(".py").replace("/", ".") for name in CORE]
    assert sorted(modules) == sorted(contract["source_modules"])


def lines_of(names):
    return sum((SOURCE / name).read_text().count("\n") for name in names)


def test_the_core_has_at_most_3000_lines():
    assert lines_of(CORE) <= 3000


def test_the_table_of_what_is_also_trusted_gives_about_the_true_lengths():
    rows = re.findall(r"^\| [^|]+ \| (\d+) \| ([^|]+) \|", _SECTION, re.MULTILINE)
    assert rows
    for stated, files in rows:
        assert lines_of(re.findall(r"`(\S+)`", files)) == pytest.approx(int(stated), rel=0.2), files


def test_every_path_on_the_page_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)
    assert not [name for name in paths if not ((SOURCE / name).exists() or (ROOT / name).exists())]
