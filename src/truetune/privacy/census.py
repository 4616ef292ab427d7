"""The census: one Gaussian release of the number of units and of the histogram of their labels.

A private run plans its steps and builds its classifier from the census, never from exact figures.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from dp_accounting.gaussian_mechanism import get_sigma_gaussian
from scipy.special import ndtri

from truetune.errors import InputError
from truetune.privacy.accounting.epsilon import LARGEST_DEFAULT_DELTA, default_delta
from truetune.privacy.ledger import CensusCharge, Ledger
from truetune.privacy.noise import add_noise
from truetune.privacy.randomness import SecretKey

# Of the budget's mu squared, in the terms of Gaussian DP. It raises the training noise by about 3%.
_SHARE_OF_THE_BUDGET = 1 / 20
# A run that is given its noise has no budget to share.
_TIMES_THE_TRAINING_NOISE = 10
_LEAST_NOISE = 0.1
# A label needs precision to pass the threshold, while the count may be off by a few dozen.
_WEIGHT_OF_THE_COUNT_BESIDE_LABELS = 0.5
_THRESHOLDS_SHARE_OF_DELTA = 1 / 20
_LENGTH_NOISE_PER_CENSUS_NOISE = 3  # It then costs a ninth as much.
_SHORTEST = 8


@dataclass(frozen=True)
class Census:
    """All that a private run may know of its records as a whole. It is noised or public."""

    count: int  # of units
    count_is_public: bool
    histogram: Mapping[str, int] | None = None  # of the labels that passed the threshold
    threshold: float | None = None
    charge: CensusCharge | None = None  # None if neither the count nor the labels were noised
    length: int | None = None  # a unit's mean number of tokens, if the plan needed it
    length_charge: CensusCharge | None = None

    @property
    def ledger(self) -> Ledger:
        return Ledger(censuses=tuple(filter(None, (self.charge, self.length_charge))))

    @classmethod
    def of(cls, stored: Any, source: object) -> "Census":
        try:
            names = (name for name in ("charge", "length_charge") if stored.get(name))
            census = cls(**stored | {name: CensusCharge(**stored[name]) for name in names})
            if type(census.count) is not int or census.count < 1:
                raise ValueError("the count")
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{source}: the census is damaged. Restore the original.") from error
        return census


def noise_for_budget(epsilon: float, delta: float | None) -> float:
    """The deviation of the census's noise. A default delta is not known until it is taken."""
    whole = get_sigma_gaussian(epsilon, delta or LARGEST_DEFAULT_DELTA)
    return max(float(f"{whole / math.sqrt(_SHARE_OF_THE_BUDGET):.5g}"), _LEAST_NOISE)


def noise_beside_training(noise_multiplier: float) -> float:
    return _TIMES_THE_TRAINING_NOISE * noise_multiplier


def take_census(
    units: int,
    labels: Iterable[str] | None,
    declared_count: int | None,
    std: float,
    delta: float | None,
    key: SecretKey | None,
) -> Census:
    """Noises the number of `units`, unless it is declared, and the histogram of `labels`.

    `labels` holds one label for each unit, so a unit moves the count and one bin by 1. A label is
    kept only if its noised count passes a threshold. One that a single unit holds does so with the
    probability `charge.threshold_delta`. Without a key no noise is drawn: that is for previews.
    """
    if declared_count is not None and labels is None:
        return Census(declared_count, count_is_public=True)
    weight = 1.0 if labels is None else _WEIGHT_OF_THE_COUNT_BESIDE_LABELS
    bins = Counter(labels or ())
    sums = {f"label {name}": _scalar(count) for name, count in bins.items()}
    sensitivity = 0.0 if labels is None else 1.0
    if declared_count is None:
        sums["count"], sensitivity = _scalar(weight * units), math.hypot(sensitivity, weight)
    if key is not None:
        add_noise(sums, std, key, step=0)
    count = declared_count or max(round(float(sums["count"]) / weight), 1)
    histogram, threshold, threshold_delta = None, None, 0.0
    if labels is not None:
        threshold_delta = _THRESHOLDS_SHARE_OF_DELTA * (delta or default_delta(count))
        threshold = 1 - std * float(ndtri(threshold_delta))
        # Sorted, since the order in which labels first occur is confidential.
        noised = {name: float(sums[f"label {name}"]) for name in sorted(bins)}
        histogram = {name: round(each) for name, each in noised.items() if each >= threshold}
    charge = CensusCharge(key.token("census") if key else "", std / sensitivity, threshold_delta)
    return Census(count, declared_count is not None, histogram, threshold, charge)


def with_length(
    census: Census, lengths: Iterable[float], longest: int, std: float, key: SecretKey | None
) -> Census:
    """Adds the noised mean of `lengths`, one for each unit, as the nearest power of two."""
    sums = {"length": _scalar(sum(min(each / longest, 1) for each in lengths))}
    std *= _LENGTH_NOISE_PER_CENSUS_NOISE
    if key is not None:
        add_noise(sums, std, key, step=0)
    total = max(float(sums["length"]), std)  # Noise must not make long texts seem very short.
    mean = max(min(total / census.count, 1) * longest, _SHORTEST)
    charge = CensusCharge(key.token("length") if key else "", std, 0)
    return replace(census, length=2 ** round(math.log2(mean)), length_charge=charge)


def _scalar(value: float) -> torch.Tensor:
    return torch.tensor([value], dtype=torch.float64, device="cpu")
