"""Defines `backward_clipped`, and chooses the engine for a `gradient_method`."""

from typing import get_args
from weakref import WeakKeyDictionary

from torch import nn

from truetune.backend.batch import Batch, LossesOf
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.engine import ClipResult, GradientEngine, ReferenceEngine
from truetune.gradients.fast_paths import GradientMethod
from truetune.gradients.fused.kernels import FUSED_KERNELS
from truetune.gradients.traced_engine import TracedEngine

# The caller of `backward_clipped` holds no engine, so each model's are kept here.
_ENGINES: WeakKeyDictionary[nn.Module, dict[str, GradientEngine]] = WeakKeyDictionary()


def build_engine(
    method: GradientMethod = "auto", memory_limit: float | None = None
) -> GradientEngine:
    """`memory_limit` is the most bytes that a traced pass may keep of its examples' gradients."""
    check_method(method)
    return ReferenceEngine() if method == "reference" else TracedEngine(FUSED_KERNELS, memory_limit)


def backward_clipped(
    model: nn.Module,
    losses_of: LossesOf,
    batch: Batch,
    max_norm: float = 1.0,
    *,
    gradient_method: GradientMethod = "auto",
) -> ClipResult:
    """Add each example's gradient, clipped to `max_norm`, to the `.grad` of every trainable weight.

    An example's gradient is what `losses_of(model, batch)` gives on its row of `batch` alone. One
    that is not finite counts as zero. `losses_of` returns one loss an example, or those and a dict
    of per-example metrics; it may be called several times, on any of the rows. With
    `gradient_method="reference"`, each example takes a plain pass of its own and nothing is traced.

    Raises PrivacyError if the model writes data into itself. After any error, `.grad`, the
    parameters and the buffers are as they were.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, not {max_norm}.")
    engine = build_engine(gradient_method)
    if isinstance(model, nn.Module):  # The engine refuses anything else.
        engine = _ENGINES.setdefault(model, {}).setdefault(gradient_method, engine)
    return engine.add_clipped(model, losses_of, batch, Clipping(max_norm))


def check_method(method: str) -> None:
    if method not in get_args(GradientMethod):
        raise ValueError(f"gradient_method must be 'auto' or 'reference', not {method!r}.")
