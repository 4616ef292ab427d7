"""Lets the engine's code tell a recorder what the operators of a pass do not show."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import Tensor

T = TypeVar("T")


class Listener(Protocol):
    def call(
        self, function: Callable[..., T], args: Sequence[Any], again: Callable[..., T]
    ) -> T: ...

    def note_read(self, tensors: Sequence[Tensor], shares_memory: bool) -> None: ...


RECORDER: ContextVar[Listener | None] = ContextVar("recorder", default=None)


def opaque(function: Callable[..., T], *args: Any, again: Callable[..., T] | None = None) -> T:
    """Calls `function`. A replay calls it too, or `again`, in place of the operators that it ran.

    So it may look at values and have effects. It must take everything of the pass as an argument,
    and return tensors whose shapes and strides are the same for every batch. Any other object that
    it returns can only be passed to another opaque call.
    """
    recorder = RECORDER.get()
    return function(*args) if recorder is None else recorder.call(function, args, again or function)


def note_read(tensors: Sequence[Tensor], shares_memory: bool) -> None:
    """These values are about to reach Python, with no operator that a replay could check."""
    if (recorder := RECORDER.get()) is not None:
        recorder.note_read(tensors, shares_memory)


def values_of(tensor: Tensor) -> np.ndarray:
    """Inside a pass and outside an opaque call, the engine reads several values only with this."""
    note_read([tensor], shares_memory=False)
    return tensor.cpu().numpy()
