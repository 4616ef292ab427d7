"""Adds a run to its model's history, or refuses a model for which no epsilon would hold."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import dropwhile
from pathlib import Path
from uuid import uuid4

from torch import nn

from truetune.errors import InputError, PrivacyError
from truetune.models.history import history_of, revision_of, stamped_history, verify_sources
from truetune.models.source import is_commit, loaded_commit, recorded_sources
from truetune.privacy.history import History, HistoryEntry
from truetune.privacy.model_folder import weights_revision
from truetune.privacy.statement import FILE_NAME as STATEMENT_FILE
from truetune.privacy.statement import read_statement
from truetune.privacy.unit import Unit, is_same_unit
from truetune.settings.train import RunSettings
from truetune.training.checkpoint.resume import ResumePoint
from truetune.training.samplers import BatchSampler, PoissonSampler
from truetune.training.terminal import Log


def history_after(
    model: nn.Module,
    settings: RunSettings,
    sampler: BatchSampler,
    start: ResumePoint,
    unit: Unit,
    log: Log,
) -> History:
    """The history of the weights that this run will make, with the run itself last."""
    name, (base, _) = settings.model.model_name_or_path, recorded_sources(model)
    base_name = name if base is None else base.name  # They differ for stored adapters.
    ancestors, resumed_id = _ancestors(model, start)
    today, commit = datetime.now(UTC).date().isoformat(), loaded_commit(model, base_name)
    if commit and (earlier := commit_to_resume(start, base_name)) not in (None, commit):
        raise InputError(
            f"{start.checkpoint} was trained from {base_name} at the revision {earlier}, and this "
            f"run loaded {commit}. Give that revision, or start a new run."
        )
    run = HistoryEntry(resumed_id or uuid4().hex, today, _public_name(base_name), commit)
    if not isinstance(sampler, PoissonSampler):
        return ancestors.plus(run)
    declaration = settings.privacy.base_model_data
    ancestors = ancestors.declaring(declaration, _on_the_same_people(model, ancestors, unit))
    if declaration and all(each.declared != declaration for each in ancestors.runs):
        log(f"--base_model_data has no effect, since {name} has no earlier run that it covers.")
    run = replace(
        run,
        id=resumed_id or sampler.key.token("run", len(ancestors.runs)),
        revision=revision_of(base_name, model),
        private=sampler.has_guarantee,
        unit=unit.name,
        ledger=sampler.ledger_after(sampler.steps),
    )
    history = ancestors.plus(run)
    if sampler.has_guarantee:
        verify_sources(model)
        require_same_base(model)
        ancestors.require_composable(unit.name, name)
        if history.ledger.threshold_delta >= sampler.delta:
            raise PrivacyError(
                f"The censuses of this run and of those that made {name} use up a delta of "
                f"{sampler.delta:g}. Raise --target_delta above {history.ledger.threshold_delta:g}."
            )
    return history


def commit_to_resume(start: ResumePoint, name: str) -> str | None:
    """The commit of the Hub model `name` that the checkpoint's run began from."""
    runs = start.meta.history.runs if start.meta else ()
    is_known = runs and runs[-1].base_model == name and is_commit(runs[-1].revision)
    return runs[-1].revision if is_known else None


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


def notes_on_adapters(model: nn.Module) -> tuple[str, ...]:
    """The statement's base model is the one beneath stored adapters, so a note names those."""
    if (adapters := recorded_sources(model)[1]) is None:
        return ()
    revision = adapters.commit or weights_revision(Path(adapters.name))
    return (f"Training began from the adapters {_public_name(adapters.name)} ({revision}).",)


def _public_name(name: str) -> str:
    return Path(name).resolve().name if Path(name).is_dir() else name


def _on_the_same_people(model: nn.Module, ancestors: History, unit: Unit) -> set[str]:
    """The private runs that a repeated "other_people" is not taken to be about.

    They are those of this process, and those that followed an earlier such declaration.
    """
    since = dropwhile(lambda run: run.declared != "other_people", ancestors.runs)
    later = (run for run in (*since, *stamped_history(model).runs) if run.declared is None)
    return {run.id for run in later if run.private and is_same_unit(run.unit or "", unit.name)}


def _ancestors(model: nn.Module, start: ResumePoint) -> tuple[History, str | None]:
    """The earlier runs of the model and of the checkpoint, and the id of the run that goes on."""
    ancestors = history_of(model)
    if start.meta is None or not start.meta.history.runs:
        return ancestors, None
    *earlier, resumed = start.meta.history.runs
    if any(run.id == resumed.id for run in stamped_history(model).runs):
        # The checkpoint replaces what that run did to the model, and its ledger goes on.
        ancestors = ancestors.without(resumed.id)
    is_an_ancestor = any(run.id == resumed.id for run in ancestors.runs)
    return History.merged(
        [History(tuple(earlier)), ancestors]
    ), None if is_an_ancestor else resumed.id
