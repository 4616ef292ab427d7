"""What `eval_dataset` must be for the choices that are made on it."""

from collections.abc import Mapping
from typing import Any

from transformers import EarlyStoppingCallback

from truetune.backend.rng import seeded
from truetune.compat.trainer.dataset_view import DatasetView
from truetune.compat.trainer.overlap import Comparison
from truetune.errors import InputError, PrivacyError


def require_held_out(trainer: Any, is_private: bool, user_column: str | None) -> None:
    """A private run chooses its weights only on records, and users, that it does not train on."""
    arguments, held_out = trainer.args, trainer.eval_dataset
    if held_out is None and (arguments.eval_strategy != "no" or arguments.eval_on_start):
        raise InputError("eval_strategy and eval_on_start need records. Pass eval_dataset.")
    if held_out is None:
        return
    parts = {"eval_dataset": held_out}
    if isinstance(held_out, Mapping):
        parts = {f'eval_dataset["{name}"]': part for name, part in held_out.items()}
    if arguments.eval_strategy != "no":  # What cannot be read must not stop the run halfway.
        for name, part in parts.items():
            DatasetView.of(part, name)
    if not is_private or (choice := _choice_by_score(trainer)) is None:
        return
    comparison = Comparison.for_trainer(trainer, user_column)
    train = DatasetView.of(trainer.train_dataset, "train_dataset")
    for name, part in parts.items():
        with seeded(0):  # A data set may draw random numbers as it is read.
            overlap = comparison.overlap(DatasetView.of(part, name), train)
        if overlap:
            raise PrivacyError(
                f"{overlap}, so {choice} would read private records without noise. "
                "Hold other records out."
            )


def _choice_by_score(trainer: Any) -> str | None:
    """The setting by which scores decide which weights are released, if there is one."""
    arguments = trainer.args
    if any(isinstance(each, EarlyStoppingCallback) for each in trainer.callback_handler.callbacks):
        return "early stopping"
    if arguments.load_best_model_at_end:
        return "load_best_model_at_end"
    if arguments.save_strategy == "best":
        return 'save_strategy="best"'
    return "metric_for_best_model" if arguments.metric_for_best_model else None
