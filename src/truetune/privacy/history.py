"""The history of a model: every run of truetune that its weights have been through."""

from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from truetune.errors import InputError, PrivacyError
from truetune.privacy.ledger import Ledger
from truetune.privacy.unit import is_same_unit

HISTORY_FILE = "truetune_history.json"
HISTORY_VERSION = 2
# The history is repeated under this key in the model's config, which outlasts a copy that is made
# with plain transformers or peft.
CONFIG_KEY = "truetune_history"


@dataclass(frozen=True)
class HistoryEntry:
    id: str
    date: str | None = None  # Format 1 did not record the date or the base model.
    base_model: str | None = None
    revision: str | None = None  # of the base model
    private: bool = False  # The run has a guarantee, for `unit` and at the cost of `ledger`.
    unit: str | None = None
    ledger: Ledger = field(default_factory=Ledger)
    declared: str | None = None  # --base_model_data, as a later run gave it

    @property
    def in_words(self) -> str:
        when = f" on {self.date}" if self.date else ""
        how = f"privately, for one {self.unit}" if self.private else "without privacy"
        return f"trained{when} {how}"


@dataclass(frozen=True)
class History:
    runs: tuple[HistoryEntry, ...] = ()  # oldest first

    def plus(self, run: HistoryEntry) -> "History":
        return History((*self.runs, run))

    def without(self, run_id: str) -> "History":
        return History(tuple(run for run in self.runs if run.id != run_id))

    @classmethod
    def merged(cls, histories: Iterable["History"]) -> "History":
        """Each run once, with the declaration of its first copy and a ledger that covers all."""
        runs: dict[str, HistoryEntry] = {}
        for run in (run for history in histories for run in history.runs):
            first = runs.get(run.id, run)
            runs[run.id] = replace(first, ledger=first.ledger.joined(run.ledger))
        return cls(tuple(runs.values()))

    def declaring(self, declaration: str | None, composed: Container[str] = ()) -> "History":
        """The history as a new run sees it. The runs with the ids `composed` stay undeclared.

        "public" is a fact about an earlier run, and is handed on. "other_people" is said of the new
        run's data, so each run must say it again.
        """

        def declared(run: HistoryEntry) -> str | None:
            if run.declared == "public":
                return run.declared
            is_covered = declaration == "other_people" or not run.private
            return declaration if is_covered and run.id not in composed else None

        return History(tuple(replace(run, declared=declared(run)) for run in self.runs))

    @property
    def undeclared(self) -> list[HistoryEntry]:
        """The runs that are taken to have seen the same people as the latest."""
        return [run for run in self.runs if run.declared is None]

    @property
    def ledger(self) -> Ledger:
        return Ledger.composed(run.ledger for run in self.undeclared)

    def require_composable(self, unit: str, model: str) -> None:
        """Refuses a run for this `Unit.name` if no epsilon would hold after the earlier ones."""
        for run in self.undeclared:
            if not run.private:
                raise PrivacyError(
                    f"{model} was already {run.in_words}, so no epsilon would hold for those "
                    "records. Start from the pretrained model. If that run's data was public or "
                    "held other people, declare it: --base_model_data public, or other_people."
                )
            if not is_same_unit(run.unit or "", unit):
                raise PrivacyError(
                    f"{model} was {run.in_words}, and this run is for one {unit}, so their "
                    "epsilons cannot be composed. Protect the same unit. If that run's data held "
                    "other people, declare it: --base_model_data other_people."
                )

    def stored(self) -> dict[str, Any]:
        return {"format_version": HISTORY_VERSION, "runs": [asdict(run) for run in self.runs]}

    @classmethod
    def of(cls, stored: Any, source: object) -> "History":
        try:
            version, runs = stored["format_version"], stored["runs"]
            if version <= HISTORY_VERSION:
                each = (run | {"ledger": Ledger.of(run["ledger"], source)} for run in runs)
                return cls(tuple(HistoryEntry(**run) for run in each))
        except (KeyError, TypeError) as error:
            raise InputError(f"{source}: the history is damaged. Restore the original.") from error
        raise InputError(f"{source} has a history of format version {version}. Upgrade truetune.")
