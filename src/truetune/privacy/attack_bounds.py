"""What a guarantee means for someone who tries to tell whether a record was in the data."""

import math
from typing import Any

import numpy as np

from truetune.privacy.accounting.epsilon import deltas_of_phases
from truetune.privacy.ledger import Ledger

_FALSE_ALARMS = (0.001, 0.01, 0.1)
_POINTS = 200
_POINTS_SHOWN = 10


def attack_bounds(ledger: Ledger, epsilon: float, unit: str) -> dict[str, Any]:
    """Fields for the statement. Each figure is an upper bound."""
    epsilons = np.linspace(0, epsilon, _POINTS + 1)
    deltas = ledger.delta_margin * deltas_of_phases(ledger.all_phases, epsilons)
    deltas = (deltas + ledger.threshold_delta).clip(0, 1)
    # Any test has power <= e^epsilon x size + delta, and the same with its two errors swapped.
    with np.errstate(over="ignore"):
        bounds = (
            np.minimum(
                np.exp(epsilons) * size + deltas, 1 - np.exp(-epsilons) * (1 - deltas - size)
            ).min()
            for size in _FALSE_ALARMS
        )
        found = dict(zip(_FALSE_ALARMS, map(_rounded_up, bounds), strict=True))
    accuracy = _rounded_up((1 + deltas[0]) / 2)
    shown = slice(None, None, _POINTS // _POINTS_SHOWN)
    return {
        "curve": [
            {"epsilon": float(each), "delta": float(delta)}
            for each, delta in zip(epsilons[shown], deltas[shown], strict=True)
        ],
        "membership_attack": {
            "in_words": (
                f"Suppose that an attacker has the weights and all the other data, and must tell "
                f"whether one {unit} was trained on. If it is as likely in as out, they are right "
                f"at most {accuracy:.1%} of the time, where a coin gets 50%. If they may wrongly "
                f"accuse 1 in 100, they find at most {found[0.01]:.1%} of those that were in."
            ),
            "accuracy": accuracy,
            "true_positive_rates": [
                {"false_positive_rate": size, "at_most": most} for size, most in found.items()
            ],
        },
    }


def _rounded_up(share: float) -> float:
    return min(math.ceil(share * 1000) / 1000, 1.0)
