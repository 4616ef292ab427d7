"""Counts the steps that a run has noised, and states an epsilon only if it covers them all."""

from typing import Any

from truetune.errors import PrivacyError
from truetune.privacy.accounting.epsilon import Phase
from truetune.privacy.history import History
from truetune.privacy.statement import statement_of
from truetune.privacy.unit import Unit
from truetune.training.private.plan import PrivacyPlan


class Accountant:
    """`ledger` holds every charge that the weights may depend on. Checkpoints store it."""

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
