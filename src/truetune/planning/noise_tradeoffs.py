"""What other batch sizes and numbers of steps would do to a private run's noise."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from truetune.errors import InputError
from truetune.privacy.accounting import estimated_noise
from truetune.training.samplers import PoissonSampler
from truetune.training.setup.defaults import ENOUGH_STEPS

_WORTH_A_CHANGE = 0.9


def noise_over_the_run(sampler: PoissonSampler) -> float:
    """The deviation on a coordinate of the mean of all steps' gradients, in clipping norms."""
    return sampler.mechanism.noise_multiplier / (sampler.batch_size * math.sqrt(sampler.steps))


def advice(ours: PoissonSampler, epsilon: float) -> Iterator[str]:
    """Depends on the settings and the count alone, so it costs no privacy."""
    same_work = list(_calibrated(ours, epsilon, [(k, 1) for k in (1 / 4, 1 / 2, 2, 4)]))
    other_work = list(_calibrated(ours, epsilon, [(1, 1 / 2), (2, 2)]))
    yield f"At epsilon {epsilon:.3g}, other choices would need about:"
    yield f"{'batch':>10}{'steps':>9}{'work':>8}{'noise':>10}{'noise over the run':>21}"
    for each in sorted({ours, *same_work, *other_work}, key=_size_and_steps):
        work, noise = _work(each) / _work(ours), noise_over_the_run(each) / noise_over_the_run(ours)
        yield (
            f"{each.batch_size:>10,}{each.steps:>9,}{work:>7.2f}x"
            f"{each.mechanism.noise_multiplier:>10.3f}{noise:>20.2f}x"
            + "  this run"
            * (each == ours)
        )
    yield _verdict(ours, same_work)


def _verdict(ours: PoissonSampler, same_work: list[PoissonSampler]) -> str:
    least_steps = min(ours.steps, ENOUGH_STEPS)
    best = min([ours, *(m for m in same_work if m.steps >= least_steps)], key=noise_over_the_run)
    share = noise_over_the_run(best) / noise_over_the_run(ours)
    if share < _WORTH_A_CHANGE:
        return (
            f"Try --global_batch_size {best.batch_size} --max_steps {best.steps}: the "
            f"same work with {1 - share:.0%} less noise. Fewer steps may need a higher rate."
        )
    if ours.steps < ENOUGH_STEPS:
        return (
            f"A model seldom learns all it can in under {ENOUGH_STEPS} steps. Take more if you can."
        )
    return f"No choice of the same work and {ENOUGH_STEPS} steps or more has much less noise."


def _calibrated(
    ours: PoissonSampler, epsilon: float, changes: list[tuple[float, float]]
) -> Iterator[PoissonSampler]:
    """`changes` are factors for the batch size and for the work."""
    delta = ours.spent.delta_left(ours.delta)
    for wider, more in changes:
        size = max(round(ours.batch_size * wider), 1)
        steps = round(more * _work(ours) / size)
        is_ours = (size, steps) == _size_and_steps(ours)
        if is_ours or size > ours.census.count or steps < 1:
            continue
        with suppress(InputError):  # past what the accountant takes
            noise = estimated_noise(
                epsilon, size / ours.census.count, steps, delta, ours.spent.all_phases
            )
            mechanism = replace(
                ours.mechanism,
                sample_rate=size / ours.census.count,
                expected_batch_size=size,
                noise_multiplier=noise,
            )
            yield replace(ours, mechanism=mechanism, steps=steps)


def _size_and_steps(sampler: PoissonSampler) -> tuple[int, int]:
    return sampler.batch_size, sampler.steps


def _work(sampler: PoissonSampler) -> int:
    return sampler.batch_size * sampler.steps
