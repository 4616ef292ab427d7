"""Schedules the checks that take extra passes: in each new set-up, then ever more rarely."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from truetune.backend import torch_private
from truetune.backend.batch import Batch, FixedShape, LossesOf
from truetune.backend.parameters import trainable
from truetune.backend.versions import torch_is_tested

_DUE_AT = {8**power for power in range(1, 10)}
# On an untested torch a rule may be wrong, so each of the first 8 is checked, then every 8th.
_UNTESTED_INTERVAL = 8


@dataclass
class VerificationSchedule:
    """Says which batches of one set-up are verified."""

    growth: int = 1  # a batch may be this many times as large as the largest verified one
    largest_verified: int = 0
    batches: int = 0
    is_overdue: bool = False

    def must_verify(self, size: int) -> bool:
        """Counts a batch. Checks recur, in case training has switched something on."""
        self.batches += 1
        if torch_is_tested():
            is_due = self.batches in _DUE_AT
        else:
            is_due = self.batches < _UNTESTED_INTERVAL or self.batches % _UNTESTED_INTERVAL == 0
        self.is_overdue |= is_due
        is_larger = size > self.growth * self.largest_verified
        is_wanted = is_due or is_larger or (self.is_overdue and size > 1)
        return is_wanted and not torch_private.is_simulating()  # That has no values to compare.

    def note_verified(self, size: int) -> None:
        self.is_overdue &= size == 1  # One example shows nothing of how examples meet.
        self.largest_verified = max(size, self.largest_verified)


def fingerprint(
    model: nn.Module, losses_of: LossesOf, batch: Batch, shape: FixedShape | None
) -> Hashable:
    """Identifies a set-up: everything that can change which code runs, short of the data."""
    inputs = tuple((name, tensor.dtype, tensor.ndim) for name, tensor in batch.items())
    weights = trainable(model)
    autocast = torch.is_autocast_enabled(next(iter(weights.values())).device.type)
    # What is learnt at one fixed shape stays there, since the data decides which shapes occur.
    sizes = (
        shape and shape.is_binding and (shape.rows, *(each.shape[1:] for each in batch.values()))
    )
    return _identity(losses_of), tuple(weights), settings_of(model), inputs, autocast, sizes


def magnitude(number: float) -> int | None:
    """Changes when a weight on a term is switched on, and each time that it doubles."""
    return math.frexp(number)[1] if number else None


def settings_of(model: nn.Module) -> tuple[object, ...]:
    """Returns what decides, data aside, which of the model's code runs and how much it counts."""
    return tuple(
        (
            type(module),
            module.training,
            *(magnitude(v) for v in vars(module).values() if type(v) is float),
        )
        for module in model.modules()
    )


def _identity(value: Any, depth: int = 3) -> object:
    """This is the same for a lambda or partial that each step makes anew around the same code."""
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
