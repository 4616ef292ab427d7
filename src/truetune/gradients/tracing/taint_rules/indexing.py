"""These rules cover reading and writing by index or mask. Rows can move, so they look at values.

A taint made from indices holds for this batch: a slice that no example wrote to is nobody's, since
it also stays unwritten when each example runs alone.

If the data decides a mask, the k-th selected element is the k-th in the whole batch, so its
position depends on everybody. That is harmless only if every element ends up in the slice of the
example that it came from.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truetune.gradients.opaque import values_of
from truetune.gradients.tracing.op_call import Call
from truetune.gradients.tracing.taint import NO_OWNER, Owners, PerExample, Taint, one_axis_of, rows
from truetune.gradients.tracing.taint_rules.registry import TaintedOperand, rule
from truetune.gradients.tracing.taint_store import holds_data


@dataclass(frozen=True)
class Indexing:
    """In the result of `source[indices]`, one block of axes replaces the indexed ones."""

    indices: dict[int, Tensor]  # by the source axis that each indexes
    source_ndim: int

    @staticmethod
    def of(call: Call) -> "Indexing":
        ndim = call["self"].ndim
        if "index" in call.given:
            return Indexing({call["dim"] % max(ndim, 1): call["index"].reshape(-1)}, ndim)
        each: list[Tensor | None] = []
        for index in call["indices"]:
            each += index.nonzero().unbind(1) if _is_mask(index) else [index]
        return Indexing({axis: t for axis, t in enumerate(each) if t is not None}, ndim)

    @property
    def block(self) -> range:
        axes = list(self.indices)
        start = axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0
        return range(start, start + max(index.ndim for index in self.indices.values()))

    @property
    def result_ndim(self) -> int:
        return self.source_ndim - len(self.indices) + len(self.block)

    @property
    def passed_through(self) -> dict[int, int]:
        """Returns the result axis of each source axis that is not indexed."""
        source = [axis for axis in range(self.source_ndim) if axis not in self.indices]
        result = [axis for axis in range(self.result_ndim) if axis not in self.block]
        return dict(zip(source, result, strict=True))

    def result_axis(self, index: Tensor, axis: int) -> int:
        return self.block.stop - max(index.ndim, 1) + axis


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _has_scalar_mask(call: Call) -> bool:
    return any(_is_mask(index) and not index.ndim for index in call.get("indices") or ())


def masks_of_data(call: Call) -> list[Tensor]:
    return [index for index in call.get("indices") or () if _is_mask(index) and holds_data(index)]


@rule("index.Tensor index_select")
def read(call: Call, operand: TaintedOperand, output: Tensor) -> int | PerExample | None:
    if _has_scalar_mask(call):
        return None
    if masks_of_data(call):
        return read_by_mask(call, operand)
    indexing = Indexing.of(call)
    if operand.name != "self":
        return indexing.result_axis(operand.tensor, operand.axis)
    if operand.axis not in indexing.indices:
        return indexing.passed_through[operand.axis]
    index = indexing.indices[operand.axis]
    if operand.rows.selected or not index.numel():
        return None
    picked = one_axis_of(operand.rows.owners[values_of(index)])
    return None if picked is None else rows(indexing.result_axis(index, picked[0]), picked[1])


@rule("index_put index_put_ _index_put_impl_ index_add index_add_ index_copy index_copy_")
def write(call: Call, operand: TaintedOperand, output: Tensor) -> int | PerExample | None:
    if _has_scalar_mask(call):
        return None
    if masks_of_data(call):
        return write_by_mask(call, operand)
    if operand.name == "self":
        return operand.axis
    indexing = Indexing.of(call)
    if operand.rows.selected:
        return None
    if operand.name in ("index", "indices"):
        axis = indexing.result_axis(operand.tensor, operand.axis)
    else:
        axis = operand.axis + indexing.result_ndim - operand.tensor.ndim
    if axis not in indexing.block:
        return {result: source for source, result in indexing.passed_through.items()}[axis]
    return destination_rows(indexing, axis, operand.rows, output.shape)


def destination_rows(
    indexing: Indexing, axis: int, taint: PerExample, shape: torch.Size
) -> PerExample | None:
    """Returns where values owned along result `axis` land, if no two examples share a slice."""
    for target, index in sorted(indexing.indices.items(), key=lambda item: holds_data(item[1])):
        owners = taint.owners.reshape(-1, *[1] * (indexing.block.stop - 1 - axis))
        positions, owners = np.broadcast_arrays(values_of(index), owners)
        landed = np.full(shape[target], NO_OWNER, np.int32)
        owned = owners != NO_OWNER
        landed[positions[owned]] = owners[owned]
        if (landed[positions[owned]] == owners[owned]).all():
            return rows(target, landed)
    return None


@rule("gather")
def gather(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    along_examples = operand.axis == call["dim"] % output.ndim
    return None if along_examples and operand.name == "self" else operand.axis


@rule(
    """scatter.src scatter.value scatter_.src scatter_.value scatter_add scatter_add_
    scatter_reduce.two scatter_reduce_.two"""
)
def scatter(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    along_examples = operand.axis == call["dim"] % output.ndim
    return None if along_examples and operand.name != "self" else operand.axis


@rule("index_fill.int_Scalar index_fill_.int_Scalar")
def fill_shared_positions(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    return operand.axis if operand.name == "self" else None


def _selection(mask: Tensor, taint: PerExample) -> Owners:
    """Returns the owner of each element that `mask` keeps of a tensor that `taint` describes."""
    return taint.owners[values_of(mask.nonzero()[:, taint.axis])]


def _owners_along(taint: Taint, axis: int) -> Owners | None:
    if isinstance(taint, PerExample) and taint.axis == axis and NO_OWNER not in taint.owners:
        return taint.owners
    return None


def read_by_mask(call: Call, operand: TaintedOperand) -> PerExample | None:
    mask, *others = call["indices"]
    if others or operand.rows.selected or operand.axis >= mask.ndim:
        return None
    return rows(0, _selection(mask, operand.rows), selected=True)


def write_by_mask(call: Call, operand: TaintedOperand) -> int | PerExample | None:
    mask, *others = call["indices"]
    values, of_mask = call["values"], operand.taint_of("indices")
    if others or not isinstance(of_mask, PerExample) or of_mask.axis is None:
        return None
    rank = call["self"].ndim - mask.ndim + 1
    of_values = operand.taint_of("values")
    # Every selected element gets the same: a broadcast, or the zeros of the backward pass.
    if values.ndim < rank or values.shape[-rank] == 1 or (of_values is None and not values.any()):
        return None if operand.name == "values" else operand.axis
    owners = _owners_along(of_values, values.ndim - rank)
    if owners is None or not np.array_equal(owners, _selection(mask, of_mask)):
        return None
    return of_mask if operand.name == "values" else operand.axis


def _rows_filled(mask: Tensor, taint: Taint, shape: tuple[int, ...]) -> Owners | None:
    """Returns the owner of each row of a tensor of `shape` that holds just what `mask` selects."""
    owners = _owners_along(taint, 0)
    if owners is None or not shape or (isinstance(taint, PerExample) and taint.selected):
        return None
    counts = values_of(mask.reshape(len(mask), -1).sum(1))
    row = max(int(np.prod(shape[1:])), 1)
    if (counts % row).any() or counts.sum() != shape[0] * row:
        return None
    return owners.repeat(counts // row)


@rule("masked_scatter masked_scatter_")
def fill_selected_in_order(
    call: Call, operand: TaintedOperand, output: Tensor
) -> int | PerExample | None:
    """A vision-language model uses this to put each image's patches among its text's tokens."""
    mask, of_mask = call["mask"], operand.taint_of("mask")
    if not mask.ndim == call["self"].ndim == output.ndim:
        return None
    filled = _rows_filled(mask.expand_as(output), of_mask, call["source"].shape)
    owners = _owners_along(operand.taint_of("source"), 0)
    if filled is None or owners is None or not np.array_equal(filled, owners):
        return None
    assert isinstance(of_mask, PerExample)
    return of_mask if operand.name == "source" else operand.axis


@rule("masked_scatter_backward")
def take_selected_in_order(
    call: Call, operand: TaintedOperand, output: Tensor
) -> PerExample | None:
    mask, gradient = call["mask"], call["grad_output"]
    if mask.ndim != gradient.ndim or operand.rows != operand.taint_of("mask"):
        return None
    filled = _rows_filled(mask.expand_as(gradient), operand.rows, output.shape)
    return None if filled is None else rows(0, filled)
