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
        # Not `Ledger.plus`: users may edit `history`, and a step must not fail on Phase's limits.
        same = bool(self.history) and self.history[-1][:2] == (noise_multiplier, sample_rate)
        earlier = self.history.pop()[2] if same else 0
        self.history.append((float(noise_multiplier), float(sample_rate), earlier + 1))

    def get_epsilon(self, delta: float) -> float:
        return epsilon_of_phases([Phase(*entry) for entry in self.history], delta)

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self.history), "mechanism": self.mechanism()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Never forgets a step: going back to a checkpoint does not undo what was seen since."""
        loaded = [(float(noise), float(rate), int(n)) for noise, rate, n in state["history"]]
        theirs, ours = (Ledger(tuple(starmap(Phase, each))) for each in (loaded, self.history))
        self.history = [astuple(phase) for phase in theirs.joined(ours).phases]
