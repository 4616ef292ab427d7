"""What a model has been through in this process, whichever Trainer trained it.

It is written on every module as plain values, so it follows copies, new adapters and merges.
"""

from dataclasses import astuple, dataclass
from functools import reduce
from uuid import uuid4

from torch import nn

from truetune.errors import PrivacyError
from truetune.privacy.accounting import Phase
from truetune.privacy.ledger import Ledger
from truetune.privacy.statement import notes_on_source
from truetune.training.plan import PoissonPlan
from truetune.training.run import Run

_STAMP = "_truetune_history"
_TRAINED_OPENLY = (
    "The model was first trained without privacy on other records, which epsilon does not protect."
)


@dataclass(frozen=True)
class History:
    runs: frozenset[str]  # the last to have changed each part of the model
    spent: Ledger
    exposed: frozenset[str]  # the records that it has seen with no guarantee

    @classmethod
    def of(cls, model: nn.Module) -> "History":
        stamps = sorted({vars(each)[_STAMP] for each in model.modules() if _STAMP in vars(each)})
        phases = (Phase(*phase) for _, phases, _ in stamps for phase in phases)
        return cls(
            frozenset(run for run, _, _ in stamps),
            reduce(Ledger.plus, phases, Ledger()),
            frozenset(records for _, _, exposed in stamps for records in exposed),
        )

    def notes_for(self, run: Run) -> list[str]:
        """What the run's epsilon leaves out. Refuses a run whose own records it would not cover."""
        if not _has_secrets(run):
            return []
        if _records_of(run) in self.exposed and not run.start.checkpoint:
            raise PrivacyError(
                "This model was already trained without privacy on records like train_dataset's, "
                "so no epsilon would hold. Load the pretrained model again. If those were other, "
                "public records, save the model and load that."
            )
        source = notes_on_source(run.settings.model.model_name_or_path)
        return [_TRAINED_OPENLY] * bool(self.exposed) + source

    def continued_by(self, run: Run) -> "History":
        """Charges the model for the run's whole plan, however soon it stops."""
        plan = run.plan
        spent = plan.ledger_after(plan.steps) if isinstance(plan, PoissonPlan) else self.spent
        exposed = self.exposed if _has_secrets(run) else self.exposed | {_records_of(run)}
        stamp = uuid4().hex, tuple(map(astuple, spent.phases)), tuple(sorted(exposed))
        for module in run.model.modules():
            vars(module)[_STAMP] = stamp
        return History.of(run.model)


def _has_secrets(run: Run) -> bool:
    return isinstance(run.plan, PoissonPlan) and not run.plan.key.is_insecure


def _records_of(run: Run) -> str:
    return str(run.identity.must_match["records"])
