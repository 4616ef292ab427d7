"""The model card: a private run's statement, for people to read."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from truetune.storage import write_atomically

CARD, BESIDE_ANOTHER = "README.md", "PRIVACY.md"
_MARK = "<!-- truetune writes this card from privacy.json, and replaces it with the model. -->"
_MECHANISM = """unit user_column max_records_per_user adjacency sampler sample_rate noise_multiplier
    max_grad_norm clipping steps accountant"""


def is_our_card(path: Path) -> bool:
    return path.is_file() and _MARK.encode() in path.read_bytes()


def write_card(path: Path, statement: dict[str, Any], base_model: str) -> None:
    write_atomically(path, "\n".join(_lines(statement, base_model)))


def _lines(statement: dict[str, Any], base_model: str) -> Iterator[str]:
    tag = "tags: [differential-privacy]" if statement["private"] else "tags: []"
    yield from ("---", tag, "---", _MARK, "", f"# {_text(base_model)}, fine-tuned", "")
    yield f"**{_text(statement['guarantee'])}**"
    if attack := statement.get("membership_attack"):
        yield from ("", attack["in_words"])
    facts = {name: statement[name] for name in _MECHANISM.split() if name in statement}
    yield from _table("The mechanism: DP-SGD", ("Field", "Value"), facts.items())
    if curve := statement.get("curve"):
        points = ((f"{p['epsilon'] + 5e-4:.3f}", f"{p['delta'] * 1.005:.2e}") for p in curve)
        yield from _table("Other pairs that hold", ("Epsilon", "Delta"), points)
    for title, name in (
        ("Not covered", "not_covered"),
        ("Treated as public", "treated_as_public"),
        ("Notes", "notes"),
    ):
        if statement[name]:
            yield from ("", f"## {title}", "", *(f"- {_text(each)}" for each in statement[name]))
    yield from _table("Versions", ("Library", "Version"), statement["versions"].items())
    yield from ("", "`truetune epsilon FOLDER` works epsilon out again from `privacy.json`.")


def _table(title: str, header: tuple[str, str], rows: Iterable[tuple[str, Any]]) -> Iterator[str]:
    yield from ("", f"## {title}", "", "| {} | {} |".format(*header), "| --- | --- |")
    yield from (f"| {_text(name)} | {_text(value)} |" for name, value in rows)


def _text(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(str(value).split()))
