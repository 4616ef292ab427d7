"""privacy.json: what a run guarantees, under which assumptions, and what it does not cover."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetune.errors import InputError
from truetune.privacy.accounting.epsilon import MIN_NOISE_MULTIPLIER, epsilon_of_phases
from truetune.privacy.attack_bounds import attack_bounds
from truetune.privacy.caveats import SYNTHETIC_ROWS, caveats_of
from truetune.privacy.history import History, HistoryEntry
from truetune.privacy.ledger import Ledger
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.shared_ledger import SharedLedger
from truetune.privacy.unit import Unit
from truetune.storage import read_versioned

if TYPE_CHECKING:  # `truetune epsilon` does without torch, which the census needs.
    from truetune.privacy.census import Census

STATEMENT_FILE = "privacy.json"
FORMAT_VERSION = 2

_LIBRARIES = ("truetune", "torch", "transformers", "peft", "dp-accounting", "cryptography")
_NUMBERS = ("delta", "noise_multiplier", "sample_rate", "steps", "max_grad_norm")
_NUMBERS_SINCE_FORMAT_2 = ("threshold_delta", "delta_margin")


def statement_of(
    history: History,
    mechanism: Mechanism,
    delta: float,
    unit: Unit,
    census: "Census",
    *,
    insecure_seed: bool,
    has_labels: bool = False,
    shared_ledger: SharedLedger | None = None,
    notes: Sequence[str] = (),
) -> dict[str, Any]:
    """The guarantee of the weights after the last run of `history`, from public and noised values.

    Without a guarantee, `"private"` is false and epsilon is null, so that no reader can take a
    number from it for a promise.
    """
    run, total = history.runs[-1], history.ledger
    epsilon = total.epsilon(delta)
    noises = [phase.noise_multiplier for phase in run.ledger.phases]
    noise = min(noises, default=mechanism.noise_multiplier)
    flaws = _flaws(noise, epsilon, insecure_seed)
    statement = {
        "format_version": FORMAT_VERSION,
        "private": not flaws,
        "guarantee": _guarantee(epsilon, delta, flaws, unit.kind),
        "epsilon": None if flaws else epsilon,
        "delta": delta,
        "date": run.date,
        "base_model": {"name": run.base_model, "revision": run.revision},
        **_of_unit(unit, census),
        "noise_multiplier": noise,
        "sample_rate": mechanism.sample_rate,
        "steps": run.ledger.steps,
        "max_grad_norm": mechanism.max_grad_norm,
        "clipping": mechanism.clipping,
        "sampler": "Poisson",
        "census": asdict(census),
        "private_head": asdict(run.ledger.heads[-1]) if run.ledger.heads else None,
        "history": history.stored(),
        "phases": [asdict(phase) for phase in total.all_phases],
        "threshold_delta": total.threshold_delta,
        "delta_margin": total.delta_margin,
        "accountant": f"privacy loss distributions, dp-accounting {version('dp-accounting')}",
        "shared_ledger": shared_ledger and _of_shared_ledger(shared_ledger),
        "insecure_seed": insecure_seed,
        "covers_synthetic_rows": SYNTHETIC_ROWS in notes,
        **caveats_of(history, unit, census, has_labels, notes),
        **({} if flaws else attack_bounds(total, epsilon, unit.kind)),
        "versions": {name: version(name) for name in _LIBRARIES},
    }
    if insecure_seed and math.isfinite(epsilon):
        statement["epsilon_if_the_seed_were_secret"] = epsilon
    return statement


def _of_unit(unit: Unit, census: "Census") -> dict[str, Any]:
    fields = {"unit": unit.kind, "unit_in_words": unit.in_words, f"{unit.kind}s": census.count}
    if unit.user_column is not None:
        fields |= {name: getattr(unit, name) for name in ("user_column", "max_records_per_user")}
    return fields | {"adjacency": f"add or remove one {unit.kind}"}


def _of_shared_ledger(budget: SharedLedger) -> dict[str, Any]:
    figures = {"epsilon": budget.spent, "delta": budget.delta, "budget": budget.epsilon}
    return figures | {"runs": len(budget.charges)}


def _flaws(noise: float, epsilon: float, insecure_seed: bool) -> list[str]:
    flaws = []
    if noise == 0 and epsilon > 0:
        flaws.append("no noise was added")
    elif math.isinf(epsilon):
        flaws.append(f"a noise multiplier was below {MIN_NOISE_MULTIPLIER}")
    if insecure_seed:
        flaws.append("the draws and the noise came from --insecure_privacy_seed")
    return flaws


def _guarantee(epsilon: float, delta: float, flaws: Sequence[str], unit: str) -> str:
    if flaws:
        return f"NO PRIVACY GUARANTEE: {' and '.join(flaws)}."
    rounded_up = math.ceil(epsilon * 1000) / 1000
    return f"The weights are ({rounded_up}, {delta})-differentially private for one {unit}."


def read_statement(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The contents of `folder`/privacy.json, checked to hold what epsilon is computed from."""
    path = Path(folder) / STATEMENT_FILE
    if not path.exists():
        raise InputError(f"{path} does not exist. Name the folder of a private run.")
    statement = read_versioned(path, FORMAT_VERSION)
    if not isinstance(statement.get("private"), bool):
        raise InputError(f'{path}: "private" must be true or false. Restore the original.')
    numbers = _NUMBERS if statement["format_version"] == 1 else _NUMBERS + _NUMBERS_SINCE_FORMAT_2
    for field in (*numbers, "epsilon") if statement["private"] else numbers:
        value = statement.get(field, math.nan)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise InputError(
                f'{path}: "{field}" must be a number, 0 or more. Restore the original.'
            )
    return statement


def epsilon_in(statement: dict[str, Any], delta: float, source: object) -> float:
    """Works epsilon out again from the charges that a statement lists."""
    phases = Ledger.of(statement, source).phases
    left = (delta - statement.get("threshold_delta", 0)) / max(statement.get("delta_margin", 1), 1)
    return epsilon_of_phases(phases, left) if statement["private"] and left > 0 else math.inf


def history_in(statement: dict[str, Any], run_id: str, source: object) -> History:
    """`run_id` names the run of a statement of format 1, which has no history of its own."""
    if statement["format_version"] > 1:
        return History.of(statement.get("history"), source)
    unit = Unit("", user_column=statement.get("user_column")).name
    ledger = Ledger.of(statement, source)
    run = HistoryEntry(run_id, private=statement["private"], unit=unit, ledger=ledger)
    # Such a note told of an earlier run, but not what it had cost.
    if any(str(note).startswith("The model was ") for note in statement.get("notes") or ()):
        return History((HistoryEntry(f"before {run_id}"), run))
    return History((run,))
