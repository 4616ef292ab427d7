"""The plan of steps. The loop, the schedule, the accountant and the progress bar all read it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from truetune.privacy.census import Census
from truetune.privacy.ledger import Ledger
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.randomness import SecretKey

_epsilon_of = lru_cache(maxsize=4)(Ledger.epsilon)  # the bar and the log both ask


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
        """The steps after the first `taken`. Each depends on its number alone."""

    def epochs_after(self, taken: int) -> float: ...

    def epsilon_after(self, taken: int) -> float | None:
        """None when the run is not private."""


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
        return replace(self, steps=math.ceil(_as_typed(epochs) * self._steps_an_epoch))

    @property
    def _steps_an_epoch(self) -> int:
        whole, rest = divmod(self.records, self.batch_size)
        return whole + (rest > 0 and not self.drops_last)

    def _order(self, epoch: int) -> Tensor:
        """The one that Hugging Face's Trainer takes with this seed."""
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

    def epsilon_after(self, taken: int) -> None:
        return None


@dataclass(frozen=True)
class PoissonSampler:
    """Each step draws each record independently, at the rate that the accountant is told."""

    mechanism: Mechanism
    census: Census = field(compare=False)
    units: int = field(repr=False)  # The exact number is confidential: only the sampler reads it.
    steps: int
    delta: float
    key: SecretKey = field(repr=False)
    start: int = 0  # the steps that a checkpoint brought
    spent: Ledger = field(default_factory=Ledger)  # before this process's first step

    @staticmethod
    def steps_in(epochs: float, records: int, batch_size: int) -> int:
        return math.ceil(_as_typed(epochs) * records / batch_size)

    @property
    def batch_size(self) -> int:
        return self.mechanism.expected_batch_size

    @property
    def has_guarantee(self) -> bool:
        return not self.key.is_insecure and math.isfinite(self.epsilon_after(self.steps))

    def steps_from(self, taken: int = 0) -> Iterator[Step]:
        for number in range(taken + 1, self.steps + 1):
            drawn = self.mechanism.sample(self.key, number, self.units).tolist()
            ends_epoch = int(self.epochs_after(number)) > int(self.epochs_after(number - 1))
            yield Step(number, drawn, ends_epoch, self._secret_seed(number))

    def _secret_seed(self, number: int) -> int:
        """Under a known seed, one more record would shift the others' dropout in a known way."""
        word = np.empty(1, "<u8")
        self.key.stream("dropout", number).fill(word)
        return int(word[0])

    def epochs_after(self, taken: int) -> float:
        return taken * self.batch_size / self.census.count

    def epsilon_after(self, taken: int) -> float:
        return _epsilon_of(self.ledger_after(taken), self.delta)

    def ledger_after(self, taken: int) -> Ledger:
        return self.spent.plus(self.mechanism.phase(taken - self.start))


def count_of(count_or_share: float, steps: int) -> int:
    """Hugging Face's convention: a value below 1 is a share of the run."""
    return share_of(count_or_share, steps) if count_or_share < 1 else int(count_or_share)


def share_of(share: float, steps: int) -> int:
    return math.ceil(_as_typed(share) * steps)


def _as_typed(value: float) -> Fraction:
    """In floats 0.07 x 100 is just over 7, and would be rounded up to 8."""
    return Fraction(str(value))
