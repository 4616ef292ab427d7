"""These rules cover reading and writing by index. Rows can move, so they look at the indices.

A taint made from indices holds for this batch: a slice that no example wrote to is nobody's, since
it also stays unwritten when each example runs alone.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truetune.gradients.tracing.op_call import Call
from truetune.gradients.tracing.taint import NO_OWNER, PerExample, one_axis_of, rows
from truetune.gradients.tracing.taint_rules.masks import read_by_mask, write_by_mask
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
    picked = one_axis_of(operand.rows.owners[index.cpu().numpy()])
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
        positions, owners = np.broadcast_arrays(index.cpu().numpy(), owners)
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
