"""The steps taken so far, kept as Opacus's accountants keep them."""

from collections.abc import Mapping
from dataclasses import astuple
from itertools import starmap
from typing import Any

from truetune.privacy.accounting import Phase, epsilon_of_phases
from truetune.privacy.ledger import Ledger

History = list[tuple[float, float, int]]  # noise multiplier, sample rate, steps


class Accountant:
    def __init__(self) -> None:
        self.history: History = []

    def __len__(self) -> int:
        return sum(steps for _, _, steps in self.history)

    @classmethod
    def mechanism(cls) -> str:
        return "pld"

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        self.charge(Phase(float(noise_multiplier), float(sample_rate), 1))

    def charge(self, phase: Phase) -> None:
        """Adds to `history` in place, since users may hold that list or edit it."""
        last = Ledger(tuple(starmap(Phase, self.history[-1:])))
        self.history[-1:] = map(astuple, last.plus(phase).phases)

    @property
    def phases(self) -> list[Phase]:
        return [Phase(*entry) for entry in self.history]

    def get_epsilon(self, delta: float) -> float:
        return epsilon_of_phases(self.phases, delta)

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self.history), "mechanism": self.mechanism()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Never forgets a step: going back to a checkpoint does not undo what was seen since."""
        loaded = [(float(noise), float(rate), int(n)) for noise, rate, n in state["history"]]
        theirs, ours = (Ledger(tuple(starmap(Phase, each))) for each in (loaded, self.history))
        self.history = [astuple(phase) for phase in theirs.joined(ours).phases]
