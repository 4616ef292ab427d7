"""Switches the fused output layer and the kernel swaps that run outside the trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

GradientMethod = Literal["auto", "reference"]

_ARE_ON = ContextVar("fast paths are on", default=True)


@contextmanager
def fast_paths_off() -> Iterator[None]:
    """A model runs its own code in here, on the kernels that torch chooses."""
    token = _ARE_ON.set(False)
    try:
        yield
    finally:
        _ARE_ON.reset(token)


def fast_paths_are_on() -> bool:
    return _ARE_ON.get()
