"""What a run has been charged: its censuses, its private heads and its steps.

The ledger is written before any result that it covers, so it is never behind.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from truetune.errors import InputError
from truetune.privacy.accounting.calibration import noise_for
from truetune.privacy.accounting.epsilon import Phase, check_delta, epsilon_of_phases
from truetune.storage import read_versioned, write_atomically

LEDGER_FILE = "ledger.json"
FORMAT_VERSION = 2
# The accountant composes a plan that is fixed in advance, but a run's plan follows from its census.
# That raises the true delta by up to a fifth (benchmarks/census.py), so a larger margin is kept.
_DELTA_MARGIN_AFTER_A_CENSUS = 1.5


@dataclass(frozen=True)
class CensusCharge:
    """The cost of one Gaussian release over all units. However often it is used, it counts once."""

    id: str
    noise_multiplier: float
    threshold_delta: float  # the chance that it releases a label which only one unit holds

    def __post_init__(self) -> None:
        if not (0 <= self.threshold_delta < 1 and self.noise_multiplier >= 0):
            raise InputError("A census has a noise of 0 or more, and a delta below 1.")


@dataclass(frozen=True)
class HeadCharge:
    """The cost of a private head, which is that of one Gaussian release over all units."""

    id: str
    noise_multiplier: float

    def __post_init__(self) -> None:
        Phase(self.noise_multiplier, 1.0, 1)  # The accountant has limits on the noise.


@dataclass(frozen=True)
class Ledger:
    """The one type for privacy spent. Runs, histories and shared budgets all hold it."""

    phases: tuple[Phase, ...] = ()  # of training steps
    censuses: tuple[CensusCharge, ...] = ()
    heads: tuple[HeadCharge, ...] = ()

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)

    @property
    def all_phases(self) -> tuple[Phase, ...]:
        """To the accountant, a census or a head is one step that draws every unit."""
        noises = (
            each.noise_multiplier for charges in (self.censuses, self.heads) for each in charges
        )
        return (*(Phase(noise, 1.0, 1) for noise in noises), *self.phases)

    @property
    def threshold_delta(self) -> float:
        return sum(each.threshold_delta for each in self.censuses)

    @property
    def delta_margin(self) -> float:
        return _DELTA_MARGIN_AFTER_A_CENSUS if self.censuses else 1.0

    def delta_left(self, delta: float) -> float:
        """Returns what the accountant may use of `delta`."""
        return (delta - self.threshold_delta) / self.delta_margin

    def epsilon(self, delta: float) -> float:
        """Returns an upper bound for everything charged."""
        check_delta(delta, self.steps)
        if delta <= self.threshold_delta:
            return math.inf
        return epsilon_of_phases(self.all_phases, self.delta_left(delta))

    def noise_for(self, epsilon: float, sample_rate: float, steps: int, delta: float) -> float:
        """Returns the noise with which further steps keep the whole ledger within `epsilon`."""
        return noise_for(epsilon, sample_rate, steps, self.delta_left(delta), self.all_phases)

    def plus(self, phase: Phase) -> "Ledger":
        earlier, steps = list(self.phases), phase.steps
        settings = phase.noise_multiplier, phase.sample_rate
        if earlier and (earlier[-1].noise_multiplier, earlier[-1].sample_rate) == settings:
            steps += earlier.pop().steps
        return replace(self, phases=(*earlier, Phase(*settings, steps))) if steps else self

    def with_charges_of(self, other: "Ledger") -> "Ledger":
        """Adds the other's censuses and heads, but not its steps. Each counts once."""
        censuses, heads = self.censuses + other.censuses, self.heads + other.heads
        return Ledger(self.phases, tuple(dict.fromkeys(censuses)), tuple(dict.fromkeys(heads)))

    @classmethod
    def composed(cls, ledgers: Iterable["Ledger"]) -> "Ledger":
        """Adds up the cost of separate runs on the same units."""
        total = cls()
        for each in ledgers:
            total = replace(total, phases=total.phases + each.phases).with_charges_of(each)
        return total

    def joined(self, other: "Ledger") -> "Ledger":
        """Covers both: the longer if it continues the other, and else their sum."""
        if self._starts_with(other):
            return self.with_charges_of(other)
        if other._starts_with(self):
            return other.with_charges_of(self)
        return Ledger.composed([self, other])

    def _starts_with(self, start: "Ledger") -> bool:
        count = len(start.phases)
        if count == 0 or count > len(self.phases):
            return count == 0
        ours, theirs = self.phases[count - 1], start.phases[-1]
        goes_on = ours.steps >= theirs.steps and replace(ours, steps=theirs.steps) == theirs
        return goes_on and self.phases[: count - 1] == start.phases[:-1]

    def write(self, folder: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_atomically(folder / LEDGER_FILE, json.dumps(stored, indent=2))

    @classmethod
    def read(cls, folder: Path) -> "Ledger":
        """Returns an empty ledger if the folder has none."""
        if not (path := folder / LEDGER_FILE).exists():
            return cls()
        return cls.of(read_versioned(path, FORMAT_VERSION), path)

    @classmethod
    def of(cls, stored: Mapping[str, Any], source: object) -> "Ledger":
        try:
            return cls(  # Format 1 had only phases.
                tuple(Phase(**phase) for phase in stored["phases"]),
                tuple(CensusCharge(**each) for each in stored.get("censuses", ())),
                tuple(HeadCharge(**each) for each in stored.get("heads", ())),
            )
        except (AttributeError, KeyError, TypeError, InputError) as error:
            raise InputError(f'{source}: "phases" is damaged. Restore the original.') from error
