"""Works out what a mean or sum over the batch would be for each example alone.

A user's loop reduces its losses to one number before it calls `backward`. Beside every value that
is reduced over examples, and every value computed from such values, this mode keeps the
[examples, ...] values that the same code gives on each example alone. The user sees the batch's
number; the examples' own are what is backpropagated.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from truetune.backend import torch_private
from truetune.gradients.class_weights import arguments_by_name, weighted_call
from truetune.gradients.tracing.dispatch_mode import TaintDispatchMode
from truetune.gradients.tracing.function_mode import TaintFunctionMode
from truetune.gradients.tracing.op_call import axes_of
from truetune.gradients.tracing.taint import NO_OWNER, Mixed, PerExample, merge, rows

if TYPE_CHECKING:
    from truetune.gradients.tracing.traced_pass import TracedPass

_SUMS = frozenset({torch.sum, Tensor.sum})
_MEANS = frozenset({torch.mean, Tensor.mean})
CLASS_LOSSES = frozenset({F.cross_entropy, F.nll_loss})
# Their mean is the plain mean of what they give unreduced, unless they are given a `weight`...
LOSSES = {
    *CLASS_LOSSES,
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss),
    *(F.soft_margin_loss, F.hinge_embedding_loss, F.margin_ranking_loss, F.cosine_embedding_loss),
    *(F.triplet_margin_loss, F.multilabel_soft_margin_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
}
# ...which only these divide by.
_DIVIDE_BY_WEIGHT = frozenset({F.mse_loss, F.l1_loss, F.huber_loss})


def writes_in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    augmented = name in ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__")
    return augmented or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def split_loss(current: "TracedPass", loss_of_batch: Callable[[], Tensor], examples: int) -> Tensor:
    """Returns the loss that each example would get alone.

    Where that cannot be told, each gets the batch's loss, whose taint makes the pass fall back.
    """
    with UnreduceLossMode(current) as mode:
        loss = loss_of_batch()
    own = mode.per_example_values(loss)
    return loss.expand(examples) if own is None else own


class UnreduceLossMode(TaintFunctionMode):
    def __init__(self, current: "TracedPass") -> None:
        super().__init__(current.trace)
        self._class_weights = current.class_weights
        self._alone: Any = WeakIdKeyDictionary()

    def per_example_values(self, tensor: Tensor) -> Tensor | None:
        values, version = self._alone.get(tensor, (None, None))
        is_current = values is not None and version == torch_private.version_of(tensor)
        return values if is_current else None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        run = partial(super().__torch_function__, func, types, args, kwargs)
        if torch.is_inference_mode_enabled():
            return run()
        if (given := weighted_call(func, args, kwargs)) is not None:
            watched = partial(self._class_weights.watched, func=func, given=given)
            is_split = func in LOSSES and not self.trace.is_single_example
            loss = self._loss(func, args, kwargs, watched) if is_split else None
            return watched(run()) if loss is None else loss
        if self.trace.is_single_example:
            return run()
        if self._alone and any(
            leaf in self._alone for leaf in torch_private.tensors_in((args, kwargs))
        ):
            return self._derived(run, func, args, kwargs)
        if func in _SUMS or func in _MEANS:
            return self._reduced(run(), func in _MEANS, *args, **kwargs)
        if func in LOSSES and (loss := self._loss(func, args, kwargs)) is not None:
            return loss
        return run()

    def _remember(self, tensor: Tensor, values: Tensor) -> Tensor:
        self._alone[tensor] = values, torch_private.version_of(tensor)
        return tensor

    def _reduced(
        self, result: Tensor, is_mean: bool, input: Tensor, dim: Any = None, *_: Any, **named: Any
    ) -> Tensor:
        with torch_private.without_function_modes():
            taint = self.trace.taint_store.read(input)
            over = axes_of(named.get("axis", dim), input.ndim)
            if not isinstance(taint, PerExample) or taint.axis is None or taint.axis not in over:
                return result
            if NO_OWNER in taint.owners:
                return result
            counts = np.bincount(taint.owners, minlength=self.trace.examples)
            if not (taint.selected or counts.min() == counts.max()):
                return result
            each_row = input.to(torch.promote_types(result.dtype, torch.int64))
            if others := sorted(over - {taint.axis}):
                each_row = (torch.mean if is_mean else torch.sum)(each_row, others, keepdim=True)
            values = _SumByExample.apply(each_row.movedim(taint.axis, 0), self.trace, taint)
            values = values.reshape(self.trace.examples, *result.shape)
            if is_mean:
                counts = np.maximum(counts, 1).reshape(-1, *[1] * result.ndim)
                values = values / torch.tensor(counts, device=values.device)
            return self._remember(result, values)

    def _loss(
        self,
        func: Callable[..., Tensor],
        args: Any,
        kwargs: Any,
        watched: Callable[[Tensor], Tensor] = lambda unreduced: unreduced,
    ) -> Tensor | None:
        given = arguments_by_name(func, args, kwargs)
        reduction = given["reduction"]
        legacy = given.get("size_average") is not None or given.get("reduce") is not None
        weighted = func in _DIVIDE_BY_WEIGHT and given.get("weight") is not None
        if reduction not in ("mean", "sum", "batchmean") or legacy or weighted:
            return None
        each = watched(func(**given | {"reduction": "none"}))
        if reduction == "batchmean":
            each = each.reshape(len(each), -1).sum(1) if each.ndim > 1 else each
        if reduction == "sum":
            return self._reduced(each.sum(), False, each)
        if func not in CLASS_LOSSES or given["target"].is_floating_point():
            return self._reduced(each.mean(), True, each)
        weights = counted = given["target"] != given["ignore_index"]
        if given["weight"] is not None:
            weights = given["weight"][given["target"].masked_fill(~counted, 0)] * counted
        total, count = (self._reduced(part.sum(), False, part) for part in (each, weights))
        totals, counts = self.per_example_values(total), self.per_example_values(count)
        loss = total / count
        if totals is None or counts is None:
            return loss
        return self._remember(loss, totals / torch.where(counts == 0, 1, counts))

    def _derived(self, run: Callable[[], Any], func: Any, args: Any, kwargs: Any) -> Any:
        if writes_in_place(func):  # the examples' values are worked out from the old ones
            values = self._for_each_example(func, args, kwargs)
            result = run()
            target = args[0]
        else:
            target = result = run()
            wanted = isinstance(result, Tensor) and self.per_example_values(result) is None
            values = self._for_each_example(func, args, kwargs) if wanted else None
        if values is not None:
            self._remember(target, values)
        return result

    def _for_each_example(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        leaves, structure = torch_private.tree_flatten((args, kwargs))
        varying: dict[int, Tensor] = {}
        with torch_private.without_function_modes():
            for place, leaf in enumerate(leaves):
                if not isinstance(leaf, Tensor):
                    continue
                if (values := self.per_example_values(leaf)) is not None:
                    varying[place] = values
                elif self.trace.taint_store.read(leaf) is not None:
                    return None  # a statistic of the batch meets an example's data
            if writes_in_place(func):
                old = varying.get(0, leaves[0].expand(self.trace.examples, *leaves[0].shape))
                varying[0] = old.clone()

        def for_one(*own: Tensor) -> Tensor:
            mine = dict(zip(varying, own, strict=True))
            args, kwargs = torch_private.tree_unflatten(
                [mine.get(place, leaf) for place, leaf in enumerate(leaves)], structure
            )
            result = func(*args, **kwargs)
            return args[0] if writes_in_place(func) else result

        with suppress(RuntimeError, ValueError, TypeError):  # without them, the pass falls back
            return torch.vmap(for_one)(*varying.values())
        return None


class _SumByExample(torch.autograd.Function):
    """Sums [rows, ...] to [examples, ...]. It sets its own taints: no rule moves selected rows."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, trace: TaintDispatchMode, taint: PerExample) -> Tensor:
        ctx.trace, ctx.taint = trace, taint.along(0)
        with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
            seen = trace.taint_store.read(values)
            ctx.owners = torch.tensor(taint.owners, device=values.device).long()
            sums = values.new_zeros(trace.examples, *values.shape[1:])
            sums.index_add_(0, ctx.owners, values)
            everyone = rows(0, range(trace.examples))
            trace.taint_store.assign(sums, seen if isinstance(seen, Mixed) else everyone)
        return sums

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
            taint_store, everyone = ctx.trace.taint_store, rows(0, range(ctx.trace.examples))
            seen = merge(taint_store.read(gradients[0]), everyone)
            spread = gradients[0].index_select(0, ctx.owners)
            taint_store.assign(spread, ctx.taint if seen == everyone else seen)
        return spread, None, None
