"""Adds a run to its model's history, or refuses a model for which no epsilon would hold."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import dropwhile
from pathlib import Path
from uuid import uuid4

from torch import nn

from truetune.errors import PrivacyError
from truetune.models.history import history_of, revision_of, stamped_history, verify_sources
from truetune.privacy.history import History, HistoryEntry
from truetune.privacy.unit import Unit, is_same_unit
from truetune.settings.train import RunSettings
from truetune.training.plan import Plan, PoissonPlan
from truetune.training.resuming import Start
from truetune.training.terminal import Say


def history_after(
    model: nn.Module, settings: RunSettings, plan: Plan, start: Start, unit: Unit, say: Say
) -> History:
    """The history of the weights that this run will make, with the run itself last."""
    name = settings.model.model_name_or_path
    ancestors, resumed_id = _ancestors(model, start)
    public_name = Path(name).resolve().name if Path(name).is_dir() else name
    run = HistoryEntry(resumed_id or uuid4().hex, datetime.now(UTC).date().isoformat(), public_name)
    if not isinstance(plan, PoissonPlan):
        return ancestors.plus(run)
    declaration = settings.privacy.base_model_data
    ancestors = ancestors.declaring(declaration, _on_the_same_people(model, ancestors, unit))
    if declaration and all(each.declared != declaration for each in ancestors.runs):
        say(f"--base_model_data has no effect, since {name} has no earlier run that it covers.")
    run = replace(
        run,
        id=resumed_id or plan.key.token("run", len(ancestors.runs)),
        revision=revision_of(name),
        private=plan.has_guarantee,
        unit=unit.name,
        ledger=plan.ledger_after(plan.steps),
    )
    history = ancestors.plus(run)
    if plan.has_guarantee:
        verify_sources(model)
        ancestors.require_composable(unit.name, name)
        if history.ledger.threshold_delta >= plan.delta:
            raise PrivacyError(
                f"The censuses of this run and of those that made {name} use up a delta of "
                f"{plan.delta:g}. Raise --target_delta above {history.ledger.threshold_delta:g}."
            )
    return history


def _on_the_same_people(model: nn.Module, ancestors: History, unit: Unit) -> set[str]:
    """The private runs that a repeated "other_people" is not taken to be about.

    They are those of this process, and those that followed an earlier such declaration.
    """
    since = dropwhile(lambda run: run.declared != "other_people", ancestors.runs)
    later = (run for run in (*since, *stamped_history(model).runs) if run.declared is None)
    return {run.id for run in later if run.private and is_same_unit(run.unit or "", unit.name)}


def _ancestors(model: nn.Module, start: Start) -> tuple[History, str | None]:
    """The earlier runs of the model and of the checkpoint, and the id of the run that goes on."""
    ancestors = history_of(model)
    if start.progress is None or not start.progress.history.runs:
        return ancestors, None
    *earlier, resumed = start.progress.history.runs
    if any(run.id == resumed.id for run in stamped_history(model).runs):
        # The checkpoint replaces what that run did to the model, and its ledger goes on.
        ancestors = ancestors.without(resumed.id)
    is_an_ancestor = any(run.id == resumed.id for run in ancestors.runs)
    return History.merged(
        [History(tuple(earlier)), ancestors]
    ), None if is_an_ancestor else resumed.id
