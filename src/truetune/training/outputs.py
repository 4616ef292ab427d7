"""What a run leaves behind: the model with its guarantee, and the report."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from truetune.errors import TrainingError
from truetune.models.export import export
from truetune.privacy.card import BESIDE_ANOTHER, write_card
from truetune.privacy.statement import write_statement
from truetune.reporting.page import Sample, write_report
from truetune.training.folder import LOG_FILE, replacing_model, run_folder
from truetune.training.gradients import require_finite_weights
from truetune.training.plan import PoissonPlan
from truetune.training.run import Run, Subject

_STOPPED_EARLY = (
    "The weights were saved after step {taken}. When to stop may depend on earlier steps' results, "
    "so epsilon covers every step that was planned."
)


def save_model(subject: Subject, folder: Path, taken: int = 0) -> dict[str, Any] | None:
    """A collective. On the first rank of a private run, gives the statement that was written."""
    ranks, statement = subject.layout.ranks, None
    require_finite_weights(subject.model, ranks)
    try:
        with ExitStack() as exits:
            staging = exits.enter_context(replacing_model(folder)) if ranks.is_first else None
            if staging and isinstance(subject, Run):
                statement = _state_privacy(subject, staging, taken)
            export(subject.model, subject.tokenizer, subject.usage, staging)
    except (OSError, SafetensorError) as error:
        raise TrainingError(f"The model could not be saved to {folder}: {error}") from error
    ranks.wait()
    return statement


def _state_privacy(run: Run, folder: Path, taken: int) -> dict[str, Any] | None:
    if not isinstance(plan := run.plan, PoissonPlan):
        return None
    plan.ledger_after(taken).write(run_folder(run.folder))
    notes = [*run.privacy_notes, *[_STOPPED_EARLY.format(taken=taken)] * (taken < plan.steps)]
    ledger, insecure = plan.ledger_after(plan.steps), plan.key.is_insecure
    users, name = run.settings.users, run.settings.model.model_name_or_path
    statement = write_statement(
        folder,
        plan.mechanism,
        ledger,
        plan.delta,
        plan.records,
        insecure_seed=insecure,
        notes=notes,
        users=users,
    )
    write_card(folder / BESIDE_ANOTHER, statement, Path(name).name if Path(name).exists() else name)
    return statement


def save_report(run: Run, samples: Sequence[Sample], statement: dict[str, Any] | None) -> None:
    if not run.layout.ranks.is_first:
        return
    folder = run_folder(run.folder)
    try:
        lines = (folder / LOG_FILE).read_text(encoding="utf-8").splitlines()
        write_report(
            folder / "report.html",
            title=str(run.folder),
            log=[json.loads(line) for line in lines],
            settings=run.described,
            samples=samples,
            guarantee=statement["guarantee"] if statement else None,
        )
    except OSError as error:
        raise TrainingError(f"The model was saved, but its report was not: {error}") from error
