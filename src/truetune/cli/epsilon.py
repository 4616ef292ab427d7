"""`truetune epsilon`."""

import math
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from truetune.cli.output import remark, show
from truetune.settings.epsilon import EpsilonSettings
from truetune.settings.parser import ParsedArgs, Parser

PARSER = Parser(
    "truetune epsilon",
    "Give the epsilon for a noise, the noise for an epsilon, or a finished run's guarantee.",
    [EpsilonSettings],
    positional="output_dir",
)


def run(given: ParsedArgs) -> None:
    settings = given.build(EpsilonSettings)
    for line in given.remarks:
        remark(line)
    if settings.output_dir is not None and settings.output_dir.name == "privacy.json":
        _of_finished_run(settings.output_dir.parent, settings.target_delta)
    elif settings.output_dir is not None and settings.output_dir.is_file():
        _of_shared_ledger(settings.output_dir, settings.target_delta)
    elif settings.output_dir is not None:
        _of_finished_run(settings.output_dir, settings.target_delta)
    else:
        _of_planned_run(settings)


def _of_finished_run(folder: Path, delta: float | None) -> None:
    """Epsilon is worked out again from the run's parameters, not copied from the file."""
    from truetune.privacy.release import verified_statement
    from truetune.privacy.statement import FILE_NAME, epsilon_in

    stated = verified_statement(folder)
    accounted = stated["noise_multiplier"], stated["sample_rate"], stated["steps"]
    delta = delta or stated["delta"]
    _show(epsilon_in(stated, delta, folder / FILE_NAME), *accounted, delta)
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
    from truetune.privacy.accounting import default_delta, epsilon_of, noise_for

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
    """Exact, so that epochs come to the same number of steps as in training."""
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
