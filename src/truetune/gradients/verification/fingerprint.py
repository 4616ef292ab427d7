"""When two calls count as one set-up, so that a comparison with the loop holds for both."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from truetune.backend.batch import Batch, LossesOf
from truetune.gradients.tracing.traced_pass import trainable


def fingerprint(model: nn.Module, losses_of: LossesOf, batch: Batch) -> Hashable:
    """Everything that can change which code runs, short of the data."""
    inputs = tuple((name, tensor.dtype, tensor.ndim) for name, tensor in batch.items())
    weights = trainable(model)
    autocast = torch.is_autocast_enabled(next(iter(weights.values())).device.type)
    return _identity(losses_of), tuple(weights), settings_of(model), inputs, autocast


def magnitude(number: float) -> int | None:
    """Changes when a weight on a term is switched on, and each time that it doubles."""
    return math.frexp(number)[1] if number else None


def settings_of(model: nn.Module) -> tuple[object, ...]:
    """What decides, short of the data, which of the model's code runs and how much it counts."""
    return tuple(
        (
            type(module),
            module.training,
            *(magnitude(v) for v in vars(module).values() if type(v) is float),
        )
        for module in model.modules()
    )


def _identity(value: Any, depth: int = 3) -> object:
    """The same for a lambda or partial that is made anew each step around the same code."""
    if isinstance(value, (bool, str)):
        return value
    if isinstance(value, (int, float)):
        return magnitude(value)
    if not callable(value) or depth == 0:
        return type(value)
    if isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords, *value.keywords.values()]
    else:
        cells = getattr(value, "__closure__", None) or ()
        inner = [*map(_contents, cells), *(getattr(value, "__defaults__", None) or ())]
        inner += (getattr(value, "__kwdefaults__", None) or {}).values()
        settings = getattr(getattr(value, "__self__", value), "__dict__", {}).values()
        inner += [setting for setting in settings if isinstance(setting, (bool, str))]
    code = getattr(value, "__code__", None) or getattr(value, "__name__", type(value))
    return code, tuple(_identity(each, depth - 1) for each in inner)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not bound yet
        return None
