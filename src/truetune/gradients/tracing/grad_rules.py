"""Holds the rules for backward operators that would sum over examples.

Each rule gives the operator's result with placeholders in it, or None if this call is no such sum.
Ordinary tensors in a result are tainted by the operator's taint rule.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from truetune.backend.precision import at_least_fp32
from truetune.gradients.factored.forms import Dense, Lookup, Outer, Stacked, added
from truetune.gradients.fixed_shapes import grouped_product, shapes_are_fixed
from truetune.gradients.kernels import Kernels
from truetune.gradients.opaque import values_of
from truetune.gradients.tracing.deferred import (
    CannotTrace,
    Deferred,
    by_example,
    check_fits,
    from_gradients,
    from_rows,
    unowned_rows_are_zero,
)
from truetune.gradients.tracing.op_call import Call, axes_of, overloads
from truetune.gradients.tracing.taint import Mixed, Owners, PerExample, Taint, merge
from truetune.gradients.tracing.taint_rules.indexing import (
    Indexing,
    destination_rows,
    masks_of_data,
)
from truetune.gradients.tracing.taint_store import TaintStore


@dataclass(frozen=True)
class GradContext:
    """Holds what a gradient rule needs to know of the pass that it runs in."""

    taint_store: TaintStore
    examples: int
    kernels: Kernels

    def axis_of(self, *tensors: Tensor) -> int | None:
        taints = (self.taint_store.read(tensor) for tensor in tensors)
        axes = (taint.axis for taint in taints if isinstance(taint, PerExample))
        return next((axis for axis in axes if axis is not None), None)

    def owners(self, call: Call, /, **axes: int | None) -> Owners | None:
        """Returns the owner of each row that `call` sums, if rows lie along these axes.

        None if examples lie anywhere else, in these operands or in any other.
        """
        joint: Taint = None
        for name, _, tensor in call.tensors:
            taint = self.taint_store.read(tensor)
            if isinstance(taint, Mixed) or (taint is not None and name not in axes):
                return None
            if taint is not None and taint.axis not in (axes[name], None):
                return None
            joint = merge(joint, taint if taint is None or taint.axis is None else taint.along(0))
        return joint.owners if isinstance(joint, PerExample) and joint.axis is not None else None

    def grouped(self, owners: Owners, *factors: Tensor) -> list[Tensor]:
        """Regroups the factors of a product, each [rows, ...], by example."""
        if not any(not is_index(each) and unowned_rows_are_zero(each, owners) for each in factors):
            raise CannotTrace("sums rows that no example's loss accounts for")
        return [by_example(factor, owners, self.examples) for factor in factors]

    def outer(self, owners: Owners, left: Tensor, right: Tensor) -> Outer | Dense:
        left_rows, right_rows = self.grouped(owners, left, right)
        form = Outer(left_rows, right_rows, self.kernels)
        if form.is_smaller_materialized():  # Factors that are kept undo activation checkpointing.
            return Dense(form.materialize())
        self.taint_store.freeze(left)
        self.taint_store.freeze(right)
        return form

    def lookup(self, owners: Owners, ids: Tensor, values: Tensor, height: int) -> Deferred:
        """Adds rows `values` [rows, *more, *rest] to a table at `ids` [rows, *more]."""
        self.taint_store.freeze(values)
        rest = values.shape[ids.ndim :]
        ids, grouped = self.grouped(owners, ids.to(values.device).long() % height, values)
        ids = ids.reshape(self.examples, -1)
        form = Lookup(ids, grouped.reshape(*ids.shape, *rest), height, self.kernels)
        return Deferred((form,), (height, *rest), values)

    def summed(self, owners: Owners, values: Tensor, axis: int, over: set[int]) -> Tensor:
        """Returns [examples, *shape]: each example's sum `over` axes that keep a size of 1."""
        dtype = torch.promote_types(values.dtype, torch.float32)
        if others := sorted(over - {axis}):
            values = values.sum(others, keepdim=True, dtype=dtype)
        (grouped,) = self.grouped(owners, values.movedim(axis, 0) if axis else values)
        is_summed = others and grouped.shape[1] == 1
        return (grouped.squeeze(1) if is_summed else grouped.sum(1, dtype=dtype)).unsqueeze(
            1 + axis
        )


def is_index(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


GradRule = Callable[[Call, GradContext], Any]
GRAD_RULES: dict[str, GradRule] = {}
CACHEABLE_GRAD_RULES: set[str] = set()


def grad_rule(names: str, *, cacheable: bool = False) -> Callable[[GradRule], GradRule]:
    """`cacheable`: whether it answers None never depends on a tensor's values."""

    def register(function: GradRule) -> GradRule:
        for name in overloads(names):
            if GRAD_RULES.setdefault(name, function) is not function:
                raise ValueError(f"{name} is deferred in two ways")
            if cacheable:
                CACHEABLE_GRAD_RULES.add(name)
        return function

    return register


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
    spans = pairwise([0, *values_of(ends).tolist()])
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
    return from_gradients(gradients, values)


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


@grad_rule("convolution_backward")
def convolution_gradient(call: Call, context: GradContext) -> tuple[Any, ...] | None:
    wanted = call["output_mask"]
    owners = context.owners(call, grad_output=0, input=0)
    if owners is None or not any(wanted[1:]):
        return None
    check_fits(context.examples, call["weight"])
    (gradients,) = context.grouped(owners, call["grad_output"])
    pairs = zip(gradients, by_example(call["input"], owners, context.examples), strict=True)
    mask = [False, *wanted[1:]]
    each = [call.run(grad_output=ours, input=inputs, output_mask=mask) for ours, inputs in pairs]
    weight, bias = (
        from_gradients(torch.stack([result[k] for result in each])) if wanted[k] else None
        for k in (1, 2)
    )
    return _input_gradient(call), weight, bias


def _input_gradient(call: Call) -> Tensor | None:
    first, *others = call["output_mask"]
    return call.run(output_mask=[True] + [False] * len(others))[0] if first else None


def _norm_gradients(
    call: Call, context: GradContext, over: set[int], normalised: Callable[[], Tensor]
) -> tuple[Any, ...] | None:
    """Serves a layer that ends in `normalised * weight + bias`, broadcast `over` these axes."""
    gradient, wanted = call["grad_out"], call["output_mask"]
    axis = context.axis_of(gradient, call["input"])
    if axis is None or axis not in over or not any(wanted[1:]):
        return None
    owners = context.owners(call, grad_out=axis, input=axis, mean=axis, rstd=axis)
    if owners is None:
        return None
    shape = [size for k, size in enumerate(gradient.shape) if k not in over]
    like = gradient if call["weight"] is None else call["weight"]

    def summed(values: Tensor) -> Deferred:
        gradients = context.summed(owners, values, axis, over).reshape(context.examples, *shape)
        return from_gradients(gradients, like)

    weight = summed(normalised().mul_(gradient)) if wanted[1] else None
    bias = [summed(gradient) if is_wanted else None for is_wanted in wanted[2:]]
    return _input_gradient(call), weight, *bias


@grad_rule("native_layer_norm_backward _fused_rms_norm_backward")
def layer_norm_gradient(call: Call, context: GradContext) -> tuple[Any, ...] | None:
    values, mean = call["input"], call.get("mean")
    over = set(range(values.ndim - len(call["normalized_shape"])))

    def normalised() -> Tensor:
        return (at_least_fp32(values) - (0 if mean is None else mean)).mul_(call["rstd"])

    return _norm_gradients(call, context, over, normalised)


@grad_rule("native_group_norm_backward")
def group_norm_gradient(call: Call, context: GradContext) -> tuple[Any, ...] | None:
    values = call["input"]

    def normalised() -> Tensor:
        groups = at_least_fp32(values).reshape(call["N"], call["group"], -1)
        return (groups - call["mean"][..., None]).mul_(call["rstd"][..., None]).view(values.shape)

    return _norm_gradients(call, context, set(range(values.ndim)) - {1}, normalised)


@grad_rule("native_batch_norm_backward")
def frozen_batch_norm_gradient(call: Call, context: GradContext) -> tuple[Any, ...] | None:
    values = call["input"]
    channels = (-1, *[1] * (values.ndim - 2))

    def normalised() -> Tensor:
        scale = (at_least_fp32(call["running_var"]) + call["eps"]).rsqrt().view(channels)
        return (at_least_fp32(values) - call["running_mean"].view(channels)).mul_(scale)

    over = set(range(values.ndim)) - {1}
    return None if call["train"] else _norm_gradients(call, context, over, normalised)


@grad_rule("_thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward")
def recurrent_bias_gradient(call: Call, context: GradContext) -> tuple[Any, ...] | None:
    """The outputs are the gates' gradients, the state's, and then each of the first, summed."""
    owners = context.owners(call, grad_hy=0, grad_cy=0, cx=0, cy=0, workspace=0)
    if owners is None or not call["has_bias"]:
        return None
    outputs = call.run(has_bias=False)
    count = len(outputs) // 2
    biases = [
        from_gradients(context.summed(owners, gates, 0, {0}).squeeze(1), gates)
        for gates in outputs[:count]
    ]
    return *outputs[: count + 1], *biases


@grad_rule("embedding_dense_backward")
def embedding_gradient(call: Call, context: GradContext) -> Deferred | None:
    gradient, ids = call["grad_output"], call["indices"]
    axis = context.axis_of(gradient, ids)
    if axis is None or axis >= ids.ndim or call["scale_grad_by_freq"]:
        return None
    owners = context.owners(call, grad_output=axis, indices=axis)
    if owners is None:
        return None
    if call["padding_idx"] >= 0:
        gradient = gradient.masked_fill((ids == call["padding_idx"])[..., None], 0)
    ids, gradient = ids.movedim(axis, 0), gradient.movedim(axis, 0)
    return context.lookup(owners, ids, gradient, call["num_weights"])


@grad_rule("index_put index_add")
def indexed_table_gradient(call: Call, context: GradContext) -> Deferred | None:
    """Defers the gradient of `table[ids]`, where several examples read one row."""
    table, values = call["self"], call["source" if "source" in call.given else "values"]
    adds = call.get("accumulate") or call.get("alpha") == 1
    if not adds or masks_of_data(call) or context.taint_store.read(table) is not None:
        return None
    indexing, axis = Indexing.of(call), context.axis_of(values)
    if axis is None or not indexing.indices or axis not in indexing.block:
        return None
    if values.ndim != indexing.result_ndim:
        return None
    # With the indexed axes first, this is a table of rows.
    indexed, others = list(indexing.indices), list(indexing.passed_through)
    in_front = values.permute(*indexing.block, *indexing.passed_through.values())
    indices = torch.broadcast_tensors(*indexing.indices.values())
    if in_front.shape != (*indices[0].shape, *(table.shape[k] for k in others)):
        return None
    taint = context.taint_store.read(in_front)
    for index in indices:
        taint = merge(taint, context.taint_store.read(index))
    if not isinstance(taint, PerExample) or taint.axis is None or table.any():
        return None
    if not taint.selected and destination_rows(indexing, axis, taint, table.shape) is not None:
        return None  # it may be the gradient of activations, which has to stay a tensor
    ids, height = torch.zeros_like(indices[0], dtype=torch.long), 1
    for index, size in zip(indices, (table.shape[k] for k in indexed), strict=True):
        ids, height = ids * size + index % size, height * size
    ids, in_front = ids.movedim(taint.axis, 0), in_front.movedim(taint.axis, 0)
    flat = context.lookup(taint.owners, ids, in_front, height)
    if indexed == [0]:
        return flat
    check_fits(context.examples, table)
    order = indexed + others  # `flat` holds the table's axes in this order, the indexed as one.
    gradients = flat.forms[0].materialize().view(context.examples, *table.permute(order).shape)
    gradients = gradients.movedim([*range(1, 1 + table.ndim)], [axis + 1 for axis in order])
    return from_gradients(gradients, table)


@grad_rule("scatter_add")
def gathered_table_gradient(call: Call, context: GradContext) -> Deferred | None:
    """Defers the gradient of `table.gather(dim, ids)`, where the examples lie along `dim`."""
    table, ids, values = call["self"], call["index"], call["src"]
    axis = call["dim"] % max(table.ndim, 1)
    owners = context.owners(call, index=axis, src=axis)
    if owners is None or ids.shape != values.shape or table.any():
        return None
    check_fits(context.examples, table)
    grouped = context.grouped(owners, ids.movedim(axis, 0), at_least_fp32(values).movedim(axis, 0))
    ids, values = (each.movedim(1, axis + 1) for each in grouped)
    gradients = values.new_zeros(context.examples, *table.shape).scatter_add_(axis + 1, ids, values)
    return from_gradients(gradients, table)
