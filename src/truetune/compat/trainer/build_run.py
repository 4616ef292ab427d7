"""Builds the run for one call of `Trainer.train`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from transformers import SchedulerType

from truetune.backend.architectures import unwrapped
from truetune.compat.trainer.class_weights import weighted
from truetune.compat.trainer.data import DataBuilder
from truetune.compat.trainer.dataset_view import DatasetView
from truetune.compat.trainer.held_out import require_held_out
from truetune.compat.trainer.labels import Labels
from truetune.compat.trainer.unsupported import require_trainable
from truetune.errors import InputError
from truetune.privacy.caveats import CHOSEN_BY_METRIC
from truetune.privacy.unit import Unit
from truetune.training.checkpoint.output_dir import check_folders, check_releasable
from truetune.training.checkpoint.resume import ResumePoint, with_resume
from truetune.training.run import Row, Run
from truetune.training.setup.build import build_run
from truetune.training.setup.summary import described

_CLASSES_OF_THE_SCRIPT = (
    "The script chose the model's classes, so their number and names are treated as public. If it "
    "read them from the records, a rare class shows that some record holds it."
)
_TOKENISED_BY_THE_SCRIPT = (
    "Epsilon is for one sequence of tokens, as the script made it. If the script joined texts and "
    "cut them into blocks, one text changes many blocks, and epsilon does not hold for a text."
)


def may_overwrite(arguments: Any) -> bool:
    """As in transformers, a script replaces its earlier model unless it says otherwise."""
    return getattr(arguments, "overwrite_output_dir", None) is not False


def run_for(trainer: Any, data: DataBuilder, labels: Labels | None, resume: Any) -> Run:
    """A collective."""
    settings, arguments = with_resume(data.settings, resume), trainer.args
    require_held_out(trainer, data)
    require_trainable(data.bundle.model)
    start, may_replace = ResumePoint.find(settings), may_overwrite(arguments)
    if resume and not (start.checkpoint or start.continues_folder):
        may_replace = False  # The script did not mean to replace a finished model.
    check_folders(settings, may_replace or start.continues_folder)
    if settings.privacy.enabled and (base := getattr(trainer.model, "name_or_path", "")):
        check_releasable(settings.output.output_dir, base)
    if trainer.model_init and trainer.state.global_step and not start.checkpoint:
        raise InputError("model_init is called once. For a fresh model, make a new Trainer.")
    dataset, census = trainer.train_dataset, None
    if labels is not None and settings.privacy.enabled:
        labels.require_released(start)
        if labels.census and labels.census.charge and start.census is None:
            # The head came from that census, whichever records are trained on now.
            spent = start.spent.joined(labels.census.ledger)
            start = replace(start, spent=spent)
            census = labels.census if labels.counted is dataset else None
    if labels is not None:
        dataset = labels.applied(dataset, is_for_training=True)
    rows = DatasetView.of(dataset, "train_dataset")
    bundle, loader = data.for_training(rows)
    bundle, census, weight_notes, weight_rows = weighted(
        bundle, loader, data, labels, start, census
    )
    unit = Unit("one element of train_dataset", **settings.users)
    run = build_run(bundle, loader, settings, start, unit, data.log, census)
    if run.is_private:
        notes = (*run.privacy_notes, *_privacy_notes(trainer, data, labels, rows), *weight_notes)
        run = replace(run, privacy_notes=notes)
    return replace(run, described=_described(run, trainer, weight_rows))


def _privacy_notes(
    trainer: Any, data: DataBuilder, labels: Labels | None, rows: DatasetView
) -> Iterator[str]:
    """Gives notes for the summary and the statement. No record's values decide which."""
    if trainer.args.metric_for_best_model:
        yield CHOSEN_BY_METRIC
    model = unwrapped(trainer.model)
    is_classifier = any(kind.__name__.endswith("Classification") for kind in type(model).__mro__)
    num_labels = getattr(getattr(model, "config", None), "num_labels", 0)
    if labels is None and is_classifier and num_labels > 1:
        yield _CLASSES_OF_THE_SCRIPT
    is_tokenised = isinstance(rows.first, Mapping) and "input_ids" in rows.first
    if data.is_causal and is_tokenised and not data.settings.protects_users:
        yield _TOKENISED_BY_THE_SCRIPT


def _described(run: Run, trainer: Any, more: tuple[Row, ...]) -> tuple[Row, ...]:
    """Gives the run's summary, with the script's own optimizer and schedule."""
    optimizer, schedule = trainer.given_optimizers
    kind, options = trainer.optimizer_cls_and_kwargs or (optimizer and type(optimizer), {})
    rows = dict(described(run, more))
    if kind:
        clipping = run.optimizer_config.max_grad_norm
        rows["optimizer"] = f"the script's {getattr(kind, '__name__', 'own')}"
        rows["optimizer"] += f", step clipped to {clipping:g}" if clipping else ""
    if optimizer or "lr" in options:
        rows["learning rate"] = "the optimizer's own"
    if schedule:
        rows["schedule"] = f"the script's {type(schedule).__name__}"
    elif run.optimizer_config.schedule == "linear":  # It also stands for transformers' others.
        name = SchedulerType(trainer.args.lr_scheduler_type).value
        rows["schedule"] = rows["schedule"].replace("linear", name)
    return tuple(rows.items())
