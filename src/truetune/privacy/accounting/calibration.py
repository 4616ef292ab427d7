"""Finds the noise for a target epsilon. A stated epsilon is computed again from the noise used."""

import functools
import math
from collections.abc import Callable, Sequence

from scipy.optimize import brentq

from truetune.errors import InputError
from truetune.privacy.accounting.epsilon import (
    MAX_NOISE_MULTIPLIER,
    MIN_NOISE_MULTIPLIER,
    Phase,
    epsilon_at,
    epsilon_of_phases,
    reserved_delta,
    whole_run,
)


def noise_for(
    target_epsilon: float, sample_rate: float, steps: int, delta: float, spent: Sequence[Phase] = ()
) -> float:
    """A noise multiplier, close to the least, for which `epsilon_of` is within the target.

    It has five significant digits, so the printed value is the one that was accounted. The target
    also covers the steps that were `spent` before.
    """
    if not 0 < target_epsilon < math.inf:
        raise InputError(f"The target epsilon must be above 0 and finite, not {target_epsilon}.")

    @functools.cache
    def overspend(noise: float) -> float:
        phases = [*spent, Phase(noise, sample_rate, steps)]
        return epsilon_of_phases(phases, delta) / target_epsilon - 1

    too_little, enough = _bracket(overspend)
    if too_little < enough:
        enough = brentq(overspend, too_little, enough, rtol=2e-5)
    # The root may lie on either side of the target, so the value returned is itself checked.
    margin = 5e-5
    while overspend(noise := float(f"{enough * (1 + margin):.5g}")) > 0:
        margin *= 2
    return noise


def estimated_noise(
    target_epsilon: float, sample_rate: float, steps: int, delta: float, spent: Sequence[Phase] = ()
) -> float:
    """`noise_for` on a coarse grid, in a third of the time. For advice, never for a run."""

    @functools.cache
    def overspend(noise: float) -> float:
        pld = whole_run([*spent, Phase(noise, sample_rate, steps)], coarseness=5)
        return epsilon_at(pld, delta - reserved_delta(steps)) / target_epsilon - 1

    too_little, enough = _bracket(overspend)
    return brentq(overspend, too_little, enough, rtol=1e-3) if too_little < enough else enough


def _bracket(overspend: Callable[[float], float]) -> tuple[float, float]:
    """Noise that overspends and noise that does not; equal if even the least noise is enough."""
    low = high = 1.0
    while overspend(high) > 0:
        low, high = high, 2 * high
        if high > MAX_NOISE_MULTIPLIER:
            raise InputError(
                "No usable amount of noise reaches so small an epsilon. "
                "Raise the target epsilon, or take fewer steps."
            )
    while overspend(low) <= 0:
        if low == MIN_NOISE_MULTIPLIER:
            return low, low
        low, high = max(low / 2, MIN_NOISE_MULTIPLIER), low
    return low, high
