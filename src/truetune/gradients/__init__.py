"""This room computes the clipped per-example gradients of any model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from truetune.gradients.api import backward_clipped
    from truetune.gradients.engine import ClipResult

__all__ = ["ClipResult", "backward_clipped"]


def __getattr__(name: str) -> Any:
    """These load on first use, so that importing the reference does not import the tracer."""
    if name in __all__:
        return getattr(import_module("truetune.gradients.api"), name)
    raise AttributeError(f"module 'truetune.gradients' has no attribute {name!r}")
