"""A sampler chooses each step's records. That of a private run is in `private/plan.py`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Protocol

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    records: Sequence[int]  # may be empty in a private run
    ends_epoch: bool
    seed: int = field(repr=False)  # for dropout, and the choice among a user's records


class BatchSampler(Protocol):
    @property
    def steps(self) -> int: ...

    @property
    def batch_size(self) -> int: ...

    def steps_from(self, taken: int = 0) -> Iterator[Step]:
        """Yields the steps after the first `taken`. Each depends on its number alone."""

    def epochs_after(self, taken: int) -> float: ...


@dataclass(frozen=True)
class ShuffleSampler:
    """Each epoch visits each record once. Its last batch may be short, and is a full step."""

    records: int
    batch_size: int
    steps: int
    seed: int
    order_seed: int | None  # None: in the order of the data
    drops_last: bool = False  # if it is short

    def lasting(self, epochs: float) -> "ShuffleSampler":
        return replace(self, steps=share_of(epochs, self._steps_an_epoch))

    @property
    def _steps_an_epoch(self) -> int:
        whole, rest = divmod(self.records, self.batch_size)
        return whole + (rest > 0 and not self.drops_last)

    def _order(self, epoch: int) -> Tensor:
        """Returns the order that Hugging Face's Trainer takes with this seed."""
        if self.order_seed is None:
            return torch.arange(self.records, device="cpu")
        generator = torch.Generator().manual_seed(self.order_seed + epoch)
        return torch.randperm(self.records, generator=generator, device="cpu")

    def steps_from(self, taken: int = 0) -> Iterator[Step]:
        order = None
        for index in range(taken, self.steps):
            epoch, place = divmod(index, self._steps_an_epoch)
            if order is None or place == 0:
                order = self._order(epoch)
            chosen = order[place * self.batch_size : (place + 1) * self.batch_size]
            seed = np.random.SeedSequence([self.seed, epoch, place + 1]).generate_state(1)[0]
            yield Step(index + 1, chosen.tolist(), place + 1 == self._steps_an_epoch, int(seed))

    def epochs_after(self, taken: int) -> float:
        return taken / self._steps_an_epoch


def count_of(count_or_share: float, steps: int) -> int:
    """By Hugging Face's convention, a value below 1 is a share of the run."""
    return share_of(count_or_share, steps) if count_or_share < 1 else int(count_or_share)


def share_of(share: float, steps: int | Fraction) -> int:
    """Rounds up exactly. In floats 0.07 x 100 is just over 7, and would be rounded up to 8."""
    return math.ceil(Fraction(str(share)) * steps)
