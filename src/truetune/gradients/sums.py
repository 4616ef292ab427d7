"""Backward operators that would sum over examples, and what they return instead.

Each function gives the operator's result with placeholders in it, or None if this call is no such
sum. Ordinary tensors in a result are marked by the operator's ownership rule.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from truetune.gradients.calls import Call, axes_of, overloads
from truetune.gradients.deferred import Deferred, Unproved, check_room, from_gradients, from_rows
from truetune.gradients.grouping import by_example, unowned_rows_are_zero
from truetune.gradients.marks import Mark, Mixed, Owners, Rows, merge
from truetune.gradients.ownership import Ownership
from truetune.gradients.rules.indexing import Indexing, destination_rows, masks_of_data
from truetune.gradients.terms import Dense, Lookup, Outer, Stacked, added, in_smaller_form, precise


@dataclass(frozen=True)
class Batch:
    """What a sum needs to know of the pass that it runs in."""

    ownership: Ownership
    examples: int

    def axis_of(self, *tensors: Tensor) -> int | None:
        marks = (self.ownership.read(tensor) for tensor in tensors)
        return next((m.axis for m in marks if isinstance(m, Rows) and m.axis is not None), None)

    def owners(self, call: Call, /, **axes: int | None) -> Owners | None:
        """Who owns each row that `call` sums, if the named operands hold them along these axes.

        None if examples lie anywhere else, in these operands or in any other.
        """
        joint: Mark = None
        for name, _, tensor in call.tensors():
            mark = self.ownership.read(tensor)
            if isinstance(mark, Mixed) or (mark is not None and name not in axes):
                return None
            if mark is not None and mark.axis not in (axes[name], None):
                return None
            joint = merge(joint, mark if mark is None or mark.axis is None else mark.along(0))
        return joint.owners if isinstance(joint, Rows) and joint.axis is not None else None

    def grouped(self, owners: Owners, *factors: Tensor) -> list[Tensor]:
        """Factors of a product, each [rows, ...], regrouped by example."""
        floats = [factor for factor in factors if not _is_index(factor)]
        if not any(unowned_rows_are_zero(factor, owners) for factor in floats):
            raise Unproved("sums rows that no example's loss accounts for")
        return [by_example(factor, owners, self.examples) for factor in factors]

    def outer(self, owners: Owners, left: Tensor, right: Tensor) -> Outer | Dense:
        term = in_smaller_form(Outer(*self.grouped(owners, left, right)))
        if isinstance(term, Outer):
            self.ownership.freeze(left)
            self.ownership.freeze(right)
        return term

    def lookup(self, owners: Owners, ids: Tensor, values: Tensor, height: int) -> Deferred:
        """Rows `values` [rows, *more, *rest], added to a table at `ids` [rows, *more]."""
        self.ownership.freeze(values)
        rest = values.shape[ids.ndim :]
        ids, grouped = self.grouped(owners, ids.long() % height, values)
        ids = ids.reshape(self.examples, -1)
        term = Lookup(ids, grouped.reshape(*ids.shape, *rest), height)
        return Deferred((term,), (height, *rest), values)

    def summed(self, owners: Owners, values: Tensor, axis: int, over: set[int]) -> Tensor:
        """[examples, *shape]: each example's sum `over` these axes, which keep a size of 1."""
        dtype = torch.promote_types(values.dtype, torch.float32)
        if others := sorted(over - {axis}):
            values = values.sum(others, keepdim=True, dtype=dtype)
        (grouped,) = self.grouped(owners, values.movedim(axis, 0))
        return grouped.sum(1, dtype=dtype).unsqueeze(1 + axis)

    def summed_to(self, like: Tensor, *how: Any) -> Deferred:
        gradients = self.summed(*how).reshape(self.examples, *like.shape)
        return Deferred((Dense(gradients),), like.shape, like)


def _is_index(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


Sum = Callable[[Call, Batch], Any]
SUMS: dict[str, Sum] = {}


def defers(names: str) -> Callable[[Sum], Sum]:
    def register(function: Sum) -> Sum:
        for name in overloads(names):
            if SUMS.setdefault(name, function) is not function:
                raise ValueError(f"{name} is deferred in two ways")
        return function

    return register


@defers("mm")
def matrix_gradient(call: Call, batch: Batch) -> Deferred | None:
    left, right = call["self"], call["mat2"]
    owners = batch.owners(call, self=1, mat2=0)
    if owners is None or not left.is_floating_point():
        return None
    return Deferred((batch.outer(owners, left.T, right),), (len(left), right.shape[1]), left)


@defers("mv")
def vector_gradient(call: Call, batch: Batch) -> Deferred | None:
    owners = batch.owners(call, self=1, vec=0)
    if owners is None:
        return None
    matrix, vector = batch.grouped(owners, call["self"].T, call["vec"])
    return from_gradients(torch.einsum("erh,er->eh", matrix, vector))


@defers("bmm")
def batched_matrix_gradient(call: Call, batch: Batch) -> Deferred | None:
    left, right = call["self"], call["mat2"]
    owners = batch.owners(call, self=2, mat2=1)
    if owners is None or not left.is_floating_point():
        return None
    parts = tuple(batch.outer(owners, a.T, b) for a, b in zip(left, right, strict=True))
    return Deferred((Stacked(parts),), (*left.shape[:2], right.shape[2]), left)


def _by_expert(batch: Batch, owners: Owners, left: Tensor, right: Tensor, ends: Tensor) -> Deferred:
    spans = pairwise([0, *ends.tolist()])
    parts = tuple(batch.outer(owners[i:j], left[i:j], right[i:j]) for i, j in spans)
    return Deferred((Stacked(parts),), (len(parts), left.shape[1], right.shape[1]), left)


@defers("_grouped_mm")
def expert_gradient(call: Call, batch: Batch) -> Deferred | None:
    left, right = call["self"], call["mat2"]
    plain = left.ndim == right.ndim == 2 and call["bias"] is None and call["out_dtype"] is None
    owners = batch.owners(call, self=1, mat2=0) if plain else None
    return None if owners is None else _by_expert(batch, owners, left.T, right, call["offs"])


@defers("transformers::grouped_mm_fallback_backward")
def portable_expert_gradient(call: Call, batch: Batch) -> tuple[Tensor, Deferred] | None:
    owners = batch.owners(call, input=0, grad_output=0)
    if owners is None:
        return None
    gradient, weight, ends = call["grad_output"], call["weight"], call["offs"]
    forward = torch.ops.transformers.grouped_mm_fallback
    return forward(gradient, weight.mT, ends), _by_expert(
        batch, owners, call["input"], gradient, ends
    )


@defers("sum sum.dim_IntList")
def broadcast_gradient(call: Call, batch: Batch) -> Deferred | None:
    values = call["self"]
    axis, over = batch.axis_of(values), axes_of(call.get("dim"), values.ndim)
    if axis not in over or call["dtype"] is not None or _is_index(values):
        return None
    owners = batch.owners(call, self=axis)
    if axis is None or owners is None:
        return None
    gradients = batch.summed(owners, values, axis, over)
    if not call.get("keepdim"):
        gradients = gradients.squeeze([each + 1 for each in over])
    return Deferred((Dense(gradients),), gradients.shape[1:], values)


@defers("add.Tensor")
def gradients_of_separate_calls(call: Call, batch: Batch) -> Deferred | None:
    """Autograd adds these up for a weight that was applied to one part of the batch at a time."""
    first, second = call["self"], call["other"]
    if not isinstance(second, Tensor) or first.shape != second.shape or call["alpha"] != 1:
        return None
    ours, theirs = batch.ownership.read(first), batch.ownership.read(second)
    if not (isinstance(ours, Rows) and isinstance(theirs, Rows)):
        return None
    if ours.selected or theirs.selected or not isinstance(merge(ours, theirs), Mixed):
        return None
    shares = from_rows(first, ours, batch.examples), from_rows(second, theirs, batch.examples)
    return Deferred(added(shares[0].terms, shares[1].terms), first.shape, first)


@defers("embedding_dense_backward")
def embedding_gradient(call: Call, batch: Batch) -> Deferred | None:
    gradient, ids = call["grad_output"], call["indices"]
    axis = batch.axis_of(gradient, ids)
    if axis is None or axis >= ids.ndim or call["scale_grad_by_freq"]:
        return None
    owners = batch.owners(call, grad_output=axis, indices=axis)
    if owners is None:
        return None
    if call["padding_idx"] >= 0:
        gradient = gradient.masked_fill((ids == call["padding_idx"])[..., None], 0)
    ids, gradient = ids.movedim(axis, 0), gradient.movedim(axis, 0)
    return batch.lookup(owners, ids, gradient, call["num_weights"])


@defers("index_put index_add")
def indexed_table_gradient(call: Call, batch: Batch) -> Deferred | None:
    """The gradient of `table[ids]`, where several examples read one row."""
    table, name = call["self"], "source" if "source" in call.given else "values"
    adds = call.get("accumulate") or call.get("alpha") == 1
    if not adds or masks_of_data(call) or batch.ownership.read(table) is not None:
        return None
    indexing, values = Indexing.of(call), call[name]
    count, block = len(indexing.indices), len(indexing.block)
    indices = torch.broadcast_tensors(*indexing.indices.values())
    if list(indexing.indices) != list(range(count)):
        return None
    if values.shape != (*indices[0].shape, *table.shape[count:]):
        return None
    axis = batch.axis_of(values)
    mark = batch.ownership.read(values)
    for index in indices:
        mark = merge(mark, batch.ownership.read(index))
    if axis is None or axis >= block or not isinstance(mark, Rows) or mark.selected:
        return None
    if destination_rows(indexing, axis, mark, table.shape) is not None or table.any():
        return None
    ids = torch.zeros_like(indices[0], dtype=torch.long)
    for index, size in zip(indices, table.shape, strict=False):
        ids = ids * size + index % size
    height = table.shape[:count].numel()
    flat = batch.lookup(mark.owners, ids.movedim(axis, 0), values.movedim(axis, 0), height)
    if count == 1:
        return flat
    check_room(batch.examples, table)
    gradients = flat.terms[0].written_out().view(batch.examples, *table.shape)
    return Deferred((Dense(gradients),), table.shape, table)


@defers("convolution_backward")
def convolution_gradient(call: Call, batch: Batch) -> tuple[Any, ...] | None:
    wanted = call["output_mask"]
    owners = batch.owners(call, grad_output=0, input=0)
    if owners is None or not any(wanted[1:]):
        return None
    check_room(batch.examples, call["weight"])
    pairs = zip(*batch.grouped(owners, call["grad_output"], call["input"]), strict=True)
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
    call: Call, batch: Batch, over: set[int], normalised: Callable[[], Tensor]
) -> tuple[Any, ...] | None:
    """For a layer that ends in `normalised * weight + bias`, broadcast `over` these axes."""
    gradient, wanted = call["grad_out"], call["output_mask"]
    axis = batch.axis_of(gradient, call["input"])
    if axis not in over or not any(wanted[1:]):
        return None
    owners = batch.owners(call, grad_out=axis, input=axis, mean=axis, rstd=axis)
    if owners is None:
        return None
    like = call["weight"] if call["weight"] is not None else call["bias"]
    factors = (lambda: normalised().mul_(gradient), lambda: gradient)
    return _input_gradient(call), *(
        batch.summed_to(like, owners, factor(), axis, over) if is_wanted else None
        for factor, is_wanted in zip(factors, wanted[1:], strict=False)
    )


@defers("native_layer_norm_backward _fused_rms_norm_backward")
def layer_norm_gradient(call: Call, batch: Batch) -> tuple[Any, ...] | None:
    values, mean = call["input"], call.get("mean")
    over = set(range(values.ndim - len(call["normalized_shape"])))

    def normalised() -> Tensor:
        return (precise(values) - (0 if mean is None else mean)).mul_(call["rstd"])

    return _norm_gradients(call, batch, over, normalised)


@defers("native_group_norm_backward")
def group_norm_gradient(call: Call, batch: Batch) -> tuple[Any, ...] | None:
    values = call["input"]

    def normalised() -> Tensor:
        groups = precise(values).reshape(call["N"], call["group"], -1)
        return (groups - call["mean"][..., None]).mul_(call["rstd"][..., None]).view(values.shape)

    return _norm_gradients(call, batch, set(range(values.ndim)) - {1}, normalised)


@defers("native_batch_norm_backward")
def frozen_batch_norm_gradient(call: Call, batch: Batch) -> tuple[Any, ...] | None:
    values = call["input"]
    channels = (-1, *[1] * (values.ndim - 2))

    def normalised() -> Tensor:
        scale = (precise(call["running_var"]) + call["eps"]).rsqrt().view(channels)
        return (precise(values) - call["running_mean"].view(channels)).mul_(scale)

    over = set(range(values.ndim)) - {1}
    return None if call["train"] else _norm_gradients(call, batch, over, normalised)
