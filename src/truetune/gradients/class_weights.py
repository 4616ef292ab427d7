"""Applies the class weights of a user's loss after clipping, which would otherwise undo them.

An example's share is the largest weight among its own targets, over the largest weight of all.
Its gradient is taken with the weights divided by that largest one, and is clipped to its share of
the clipping norm.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truetune.backend import torch_private
from truetune.gradients.clipping.core import Shares

# For each loss, the argument that holds one weight a class.
_ARGUMENT_OF: dict[Callable[..., Any], str] = {
    F.cross_entropy: "weight",
    getattr(F, "linear_cross_entropy", F.cross_entropy): "weight",  # torch 2.11 lacks it
    F.nll_loss: "weight",
    F.multi_margin_loss: "weight",
    F.binary_cross_entropy_with_logits: "pos_weight",
}
# Dividing by less would magnify a gradient so small that its squared norm had underflowed.
_SMALLEST_DIVISOR = 1e-9

# Given a loss's gradient and its targets, gives the example of each target, or None if unknown.
OwnerFinder = Callable[[Tensor, Tensor], Tensor | None]


@dataclass(frozen=True)
class _Targets:
    """Holds the targets of one call of a loss, shaped like its unreduced result."""

    weights: Tensor
    counted: Tensor  # 0 where a target is ignored
    largest: Tensor  # one number, the largest weight of any class
    weights_cancel: bool  # the loss is divided by the sum of `weights`


def arguments_by_name(func: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def weighted_call(func: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any] | None:
    """Returns the arguments by name, if this call is of a loss with class weights."""
    if func not in _ARGUMENT_OF:
        return None
    given = arguments_by_name(func, args, kwargs)
    return None if given[_ARGUMENT_OF[func]] is None else given


class ClassWeights:
    """Finds the share of a pass's one example.

    A target counts by the gradient that reaches its loss. So padding that the user masks later
    has no say in a share, and nor has a loss that is only logged.
    """

    def __init__(self, examples: int = 1) -> None:
        self._examples = examples
        self.loss_scale: float | None = None  # set only during the pass's own backward
        self._maxima: list[Tensor] = []  # each [3, examples]
        self.pending = 0  # the weighted losses that the backward pass has not reached yet

    def watched(self, loss: Tensor, func: Any, given: Mapping[str, Any]) -> Tensor:
        """Returns a copy of the `loss` that `func(**given)` gave, or of its unreduced form."""
        with torch_private.without_function_modes():
            if not loss.requires_grad:
                return loss
            loss = loss.clone()  # Writing to a view in place would remove its hook.
            find_owners = self._owner_finder(loss, given[_ARGUMENT_OF[func]])
            with torch_private.without_dispatch_modes(), torch.no_grad():
                targets = _targets_of(func, given)
            is_mean = loss.ndim == 0 and _is_mean(given)
            loss.register_hook(partial(self._on_gradient, targets, find_owners, is_mean))
        self.count_pending(1)
        return loss

    def count_pending(self, change: int) -> None:
        self.pending += change

    def add_maxima(self, maxima: Tensor) -> None:
        self._maxima.append(maxima)

    def _backward_scale(self) -> float | None:
        return self.loss_scale

    def _owner_finder(self, loss: Tensor, class_weights: Tensor) -> OwnerFinder:
        return lambda gradient, targets: torch.zeros_like(targets, dtype=torch.long)

    def shares(self) -> Shares:
        """An example with no weighted target gets the whole clipping norm."""
        if not self._maxima:
            return Shares()
        own, largest, kept = torch.stack(self._maxima).amax(0)
        is_weighted = (own > 0) & (own + largest + kept).isfinite()
        return Shares(
            (own / kept).clamp(min=_SMALLEST_DIVISOR).where(is_weighted, 1).float(),
            (own / largest).where(is_weighted, 1).float(),
        )

    def forget(self) -> None:
        self._maxima.clear()

    def _on_gradient(
        self, targets: _Targets, find_owners: OwnerFinder, is_mean: bool, gradient: Tensor | None
    ) -> None:
        scale = self._backward_scale()
        if gradient is None or scale is None:  # The user's code asked for it.
            return
        self.count_pending(-1)
        with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
            owners = find_owners(gradient, targets.weights)
            if owners is None:
                return
            strength = gradient.detach().abs().to(targets.weights) / scale
            if is_mean:  # This is the gradient that each target's own loss gets.
                strength /= targets.weights.sum() if targets.weights_cancel else owners.numel()
            self.add_maxima(_maxima(targets, strength, owners, self._examples))


class ClassWeightMode(TorchFunctionMode):
    """Shows `class_weights` every weighted loss, and changes no result."""

    def __init__(self, class_weights: ClassWeights) -> None:
        super().__init__()
        self._class_weights = class_weights

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.backward:
            with self:  # Reentrant checkpointing computes the loss again in there.
                return torch_private.redispatch(func, types, args, kwargs)
        result, given = func(*args, **kwargs), weighted_call(func, args, kwargs)
        return result if given is None else self._class_weights.watched(result, func, given)


def _is_mean(given: Mapping[str, Any]) -> bool:
    legacy = given.get("size_average"), given.get("reduce")
    return given["reduction"] == "mean" if legacy == (None, None) else False not in legacy


def _targets_of(func: Any, given: Mapping[str, Any]) -> _Targets:
    target, by_class = given["target"], given[_ARGUMENT_OF[func]].abs().float()
    if func is F.binary_cross_entropy_with_logits:
        weights = 1 - target.float() + target.float() * by_class
        counted = torch.ones_like(weights) * (1 if given["weight"] is None else given["weight"])
        return _Targets(weights, counted.abs(), by_class.max().clamp(min=1), False)
    if target.is_floating_point():  # The target holds a probability for each class.
        weights = (target.movedim(min(1, target.ndim - 1), -1) * by_class).sum(-1)
        return _Targets(weights, weights > 0, by_class.max(), False)
    is_class = (target >= 0) & (target < len(by_class))
    if given.get("ignore_index") is not None:
        is_class &= target != given["ignore_index"]
    weights = by_class[target.long().where(is_class, 0)] * is_class
    weights_cancel = _is_mean(given) and func is not F.multi_margin_loss
    return _Targets(weights, weights > 0, by_class.max(), weights_cancel)


def _maxima(targets: _Targets, strength: Tensor, owners: Tensor, examples: int) -> Tensor:
    """Returns maxima over each example's targets: own weight, largest weight, cancelled weight."""

    def by_example(values: Tensor, reduce: str) -> Tensor:
        start = values.new_zeros(examples)
        return start.scatter_reduce(0, owners.flatten(), values.flatten(), reduce)

    strength = (strength * targets.counted).where(targets.counted > 0, 0)
    strongest, cancelled = by_example(strength, "amax"), torch.ones(())
    if targets.weights_cancel:
        count = by_example(targets.counted.float(), "sum").clamp(min=1)
        cancelled = by_example(targets.weights, "sum") / count
    own = by_example(strength * targets.weights, "amax")
    return torch.stack([own, strongest * targets.largest, strongest * cancelled])
