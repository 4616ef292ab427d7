"""What the census costs, and what it does to delta that a run's plan follows from the census.

python -m benchmarks.census
"""

import functools
import math

import numpy as np
from scipy.stats import norm

from truetune.privacy.accounting import Phase, noise_for
from truetune.privacy.accounting.epsilon import default_delta, deltas_of_phases
from truetune.privacy.census import noise_for_budget, take_census
from truetune.privacy.ledger import CensusCharge, Ledger
from truetune.settings.groups import StepSettings
from truetune.training.setup import defaults

EPSILONS = (1, 3, 8)
E2E_RECORDS = 42_061
# The default batch size doubles at 128, 512 and 2,048 records, so the plan varies most there.
COUNTS = (30, 128, 512, 2048, 5000)


def default_plan(count: int) -> tuple[float, int]:
    size = min(defaults.batch_size(StepSettings(), count, private=True), count)
    return size / count, math.ceil(defaults.epochs(count, size, private=True) * count / size)


def cost(epsilon: float) -> str:
    census = take_census(E2E_RECORDS, ["a"], None, noise_for_budget(epsilon, None), None, None)
    assert census.charge is not None
    plan = *default_plan(E2E_RECORDS), default_delta(E2E_RECORDS)
    rise = Ledger(censuses=(census.charge,)).noise_for(epsilon, *plan) / noise_for(epsilon, *plan)
    return f"threshold {census.threshold:.0f}, training noise {rise - 1:+.1%}"


def true_over_accounted_delta(epsilon: float, count: int) -> float:
    """Integrates over the noised count, with the plan that each value of it would bring."""
    std, delta = noise_for_budget(epsilon, None), default_delta(count)
    ledger = Ledger(censuses=(CensusCharge("", std, 0),))

    def delta_of_the_steps(noised: int, epsilon_left: float) -> float:
        return float(deltas_of_phases([phase_for(noised)], np.array([epsilon_left]))[0])

    @functools.cache
    def phase_for(noised: int) -> Phase:
        rate, steps = default_plan(noised)
        return Phase(ledger.noise_for(epsilon, rate, steps, delta), rate, steps)

    offsets, width = np.linspace(-5, 5, 21, retstep=True)
    added = removed = 0.0
    for offset in offsets:
        noised, loss = max(round(count + 0.5 + offset * std), 1), offset / std
        removed += norm.pdf(offset, 0.5 / std) * delta_of_the_steps(noised, epsilon - loss)
        added += norm.pdf(offset, -0.5 / std) * delta_of_the_steps(noised, epsilon + loss)
    return float(max(added, removed) * width / ledger.delta_left(delta))


def main() -> None:
    for epsilon in EPSILONS:
        print(f"epsilon {epsilon}, {E2E_RECORDS:,} records: {cost(epsilon)}", flush=True)
        for count in COUNTS:
            ratio = true_over_accounted_delta(epsilon, count)
            print(f"  {count:,} records: true delta / the accountant's = {ratio:.3f}", flush=True)


if __name__ == "__main__":
    main()
