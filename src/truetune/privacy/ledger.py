"""The steps whose results were ever stored. It is written first, so it is never behind."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from truetune.errors import InputError
from truetune.privacy.accounting import Phase
from truetune.storage import read_versioned, write_atomically

FILE_NAME = "ledger.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Ledger:
    phases: tuple[Phase, ...] = ()

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)

    def plus(self, phase: Phase) -> "Ledger":
        earlier, steps = list(self.phases), phase.steps
        settings = phase.noise_multiplier, phase.sample_rate
        if earlier and (earlier[-1].noise_multiplier, earlier[-1].sample_rate) == settings:
            steps += earlier.pop().steps
        return Ledger((*earlier, Phase(*settings, steps))) if steps else self

    def joined(self, other: "Ledger") -> "Ledger":
        """Covers both: the longer, if it goes on from the shorter, and else one after the other."""
        if self._starts_with(other):
            return self
        return other if other._starts_with(self) else Ledger(self.phases + other.phases)

    def _starts_with(self, start: "Ledger") -> bool:
        count = len(start.phases)
        if count == 0 or count > len(self.phases):
            return count == 0
        ours, theirs = self.phases[count - 1], start.phases[-1]
        goes_on = ours.steps >= theirs.steps and replace(ours, steps=theirs.steps) == theirs
        return goes_on and self.phases[: count - 1] == start.phases[:-1]

    def write(self, folder: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, "phases": [asdict(p) for p in self.phases]}
        write_atomically(folder / FILE_NAME, json.dumps(stored, indent=2))

    @classmethod
    def read(cls, folder: Path) -> "Ledger":
        """Empty if the folder has none."""
        if not (path := folder / FILE_NAME).exists():
            return cls()
        return cls.of(read_versioned(path, FORMAT_VERSION).get("phases"), path)

    @classmethod
    def of(cls, phases: object, path: Path) -> "Ledger":
        try:
            return cls(tuple(Phase(**phase) for phase in phases))  # type: ignore[attr-defined]
        except (TypeError, InputError) as error:
            raise InputError(f'{path}: "phases" is damaged. Restore the original.') from error


class Accountant:
    """Adds each step that is noised to a ledger."""

    def __init__(self, spent: Ledger) -> None:
        self.ledger = spent

    def charge(self, phase: Phase) -> None:
        self.ledger = self.ledger.plus(phase)
