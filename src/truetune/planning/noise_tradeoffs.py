"""Shows what other batch sizes and numbers of steps would do to a private run's noise."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from truetune.errors import InputError
from truetune.privacy.accounting.calibration import estimated_noise
from truetune.training.private.plan import PrivacyPlan
from truetune.training.setup.defaults import ENOUGH_STEPS

_WORTH_A_CHANGE = 0.9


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
    """The advice depends only on the settings and the census, so it costs no privacy."""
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
