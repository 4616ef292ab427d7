"""The model card: a private run's statement, for people to read."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from truetune.privacy.history import History

CARD, BESIDE_ANOTHER = "README.md", "PRIVACY.md"
_MARK = "<!-- truetune writes this card from privacy.json, and replaces it with the model. -->"
ORDINARY_MARK = "<!-- truetune removes this card when it replaces the model. -->"
_OF_STEPS = "sampler sample_rate noise_multiplier max_grad_norm clipping steps"
_MECHANISM = f"unit user_column max_records_per_user adjacency {_OF_STEPS} accountant"
_CHARGE_COLUMNS = ("Date", "Charge", "Noise multiplier", "Sample rate", "Steps", "Added to delta")


def is_our_card(path: Path) -> bool:
    text = path.read_bytes() if path.is_file() else b""
    return _MARK.encode() in text or ORDINARY_MARK.encode() in text


def card_of(statement: dict[str, Any]) -> str:
    return "\n".join(_lines(statement))


def _lines(statement: dict[str, Any]) -> Iterator[str]:
    tag = "tags: [differential-privacy]" if statement["private"] else "tags: []"
    title = f"# {_text(statement['base_model']['name'])}, fine-tuned"
    yield from ("---", tag, "---", _MARK, "", title, "", f"**{_text(statement['guarantee'])}**")
    if attack := statement.get("membership_attack"):
        yield from ("", attack["in_words"])
    yield from _table("The run", ("Field", "Value"), _facts(statement))
    facts = {name: statement[name] for name in _MECHANISM.split() if name in statement}
    title = "The mechanism: DP-SGD"
    if head := statement["private_head"]:
        title = "The mechanism: a private head" + (", then DP-SGD" if statement["steps"] else "")
        if not statement["steps"]:
            facts = {name: facts[name] for name in facts if name not in _OF_STEPS.split()}
        facts["the head's noise_multiplier"] = head["noise_multiplier"]
    yield from _table(title, ("Field", "Value"), facts.items())
    yield from _table("Every charge", _CHARGE_COLUMNS, _charges(statement))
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
    yield from (
        "",
        "`truetune epsilon FOLDER` checks the files against their digests in `privacy.json`, and "
        "works epsilon out again.",
    )


def _facts(statement: dict[str, Any]) -> Iterator[tuple[str, str]]:
    base, census = statement["base_model"], statement["census"]
    yield "What is protected", statement["unit_in_words"]
    source = "treated as public" if census["count_is_public"] else "a noised count"
    yield f"Number of {statement['unit']}s", f"{census['count']:,}, {source}"
    yield "Base model", base["name"]
    yield "Its revision", base["revision"] or "not known"
    yield "Date", statement["date"]
    if shared := statement["shared_ledger"]:
        total = f"epsilon {shared['epsilon'] + 5e-4:.3f} at delta {shared['delta']:g}"
        runs = f"All runs in the shared ledger ({shared['runs']})"
        yield runs, f"{total}, of a budget of {shared['budget']:g}"


def _charges(statement: dict[str, Any]) -> Iterator[Sequence[object]]:
    for run in History.of(statement["history"], "privacy.json").undeclared:
        date = run.date or "not known"
        for census in run.ledger.censuses:
            noise = f"{census.noise_multiplier:g}"
            yield date, "census", noise, 1, 1, f"{census.threshold_delta:g}"
        for head in run.ledger.heads:
            yield date, "private head", f"{head.noise_multiplier:g}", 1, 1, 0
        for phase in run.ledger.phases:
            yield date, "training", phase.noise_multiplier, f"{phase.sample_rate:g}", phase.steps, 0


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield from ("", f"## {title}", "")
    for cells in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(map(_text, cells))} |"


def _text(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(str(value).split()))
