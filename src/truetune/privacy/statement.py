"""privacy.json: what a run guarantees, under which assumptions, and what it does not cover."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from truetune.errors import InputError
from truetune.privacy.accounting import MIN_NOISE_MULTIPLIER, epsilon_of_phases
from truetune.privacy.ledger import Ledger
from truetune.privacy.meaning import meaning_of
from truetune.privacy.mechanism import Mechanism
from truetune.storage import read_versioned, write_atomically

FILE_NAME = "privacy.json"
FORMAT_VERSION = 1

_TREATED_AS_PUBLIC = (
    "the number of {unit}s, from which the sample rate and the divisor come",
    "the data file's format and the names of its columns",
    "the pretrained model, its tokenizer and every setting of the run",
)
_NOT_COVERED = (
    "everything under run/ and on the terminal: losses, norms, batch sizes, counts of records",
    "the evaluation data and figures computed from it",
    "other runs on the same records, including those that chose the settings",
    "the data on which the model was pretrained",
    "attacks on the low bits of a floating-point noisy gradient",
)
_BEYOND_THE_UNIT = {
    "record": "a person who appears in several records: epsilon is for one record",
    "user": "a person who has several user names, or who appears in other users' records",
}
_TRAINED_ELSEWHERE = (
    "The model was loaded from an earlier private run, whose epsilon is not included here. For a "
    "record that was in both runs, add the two epsilons and the two deltas."
)
_LIBRARIES = ("truetune", "torch", "transformers", "peft", "dp-accounting", "cryptography")
_NUMBERS = ("delta", "noise_multiplier", "sample_rate", "steps", "max_grad_norm")


def write_statement(
    folder: str | os.PathLike[str],
    mechanism: Mechanism,
    ledger: Ledger,
    delta: float,
    records: int,
    *,
    insecure_seed: bool,
    notes: Sequence[str] = (),
    users: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Writes `folder`/privacy.json, whole or not at all, and returns what it holds.

    A run with no guarantee has `"private": false` and a null epsilon, so that no reader can take a
    number from it for a promise. `users` holds the options that define the unit, if that is a user.
    """
    unit = "user" if users else "record"
    epsilon = epsilon_of_phases(ledger.phases, delta)
    noise = min((p.noise_multiplier for p in ledger.phases), default=mechanism.noise_multiplier)
    flaws = _flaws(noise, epsilon, insecure_seed)
    statement = {
        "format_version": FORMAT_VERSION,
        "private": not flaws,
        "guarantee": _guarantee(epsilon, delta, flaws, unit),
        "epsilon": None if flaws else epsilon,
        "delta": delta,
        "noise_multiplier": noise,
        "sample_rate": mechanism.sample_rate,
        "steps": ledger.steps,
        "phases": [asdict(phase) for phase in ledger.phases],
        "max_grad_norm": mechanism.max_grad_norm,
        "clipping": mechanism.clipping,
        "unit": unit,
        **(users or {}),
        f"{unit}s": records,
        "adjacency": f"add or remove one {unit}",
        "sampler": "Poisson",
        "accountant": f"privacy loss distributions, dp-accounting {version('dp-accounting')}",
        "insecure_seed": insecure_seed,
        "treated_as_public": [each.format(unit=unit) for each in _TREATED_AS_PUBLIC],
        "not_covered": [_BEYOND_THE_UNIT[unit], *_NOT_COVERED],
        "notes": list(notes),
        **({} if flaws else meaning_of(ledger.phases, epsilon, unit)),
        "versions": {name: version(name) for name in _LIBRARIES},
    }
    if insecure_seed and math.isfinite(epsilon):
        statement["epsilon_if_the_seed_were_secret"] = epsilon
    write_atomically(Path(folder) / FILE_NAME, json.dumps(statement, indent=2, allow_nan=False))
    return statement


def notes_on_source(model_name_or_path: str) -> list[str]:
    """For a run that starts from this model."""
    return [_TRAINED_ELSEWHERE] * (Path(model_name_or_path) / FILE_NAME).is_file()


def read_statement(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The contents of `folder`/privacy.json, checked to hold what epsilon is computed from."""
    path = Path(folder) / FILE_NAME
    if not path.exists():
        raise InputError(f"{path} does not exist. Name the folder of a private run.")
    statement = read_versioned(path, FORMAT_VERSION)
    problem = _problem_with(statement)
    if problem:
        raise InputError(f"{path}: {problem}")
    return statement


def _flaws(noise: float, epsilon: float, insecure_seed: bool) -> list[str]:
    flaws = []
    if noise == 0 and epsilon > 0:
        flaws.append("no noise was added")
    elif math.isinf(epsilon):
        flaws.append(f"the noise multiplier was below {MIN_NOISE_MULTIPLIER}")
    if insecure_seed:
        flaws.append("the draws and the noise came from --insecure_privacy_seed")
    return flaws


def _guarantee(epsilon: float, delta: float, flaws: Sequence[str], unit: str) -> str:
    if flaws:
        return f"NO PRIVACY GUARANTEE: {' and '.join(flaws)}."
    rounded_up = math.ceil(epsilon * 1000) / 1000
    return f"The weights are ({rounded_up}, {delta})-differentially private for one {unit}."


def _problem_with(statement: Any) -> str | None:
    if not isinstance(statement.get("private"), bool):
        return '"private" must be true or false. Restore the original.'
    for field in (*_NUMBERS, "epsilon") if statement["private"] else _NUMBERS:
        value = statement.get(field, math.nan)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            return f'"{field}" must be a number, 0 or more. Restore the original.'
    return None
