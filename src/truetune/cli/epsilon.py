"""`truetune epsilon`."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from truetune.cli.output import remark, show
from truetune.errors import InputError
from truetune.settings.options import NOT_NEGATIVE, POSITIVE, PROBABILITY, RATE, Group, option
from truetune.settings.parser import ParsedArgs, Parser

_OF_A_PLANNED_RUN = (
    "noise_multiplier",
    "target_epsilon",
    "sample_rate",
    "records",
    "global_batch_size",
    "steps",
    "num_train_epochs",
)


@dataclass(frozen=True)
class EpsilonSettings(Group):
    """Accounting."""

    output_dir: Path | None = option(
        "A private run's output folder, or the file of a --privacy_ledger."
    )
    noise_multiplier: float | None = option(
        "Find the epsilon that this noise gives.", limit=NOT_NEGATIVE
    )
    target_epsilon: float | None = option("Find the noise that this epsilon needs.", limit=POSITIVE)
    sample_rate: float | None = option("The chance that a step draws a given record.", limit=RATE)
    records: int | None = option(
        "The number of training records.", aliases=("dataset_size",), limit=POSITIVE
    )
    global_batch_size: int | None = option(
        "The expected batch size. With --records, it replaces --sample_rate.",
        aliases=("batch_size",),
        limit=POSITIVE,
    )
    steps: int | None = option("The number of steps.", aliases=("max_steps",), limit=NOT_NEGATIVE)
    num_train_epochs: float | None = option(
        "Passes over the data, in place of --steps.", aliases=("epochs",), limit=POSITIVE
    )
    target_delta: float | None = option(
        "Delta; by default the run's own, or what training would choose for --records.",
        aliases=("delta",),
        limit=PROBABILITY,
    )

    def check_together(self) -> None:
        if self.output_dir is not None:
            for name in _OF_A_PLANNED_RUN:
                if getattr(self, name) is not None:
                    raise InputError(f"--{name} cannot change a finished run. Leave one out.")
            return
        self._require_one("noise_multiplier", "target_epsilon", ", or a private run's folder")
        self._require_one("sample_rate", "global_batch_size")
        self._require_one("steps", "num_train_epochs")
        if self.records is None and self.global_batch_size is not None:
            raise InputError("--global_batch_size needs --records, to make a sample rate.")
        if self.records is None and self.target_delta is None:
            raise InputError("Give --target_delta, or --records to have it chosen.")

    def _require_one(self, first: str, second: str, otherwise: str = "") -> None:
        if (getattr(self, first) is None) == (getattr(self, second) is None):
            raise InputError(f"Give exactly one of --{first} and --{second}{otherwise}.")


PARSER = Parser(
    "truetune epsilon",
    "Give the epsilon for a noise, the noise for an epsilon, or a finished run's guarantee.",
    [EpsilonSettings],
    positional="output_dir",
)


def run(parsed: ParsedArgs) -> None:
    settings = parsed.build(EpsilonSettings)
    for line in parsed.remarks:
        remark(line)
    if (path := settings.output_dir) is None:
        _of_planned_run(settings)
    elif path.name == "privacy.json":
        _of_finished_run(path.parent, settings.target_delta)
    elif path.is_file():
        _of_shared_ledger(path, settings.target_delta)
    else:
        _of_finished_run(path, settings.target_delta)


def _of_finished_run(folder: Path, delta: float | None) -> None:
    """Epsilon is worked out again from the run's parameters, not copied from the file."""
    from truetune.privacy.release import verified_statement
    from truetune.privacy.statement import STATEMENT_FILE, epsilon_in

    stated = verified_statement(folder)
    accounted = stated["noise_multiplier"], stated["sample_rate"], stated["steps"]
    delta = delta or stated["delta"]
    _show(epsilon_in(stated, delta, folder / STATEMENT_FILE), *accounted, delta)
    if head := stated.get("private_head"):
        show(f"private head      one Gaussian release, with noise {head['noise_multiplier']}")
    if stated["format_version"] == 1:
        remark("This statement is of format 1, which has no digests to check the weights against.")
    if not stated["private"]:
        show(str(stated.get("guarantee", "NO PRIVACY GUARANTEE.")))
    for note in stated.get("notes") or ():
        show(str(note))


def _of_shared_ledger(path: Path, delta: float | None) -> None:
    from truetune.privacy.shared_ledger import SharedLedger

    budget = SharedLedger.read(path)
    budget = replace(budget, delta=delta or budget.delta)
    show(f"epsilon           {_rounded_up(budget.spent)}")
    show(f"delta             {budget.delta:g}")
    show(f"budget            {budget.epsilon:g}")
    for charge in budget.charges:
        alone = replace(budget, charges=(charge,)).spent
        show(f"alone             {_rounded_up(alone)}  {charge.output_dir}")


def _rounded_up(epsilon: float) -> float:
    return epsilon if math.isinf(epsilon) else math.ceil(epsilon * 10_000) / 10_000


def _of_planned_run(settings: EpsilonSettings) -> None:
    from truetune.privacy.accounting import epsilon_of, noise_for
    from truetune.privacy.accounting.epsilon import default_delta

    rate = _sample_rate(settings)
    steps = settings.steps
    if steps is None:
        steps = math.ceil(Fraction(str(settings.num_train_epochs)) / rate)
    delta = settings.target_delta or default_delta(settings.records or 0)
    noise = settings.noise_multiplier
    if noise is None:
        noise = noise_for(settings.target_epsilon or 0, float(rate), steps, delta)
    _show(epsilon_of(noise, float(rate), steps, delta), noise, float(rate), steps, delta)


def _sample_rate(settings: EpsilonSettings) -> Fraction:
    """The rate is exact, so that epochs come to the same number of steps as in training."""
    size, records = settings.global_batch_size, settings.records
    if size is None or records is None:
        if records is not None and settings.target_delta is not None:
            remark("--records has no effect beside --sample_rate and --target_delta.")
        return Fraction(str(settings.sample_rate))
    if size > records:
        remark("The batch is larger than the data, so each step takes every record.")
    return Fraction(min(size, records), records)


def _show(epsilon: float, noise: float, sample_rate: float, steps: int, delta: float) -> None:
    show(f"epsilon           {_rounded_up(epsilon)}")
    show(f"delta             {delta:g}")
    show(f"noise_multiplier  {noise:g}")
    show(f"sample_rate       {sample_rate:g}")
    show(f"steps             {steps}")
