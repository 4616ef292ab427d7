"""Epsilon of the Poisson-sampled Gaussian mechanism, for one record added or removed.

dp-accounting builds and composes the privacy loss distributions (PLDs). This module chooses their
grid and reads epsilon off them. Every approximation errs towards a larger epsilon.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from dp_accounting.pld import privacy_loss_distribution
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

from truetune.errors import InputError

MAX_STEPS = 1_000_000
LARGEST_DEFAULT_DELTA = 1e-5
# Below this, one step's privacy loss is in the thousands, and epsilon is reported as infinite.
MIN_NOISE_MULTIPLIER = 0.01
MAX_NOISE_MULTIPLIER = 1e6

# Composition raises an FFT to the power of the steps, and its rounding, of either sign, grows
# with them. This much of delta is set aside for it.
_DELTA_RESERVED_PER_STEP = 1e-15
_DELTA_RESERVED = 1e-13

_POINTS_PER_DEVIATION = 30
_MIN_POINTS_PER_STEP = 2_000
_MAX_POINTS_PER_STEP = 50_000
_MIN_INTERVAL = 1e-6


@dataclass(frozen=True)
class Phase:
    """A stretch of steps that share one noise multiplier and one sample rate."""

    noise_multiplier: float
    sample_rate: float
    steps: int

    def __post_init__(self) -> None:
        if not 0 <= self.noise_multiplier <= MAX_NOISE_MULTIPLIER:
            raise InputError(
                f"The noise multiplier must be from 0 to {MAX_NOISE_MULTIPLIER:,.0f}, "
                f"not {self.noise_multiplier}."
            )
        if not 0 <= self.sample_rate <= 1:
            raise InputError(f"The sample rate must be from 0 to 1, not {self.sample_rate}.")
        if not 0 <= self.steps <= MAX_STEPS or self.steps != int(self.steps):
            raise InputError(
                f"The steps of a private run must be a whole number from 0 to {MAX_STEPS:,}, "
                f"not {self.steps}."
            )


def default_delta(records: int) -> float:
    """A tenth of one over the number of records, rounded down to one digit, and at most 1e-5."""
    if records < 1:
        raise InputError(f"A private run needs at least one record, not {records}.")
    exponent = len(str(10 * records - 1))
    return min(LARGEST_DEFAULT_DELTA, float(f"{10**exponent // (10 * records)}e-{exponent}"))


def check_delta(delta: float, steps: int) -> None:
    """Refuses a delta that is no probability, or that the accountant's rounding could swamp."""
    if not 0 < delta < 1:
        raise InputError(f"Delta must be above 0 and below 1, such as 1e-5, not {delta}.")
    smallest = 5 * reserved_delta(steps)
    if delta < smallest:
        raise InputError(
            f"A delta of {delta:g} is too small to account for reliably over {steps:,} steps. "
            f"Use 1e{math.ceil(math.log10(smallest))} or more."
        )


def epsilon_of(noise_multiplier: float, sample_rate: float, steps: int, delta: float) -> float:
    """An upper bound on epsilon after `steps`: 0 for no steps, infinite for no noise."""
    return epsilon_of_phases([Phase(noise_multiplier, sample_rate, steps)], delta)


def epsilon_of_phases(phases: Sequence[Phase], delta: float) -> float:
    """An upper bound on the epsilon of all the phases, run on the same records."""
    phases = [phase for phase in phases if phase.steps > 0 and phase.sample_rate > 0]
    steps = sum(phase.steps for phase in phases)
    check_delta(delta, steps)
    if not phases:
        return 0.0
    if any(phase.noise_multiplier < MIN_NOISE_MULTIPLIER for phase in phases):
        return math.inf
    return _composed_epsilon(tuple(phases), delta - reserved_delta(steps))


@functools.lru_cache(maxsize=4096)  # A run asks for the same epsilon several times.
def _composed_epsilon(phases: tuple[Phase, ...], delta: float) -> float:
    return epsilon_at(whole_run(phases), delta)


def deltas_of_phases(phases: Sequence[Phase], epsilons: np.ndarray) -> np.ndarray:
    """Upper bounds on delta at these ascending epsilons, for phases whose epsilon is finite."""
    phases = [phase for phase in phases if phase.steps > 0 and phase.sample_rate > 0]
    if not phases:
        return np.zeros(len(epsilons))
    # One at a time, since the library's form for a list overflows once epsilon nears 700.
    deltas = np.array(list(map(whole_run(phases).get_delta_for_epsilon, epsilons.tolist())))
    return (deltas + reserved_delta(sum(phase.steps for phase in phases))).clip(0, 1)


def whole_run(phases: Sequence[Phase], coarseness: int = 1) -> PrivacyLossDistribution:
    interval = coarseness * _grid_interval(phases)
    each = (
        _step_pld(p.noise_multiplier, p.sample_rate, interval).self_compose(int(p.steps))
        for p in phases
    )
    return functools.reduce(PrivacyLossDistribution.compose, each)


def reserved_delta(steps: int) -> float:
    return _DELTA_RESERVED + steps * _DELTA_RESERVED_PER_STEP


def _grid_interval(phases: Sequence[Phase]) -> float:
    """The spacing of privacy losses. It decides tightness, time and memory, never validity.

    A fixed spacing is loose for small epsilons and takes gigabytes for large ones, so it follows
    the spread of one step's loss. For one phase it is the same after any number of steps.
    """
    deviations, spans = np.array([_loss_spread(phase) for phase in phases]).T
    steps = np.array([phase.steps for phase in phases])
    deviation = math.sqrt(np.dot(steps / steps.sum(), deviations**2))
    wanted = min(deviation / _POINTS_PER_DEVIATION, spans.max() / _MIN_POINTS_PER_STEP)
    return float(max(wanted, spans.max() / _MAX_POINTS_PER_STEP, _MIN_INTERVAL))


def _loss_spread(phase: Phase) -> tuple[float, float]:
    """The standard deviation of one step's privacy loss, and its range out to ten sigma."""
    noise, rate = phase.noise_multiplier, phase.sample_rate
    sigmas = np.linspace(-10, 10, 401)
    density = np.exp(-(sigmas**2) / 2)
    outputs = np.concatenate([noise * sigmas, 1 + noise * sigmas])  # record not drawn, drawn
    weights = np.concatenate([(1 - rate) * density, rate * density])
    log_not_drawn = math.log1p(-rate) if rate < 1 else -math.inf
    losses = np.logaddexp(log_not_drawn, math.log(rate) + (outputs - 0.5) / noise**2)
    mean = np.average(losses, weights=weights)
    return math.sqrt(np.average((losses - mean) ** 2, weights=weights)), float(np.ptp(losses))


@functools.lru_cache(maxsize=4)
def _step_pld(noise: float, sample_rate: float, interval: float) -> PrivacyLossDistribution:
    return privacy_loss_distribution.from_gaussian_mechanism(
        standard_deviation=noise,
        sampling_prob=sample_rate,
        value_discretization_interval=interval,
        pessimistic_estimate=True,
        use_connect_dots=True,
    )


def epsilon_at(pld: PrivacyLossDistribution, delta: float) -> float:
    """The upper end of a bisection for the least epsilon whose delta is within `delta`.

    The library's own inverse takes exp(-loss), which underflows once epsilon nears 700.
    """

    def holds(epsilon: float) -> bool:
        return bool(pld.get_delta_for_epsilon(epsilon) <= delta)

    if holds(0.0):
        return 0.0
    if not holds(math.inf):
        return math.inf
    low, high = 0.0, 1.0
    while not holds(high):
        low, high = high, 4 * high
    while high - low > 1e-6 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
