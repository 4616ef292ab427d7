"""A lower bound on epsilon from guesses at which canaries were trained on.

The test is that of Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run". Each
canary must have been put in or left out by its own fair coin.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit
from scipy.stats import binom

# The shares of highest scores that are guessed in, and of lowest that are guessed out.
_STRATEGIES = ((0.02, 0), (0.1, 0), (0.05, 0.05), (0.25, 0.25), (0.5, 0.5))
_HIGHEST = 32.0


@dataclass(frozen=True)
class Bound:
    epsilon: float
    right: int
    guesses: int
    most: float  # what it would be if every canary were guessed right


def bound_from(scores: np.ndarray, are_in: np.ndarray, delta: float, risk: float) -> Bound:
    """With probability 1 - `risk`, the bound is at most the true epsilon, whatever the scores."""
    ranked, count = are_in[np.argsort(-scores, kind="stable")], len(scores)
    risk /= len(_STRATEGIES)  # as the best of them is reported
    most, bounds = lower_bound(count, count, count, delta, risk), []
    for high, low in _STRATEGIES:
        inside, outside = ranked[: int(high * count)], ranked[count - int(low * count) :]
        right, guesses = int(inside.sum() + (~outside).sum()), len(inside) + len(outside)
        bounds.append(Bound(lower_bound(count, guesses, right, delta, risk), right, guesses, most))
    return max(bounds, key=lambda bound: (bound.epsilon, bound.guesses))


def lower_bound(canaries: int, guesses: int, right: int, delta: float, risk: float) -> float:
    low, high = 0.0, _HIGHEST
    while high - low > 1e-4:
        middle = (low + high) / 2
        is_refuted = chance_of(canaries, guesses, right, middle, delta) < risk
        low, high = (middle, high) if is_refuted else (low, middle)
    return low


def chance_of(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """An upper bound on the chance of so many right guesses, if the guarantee holds."""
    hits, fewer = binom(guesses, expit(epsilon)), np.arange(1, right + 1)
    nearly = (np.cumsum(hits.pmf(right - fewer)) / fewer).max(initial=0)
    return float(hits.sf(right - 1) + 2 * canaries * delta * nearly)
