"""A private run's plan, which is fixed before its first step, with its sampler and accountant."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from math import isfinite
from typing import Any

import numpy as np

from truetune.errors import PrivacyError
from truetune.privacy.accounting.epsilon import Phase
from truetune.privacy.census import Census
from truetune.privacy.history import History
from truetune.privacy.ledger import HeadCharge, Ledger
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.randomness import SecretKey
from truetune.privacy.statement import statement_of
from truetune.privacy.unit import Unit
from truetune.training.checkpoint.resume import ResumePoint
from truetune.training.samplers import Step

_epsilon_of = lru_cache(maxsize=4)(Ledger.epsilon)  # The bar and the log both ask.


@dataclass(frozen=True)
class HeadPlan:
    charge: HeadCharge
    sample_rate: float  # It saves time, and the accountant takes it to be 1.


@dataclass(frozen=True)
class PrivacyPlan:
    """The draws, the noise and the charge all derive from this, and so cannot disagree."""

    mechanism: Mechanism
    steps: int
    delta: float
    census: Census = field(compare=False)
    start: ResumePoint = field(compare=False)
    key: SecretKey = field(repr=False)
    head: HeadPlan | None = None  # that this process fits before its first step

    def __post_init__(self) -> None:
        if self.mechanism.sample_rate != self.batch_size / self.census.count:
            raise PrivacyError("The sample rate does not follow from the census.")

    @property
    def batch_size(self) -> int:
        return self.mechanism.expected_batch_size

    @property
    def stored(self) -> Ledger:
        """The census, and what earlier processes stored, count even if this one stores nothing."""
        return self.start.spent.joined(self.census.ledger)

    @property
    def spent(self) -> Ledger:
        """What is charged before this process's first step."""
        return self.stored.with_charges_of(Ledger(heads=(self.head.charge,) if self.head else ()))

    def ledger_after(self, taken: int) -> Ledger:
        return self.spent.plus(self.mechanism.phase(taken - min(self.start.step, self.steps)))

    def epsilon_after(self, taken: int) -> float:
        return _epsilon_of(self.ledger_after(taken), self.delta)

    @property
    def has_guarantee(self) -> bool:
        return not self.key.is_insecure and isfinite(self.epsilon_after(self.steps))


@dataclass(frozen=True)
class PoissonSampler:
    """Each step draws each unit independently, at the rate that the accountant is told."""

    plan: PrivacyPlan
    units: int = field(repr=False)  # The exact number is confidential.

    @property
    def steps(self) -> int:
        return self.plan.steps

    @property
    def batch_size(self) -> int:
        return self.plan.batch_size

    def steps_from(self, taken: int = 0) -> Iterator[Step]:
        for number in range(taken + 1, self.steps + 1):
            drawn = self.plan.mechanism.sample(self.plan.key, number, self.units).tolist()
            ends_epoch = int(self.epochs_after(number)) > int(self.epochs_after(number - 1))
            # Under a known seed, one more unit would shift the others' dropout in a known way.
            secret_seed = np.empty(1, "<u8")
            self.plan.key.stream("dropout", number).fill(secret_seed)
            yield Step(number, drawn, ends_epoch, int(secret_seed[0]))

    def epochs_after(self, taken: int) -> float:
        return taken * self.batch_size / self.plan.census.count


class Accountant:
    """Counts the steps that were noised, and states an epsilon only if it covers them all.

    `ledger` holds every charge that the weights may depend on. Checkpoints store it.
    """

    def __init__(self, plan: PrivacyPlan) -> None:
        self.plan, self.ledger = plan, plan.spent

    def charge(self, phase: Phase) -> None:
        self.ledger = self.ledger.plus(phase)

    def require_charged(self, history: History, taken: int) -> None:
        """Refuses weights unless all `taken` steps were noised and `history` covers them."""
        charged = history.runs[-1].ledger
        if charged.joined(self.ledger) != charged:
            raise PrivacyError("More steps were taken than were planned, so no epsilon is stated.")
        if self.ledger.steps < self.plan.ledger_after(taken).steps:
            raise PrivacyError("A step was taken without noise, so no epsilon is stated.")

    def statement(self, history: History, unit: Unit, taken: int, **details: Any) -> dict[str, Any]:
        self.require_charged(history, taken)
        plan = self.plan
        details["insecure_seed"] = plan.key.is_insecure
        return statement_of(history, plan.mechanism, plan.delta, unit, plan.census, **details)
