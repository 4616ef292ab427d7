"""The callbacks that `report_to` names, which are transformers' own."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.integrations import (
    TensorBoardCallback,
    get_reporting_integration_callbacks,
    is_tensorboard_available,
)

from truetune.compat.trainer.arguments import field_of
from truetune.errors import InputError
from truetune.training.folder import run_folder


def reporters_for(arguments: Any) -> list[type[TrainerCallback]]:
    reporters = get_reporting_integration_callbacks(arguments.report_to)
    if TensorBoardCallback in reporters and not is_tensorboard_available():
        raise InputError(
            'For TensorBoard, install the extra: pip install "truetune[tensorboard]". '
            "Or take it out of report_to."
        )
    return reporters


def place_tensorboard_logs(callbacks: Iterable[Any], arguments: Any, output_dir: Path) -> None:
    """By default under `run/`, since epsilon does not cover the losses in them."""
    folder = field_of(arguments, "logging_dir") or run_folder(output_dir) / "tensorboard"
    for callback in callbacks:
        if isinstance(callback, TensorBoardCallback) and callback.logging_dir is None:
            callback.logging_dir = str(folder)
