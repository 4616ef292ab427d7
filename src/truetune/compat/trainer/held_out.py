"""What `eval_dataset` must be for the choices that are made on it."""

from typing import Any

from truetune.errors import InputError, PrivacyError


def require_held_out(trainer: Any, is_private: bool) -> None:
    arguments, held_out = trainer.args, trainer.eval_dataset
    if held_out is None and (arguments.eval_strategy != "no" or arguments.eval_on_start):
        raise InputError("eval_strategy and eval_on_start need records. Pass eval_dataset.")
    parts = held_out.values() if isinstance(held_out, dict) else [held_out]
    is_the_same = any(part is trainer.train_dataset for part in parts)
    if is_private and is_the_same and arguments.metric_for_best_model:
        raise PrivacyError(
            "eval_dataset is train_dataset, so the choice of the best model would read the private "
            "records without noise. Hold other records out."
        )
