"""Describes a run before it starts: its records, its schedule, and other choices' noise."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from truetune.errors import InputError
from truetune.privacy.accounting.calibration import estimated_noise
from truetune.tasks.base import CLOSE, OPEN
from truetune.training.batching.source import TokenDataset
from truetune.training.optim.build import build_schedule
from truetune.training.private.plan import PrivacyPlan
from truetune.training.run import Run
from truetune.training.setup.defaults import ENOUGH_STEPS
from truetune.training.setup.recipe import reasons

_MOST_TOKENS_IN_A_PART = 120
_MILESTONES = 5

_WORTH_A_CHANGE = 0.9


def records_shown(run: Run) -> Iterator[str]:
    """Shows the first record, one of middling length, and the longest. Images have one size."""
    if run.tokenizer is None:
        yield "The model has no tokenizer, so every record is taken to be of the max length."
        return
    tokens = getattr(run.train.source, "tokens", run.train.source)  # of users, too
    assert isinstance(tokens, TokenDataset)
    assert run.task_info
    decode = partial(_text, tokenizer=run.tokenizer)
    lengths, counts = tokens.lengths[:, 0], tokens.items.target_counts
    order, learnt = lengths.argsort(kind="stable"), f"What is learnt stands in {OPEN} {CLOSE}."
    if tokens.task.reads_images:
        yield f"Every image is resized to one size. {learnt}"
        titles = "The last", "One from the middle"
    else:
        yield (
            f"Tokens in a record: {lengths.min():,} to {lengths.max():,}, {lengths.mean():,.1f} on "
            f"average, with {counts.mean():,.1f} targets. {learnt}"
        )
        titles = "The longest", "One of middling length"
    chosen = {int(order[-1]): titles[0], int(order[len(order) // 2]): titles[1]}
    for record, title in reversed((chosen | {0: "The first"}).items()):
        yield ""
        yield f"{title}:"
        lines = tokens.task.preview(tokens.items[record], decode, run.task_info.labels)
        yield from (f"  {line}" for line in lines)


def _text(ids: list[int], tokenizer: Any) -> str:
    if len(ids) > _MOST_TOKENS_IN_A_PART:
        half = _MOST_TOKENS_IN_A_PART // 2
        start, end = _text(ids[:half], tokenizer), _text(ids[-half:], tokenizer)
        return f"{start} ... {len(ids) - 2 * half:,} more tokens ... {end}"
    return str(tokenizer.decode(ids)).replace("\n", "\\n")


def reasons_shown(run: Run) -> Iterator[str]:
    if rows := list(reasons(run)):
        yield from ("", "Why these choices:", *(f"  {name:<15}{reason}" for name, reason in rows))


def schedule_shown(run: Run) -> Iterator[str]:
    sampler, config = run.sampler, run.optimizer_config
    if not sampler.steps:
        return
    optimizer = torch.optim.SGD([torch.zeros(1)], config.learning_rate)
    schedule: Any = build_schedule(optimizer, config, sampler.steps)
    evenly = (math.ceil(sampler.steps * k / _MILESTONES) for k in range(1, _MILESTONES + 1))
    steps = {1, min(config.warmup_steps + 1, sampler.steps), *evenly}
    header = f"{'step':>10}{'epoch':>9}{'learning rate':>16}"
    yield ""
    yield f"{header}{'epsilon':>10}" if run.is_private else header
    for step in sorted(step for step in steps if step >= run.start.step):
        rate = config.learning_rate * schedule.lr_lambdas[0](step - 1)
        spent = f"{run.privacy.epsilon_after(step):>10.3f}" if run.privacy else ""
        yield f"{step:>10,}{sampler.epochs_after(step):>9.2f}{rate:>16.3g}{spent}"
    # The advice is for a run from scratch, and after a head a few steps are enough.
    if (plan := run.privacy) and not plan.spent.steps and not plan.head:
        epsilon = run.settings.privacy.target_epsilon or plan.epsilon_after(plan.steps)
        if 0 < epsilon < math.inf:
            yield from ("", *advice(plan, epsilon))


class _Choice(NamedTuple):
    batch_size: int
    steps: int
    noise_multiplier: float

    @property
    def work(self) -> int:
        return self.batch_size * self.steps

    @property
    def run_noise(self) -> float:
        """The standard deviation of the mean of all steps' gradients, in clipping norms."""
        return self.noise_multiplier / (self.batch_size * math.sqrt(self.steps))


def advice(plan: PrivacyPlan, epsilon: float) -> Iterator[str]:
    """Shows what other batch sizes and numbers of steps would do to the noise.

    It depends only on the settings and the census, so it costs no privacy.
    """
    ours = _Choice(plan.batch_size, plan.steps, plan.mechanism.noise_multiplier)
    same_work = list(_calibrated(plan, epsilon, [(k, 1) for k in (1 / 4, 1 / 2, 2, 4)]))
    other_work = _calibrated(plan, epsilon, [(1, 1 / 2), (2, 2)])
    yield f"At epsilon {epsilon:.3g}, other choices would need about:"
    yield f"{'batch':>10}{'steps':>9}{'work':>8}{'noise':>10}{'noise over the run':>21}"
    for each in sorted({ours, *same_work, *other_work}):
        row = (
            f"{each.batch_size:>10,}{each.steps:>9,}{each.work / ours.work:>7.2f}x"
            f"{each.noise_multiplier:>10.3f}{each.run_noise / ours.run_noise:>20.2f}x"
        )
        yield f"{row}  this run" if each == ours else row
    long_enough = (each for each in same_work if each.steps >= min(ours.steps, ENOUGH_STEPS))
    best = min([ours, *long_enough], key=lambda each: each.run_noise)
    if (share := best.run_noise / ours.run_noise) < _WORTH_A_CHANGE:
        yield (
            f"Try --global_batch_size {best.batch_size} --max_steps {best.steps}: the "
            f"same work with {1 - share:.0%} less noise. Fewer steps may need a higher rate."
        )
    elif ours.steps < ENOUGH_STEPS:
        yield (
            f"A model seldom learns all it can in under {ENOUGH_STEPS} steps. Take more if you can."
        )
    else:
        yield f"No choice of the same work and {ENOUGH_STEPS} steps or more has much less noise."


def _calibrated(
    ours: PrivacyPlan, epsilon: float, factors: list[tuple[float, float]]
) -> Iterator[_Choice]:
    """Each pair of `factors` scales the batch size and the work."""
    count, delta = ours.census.count, ours.spent.delta_left(ours.delta)
    for wider, more in factors:
        size = max(round(ours.batch_size * wider), 1)
        steps = round(more * ours.batch_size * ours.steps / size)
        if (size, steps) != (ours.batch_size, ours.steps) and size <= count and steps >= 1:
            with suppress(InputError):  # past what the accountant takes
                noise = estimated_noise(epsilon, size / count, steps, delta, ours.spent.all_phases)
                yield _Choice(size, steps, noise)
