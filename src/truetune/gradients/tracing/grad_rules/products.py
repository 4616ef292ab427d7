"""Defers the gradients of matrix products and of broadcasts."""

from itertools import pairwise

import torch
from torch import Tensor

from truetune.gradients.factored.forms import Dense, Stacked, added
from truetune.gradients.fixed_shapes import grouped_product, shapes_are_fixed
from truetune.gradients.tracing.deferred import Deferred, from_gradients, from_rows
from truetune.gradients.tracing.grad_rules.registry import GradContext, grad_rule, is_index
from truetune.gradients.tracing.op_call import Call, axes_of
from truetune.gradients.tracing.taint import Mixed, Owners, PerExample, merge


@grad_rule("mm", cacheable=True)
def matrix_gradient(call: Call, context: GradContext) -> Deferred | None:
    left, right = call["self"], call["mat2"]
    owners = context.owners(call, self=1, mat2=0)
    if owners is None or not left.is_floating_point():
        return None
    return Deferred((context.outer(owners, left.T, right),), (len(left), right.shape[1]), left)


@grad_rule("mv")
def vector_gradient(call: Call, context: GradContext) -> Deferred | None:
    owners = context.owners(call, self=1, vec=0)
    if owners is None:
        return None
    matrix, vector = context.grouped(owners, call["self"].T, call["vec"])
    return from_gradients(torch.einsum("erh,er->eh", matrix, vector))


@grad_rule("bmm", cacheable=True)
def batched_matrix_gradient(call: Call, context: GradContext) -> Deferred | None:
    left, right = call["self"], call["mat2"]
    owners = context.owners(call, self=2, mat2=1)
    if owners is None or not left.is_floating_point():
        return None
    parts = tuple(context.outer(owners, a.T, b) for a, b in zip(left, right, strict=True))
    return Deferred((Stacked(parts),), (*left.shape[:2], right.shape[2]), left)


def _by_expert(
    context: GradContext, owners: Owners, left: Tensor, right: Tensor, ends: Tensor
) -> Deferred:
    spans = pairwise([0, *ends.tolist()])
    parts = tuple(context.outer(owners[i:j], left[i:j], right[i:j]) for i, j in spans)
    return Deferred((Stacked(parts),), (len(parts), left.shape[1], right.shape[1]), left)


@grad_rule("_grouped_mm")
def expert_gradient(call: Call, context: GradContext) -> Deferred | None:
    left, right = call["self"], call["mat2"]
    plain = left.ndim == right.ndim == 2 and call["bias"] is None and call["out_dtype"] is None
    owners = context.owners(call, self=1, mat2=0) if plain else None
    return None if owners is None else _by_expert(context, owners, left.T, right, call["offs"])


@grad_rule("transformers::grouped_mm_fallback_backward")
def portable_expert_gradient(call: Call, context: GradContext) -> tuple[Tensor, Deferred] | None:
    owners = context.owners(call, input=0, grad_output=0)
    if owners is None:
        return None
    gradient, weight, ends = call["grad_output"], call["weight"], call["offs"]
    if shapes_are_fixed():
        of_input = grouped_product(context.kernels, gradient, weight.mT, ends)
    else:
        of_input = torch.ops.transformers.grouped_mm_fallback(gradient, weight.mT, ends)
    return of_input, _by_expert(context, owners, call["input"], gradient, ends)


@grad_rule("sum sum.dim_IntList", cacheable=True)
def broadcast_gradient(call: Call, context: GradContext) -> Deferred | None:
    values = call["self"]
    axis, over = context.axis_of(values), axes_of(call.get("dim"), values.ndim)
    if axis not in over or call["dtype"] is not None or is_index(values):
        return None
    owners = context.owners(call, self=axis)
    if axis is None or owners is None:
        return None
    gradients = context.summed(owners, values, axis, over)
    if not call.get("keepdim"):
        gradients = gradients.squeeze([each + 1 for each in over])
    return Deferred((Dense(gradients),), gradients.shape[1:], values)


@grad_rule("add.Tensor", cacheable=True)
def gradients_of_separate_calls(call: Call, context: GradContext) -> Deferred | None:
    """Autograd adds these up for a weight that was applied to one part of the batch at a time."""
    first, second = call["self"], call["other"]
    if not isinstance(second, Tensor) or first.shape != second.shape or call["alpha"] != 1:
        return None
    ours, theirs = context.taint_store.read(first), context.taint_store.read(second)
    if not (isinstance(ours, PerExample) and isinstance(theirs, PerExample)):
        return None
    if ours.selected or theirs.selected or not isinstance(merge(ours, theirs), Mixed):
        return None
    shares = from_rows(first, ours, context.examples), from_rows(second, theirs, context.examples)
    return Deferred(added(shares[0].forms, shares[1].forms), first.shape, first)
