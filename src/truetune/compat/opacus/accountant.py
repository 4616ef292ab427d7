"""Counts the steps taken so far, with the interface of Opacus's accountants."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from itertools import starmap
from typing import Any

from truetune.errors import PrivacyError
from truetune.privacy.accounting import Phase, epsilon_of_phases
from truetune.privacy.ledger import Ledger


class Accountant:
    """Its epsilon covers every step that it was charged or has loaded."""

    def __init__(self) -> None:
        self.history: list[tuple[float, float, int]] = []  # noise multiplier, sample rate, steps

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


@dataclass(frozen=True)
class Target:
    """Holds the budget that `make_private_with_epsilon` calibrated the noise for."""

    epsilon: float
    delta: float
    planned: Ledger  # It holds the steps before the call, and those that it planned.

    def require_budget(self, accountant: Accountant, step: Phase) -> None:
        """Refuses a step after which more than the target would be spent."""
        after = Ledger(tuple(accountant.phases)).plus(step)
        if self.planned.joined(after) == self.planned:
            return
        # A scheduler or a checkpoint may have changed the noise, so the plan no longer tells.
        is_past_the_plan = after.joined(self.planned) == after
        if is_past_the_plan or after.epsilon(self.delta) > self.epsilon:
            raise PrivacyError(
                f"Step {after.steps:,} would spend more than target_epsilon={self.epsilon:g}, "
                f"whose noise was set for {self.planned.steps:,} steps. Give "
                "make_private_with_epsilon all the epochs that the loop runs, or use make_private."
            )
