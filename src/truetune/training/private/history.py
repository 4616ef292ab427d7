"""Adds a run to its model's history, or refuses a model for which no epsilon would hold."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import dropwhile
from pathlib import Path
from uuid import uuid4

from torch import nn

from truetune.errors import PrivacyError
from truetune.models.history import history_of, revision_of, stamped_history, verify_sources
from truetune.models.source import loaded_commit, recorded_sources
from truetune.privacy.history import History, HistoryEntry
from truetune.privacy.model_folder import weights_revision
from truetune.privacy.statement import STATEMENT_FILE, read_statement
from truetune.privacy.unit import Unit, is_same_unit
from truetune.settings.train import RunSettings
from truetune.training.checkpoint.resume import ResumePoint
from truetune.training.private.plan import PrivacyPlan
from truetune.training.terminal import Log


def history_after(
    model: nn.Module,
    settings: RunSettings,
    plan: PrivacyPlan | None,
    start: ResumePoint,
    unit: Unit,
    log: Log,
) -> History:
    """Returns the weights' history with this run last, charged for its whole plan."""
    name, base_name = settings.model.model_name_or_path, base_name_of(model, settings)
    ancestors, resumed_id = _ancestors(model, start)
    today, commit = datetime.now(UTC).date().isoformat(), loaded_commit(model, base_name)
    run = HistoryEntry(resumed_id or uuid4().hex, today, public_name(base_name), commit)
    if plan is None:
        return ancestors.plus(run)
    declaration = settings.privacy.base_model_data
    ancestors = ancestors.declaring(declaration, _on_the_same_users(model, ancestors, unit))
    if declaration and all(each.declared != declaration for each in ancestors.runs):
        log(f"--base_model_data has no effect, since {name} has no earlier run that it covers.")
    run = replace(
        run,
        id=resumed_id or plan.key.token("run", len(ancestors.runs)),
        revision=revision_of(base_name, model),
        private=plan.has_guarantee,
        unit=unit.name,
        ledger=plan.ledger_after(plan.steps),
    )
    history = ancestors.plus(run)
    if plan.has_guarantee:
        verify_sources(model)
        require_same_base(model)
        ancestors.require_composable(unit.name, name)
        if history.ledger.threshold_delta >= plan.delta:
            raise PrivacyError(
                f"The censuses of this run and of those that made {name} use up a delta of "
                f"{plan.delta:g}. Raise --target_delta above {history.ledger.threshold_delta:g}."
            )
    return history


def base_name_of(model: nn.Module, settings: RunSettings) -> str:
    """Stored adapters are not the base model: it lies beneath them."""
    base, _ = recorded_sources(model)
    return settings.model.model_name_or_path if base is None else base.name


def require_same_base(model: nn.Module) -> None:
    """Refuses a private run's stored adapters if the folder of their base model has changed."""
    base, adapters = recorded_sources(model)
    if base is None or base.commit or adapters is None:
        return
    if not (statement := adapters.file(STATEMENT_FILE)):
        return
    stated = read_statement(statement.parent).get("base_model", {}).get("revision")
    if stated and weights_revision(Path(base.name)) != stated:
        raise PrivacyError(
            f"The weights in {base.name} are not those that the adapters in {adapters.name} were "
            "trained on, so the guarantee would not cover the two together. Restore the base model."
        )


def public_name(name: str) -> str:
    return Path(name).resolve().name if Path(name).is_dir() else name


def _on_the_same_users(model: nn.Module, ancestors: History, unit: Unit) -> set[str]:
    """Returns the private runs that a repeated "other_people" is not taken to be about.

    They are those of this process, and those that followed an earlier such declaration.
    """
    since = dropwhile(lambda run: run.declared != "other_people", ancestors.runs)
    later = (run for run in (*since, *stamped_history(model).runs) if run.declared is None)
    return {run.id for run in later if run.private and is_same_unit(run.unit or "", unit.name)}


def _ancestors(model: nn.Module, start: ResumePoint) -> tuple[History, str | None]:
    """Returns the earlier runs of the model and the checkpoint, and the id of the resumed run."""
    ancestors = history_of(model)
    if start.meta is None or not start.meta.history.runs:
        return ancestors, None
    *earlier, resumed = start.meta.history.runs
    if any(run.id == resumed.id for run in stamped_history(model).runs):
        # The checkpoint replaces what that run did to the model, and its ledger goes on.
        ancestors = ancestors.without(resumed.id)
    is_an_ancestor = any(run.id == resumed.id for run in ancestors.runs)
    merged = History.merged([History(tuple(earlier)), ancestors])
    return merged, None if is_an_ancestor else resumed.id
