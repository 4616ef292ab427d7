"""Defers the gradients of tables that several examples read by index."""

import torch
from torch import Tensor

from truetune.backend.precision import at_least_fp32
from truetune.gradients.factored.forms import Dense
from truetune.gradients.tracing.deferred import Deferred, check_fits
from truetune.gradients.tracing.grad_rules.registry import GradContext, grad_rule
from truetune.gradients.tracing.op_call import Call
from truetune.gradients.tracing.taint import PerExample, merge
from truetune.gradients.tracing.taint_rules.indexing import (
    Indexing,
    destination_rows,
    masks_of_data,
)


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
    """Returns the gradient of `table[ids]`, where several examples read one row."""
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
    return flat if indexed == [0] else _in_the_tables_shape(flat, table, indexed + others, context)


def _in_the_tables_shape(
    flat: Deferred, table: Tensor, order: list[int], context: GradContext
) -> Deferred:
    """`flat` holds the table's axes in this `order`, the first few as one."""
    check_fits(context.examples, table)
    gradients = flat.forms[0].materialize().view(context.examples, *table.permute(order).shape)
    gradients = gradients.movedim([*range(1, 1 + table.ndim)], [axis + 1 for axis in order])
    return Deferred((Dense(gradients),), table.shape, table)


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
    return Deferred((Dense(gradients),), table.shape, table)
