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

from truetune.errors import InputError


def reporters_for(arguments: Any) -> list[type[TrainerCallback]]:
    reporters = get_reporting_integration_callbacks(arguments.report_to)
    if TensorBoardCallback in reporters and not is_tensorboard_available():
        raise InputError(
            "TensorBoard is not installed. Run pip install tensorboard, "
            "or take it out of report_to."
        )
    return reporters


def log_tensorboard_to(callbacks: Iterable[Any], folder: Path) -> None:
    """Gives `folder` to each TensorBoard callback that has no folder of its own."""
    for callback in callbacks:
        if isinstance(callback, TensorBoardCallback) and callback.logging_dir is None:
            callback.logging_dir = str(folder)
