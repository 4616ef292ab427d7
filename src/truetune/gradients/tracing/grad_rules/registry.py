"""The table of deferred sums, and the regrouping by example that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truetune.gradients.factored.forms import Dense, Lookup, Outer, in_smaller_form
from truetune.gradients.kernels import Kernels
from truetune.gradients.tracing.deferred import (
    CannotTrace,
    Deferred,
    by_example,
    unowned_rows_are_zero,
)
from truetune.gradients.tracing.op_call import Call, overloads
from truetune.gradients.tracing.taint import Mixed, Owners, PerExample, Taint, merge
from truetune.gradients.tracing.taint_store import TaintStore


@dataclass(frozen=True)
class GradContext:
    """What a sum needs to know of the pass that it runs in."""

    ownership: TaintStore
    examples: int
    kernels: Kernels

    def axis_of(self, *tensors: Tensor) -> int | None:
        marks = (self.ownership.read(tensor) for tensor in tensors)
        return next(
            (m.axis for m in marks if isinstance(m, PerExample) and m.axis is not None), None
        )

    def owners(self, call: Call, /, **axes: int | None) -> Owners | None:
        """Who owns each row that `call` sums, if the named operands hold them along these axes.

        None if examples lie anywhere else, in these operands or in any other.
        """
        joint: Taint = None
        for name, _, tensor in call.tensors:
            mark = self.ownership.read(tensor)
            if isinstance(mark, Mixed) or (mark is not None and name not in axes):
                return None
            if mark is not None and mark.axis not in (axes[name], None):
                return None
            joint = merge(joint, mark if mark is None or mark.axis is None else mark.along(0))
        return joint.owners if isinstance(joint, PerExample) and joint.axis is not None else None

    def grouped(self, owners: Owners, *factors: Tensor) -> list[Tensor]:
        """Factors of a product, each [rows, ...], regrouped by example."""
        if not any(not is_index(each) and unowned_rows_are_zero(each, owners) for each in factors):
            raise CannotTrace("sums rows that no example's loss accounts for")
        return [by_example(factor, owners, self.examples) for factor in factors]

    def outer(
        self, owners: Owners, left: Tensor, right: Tensor, used: Tensor | None = None
    ) -> Outer | Dense:
        """`used` is as in `Outer`, and only for owners in equal runs, which keep their order."""
        left_rows, right_rows = self.grouped(owners, left, right)
        term = in_smaller_form(Outer(left_rows, right_rows, used, self.kernels))
        if isinstance(term, Outer):
            self.ownership.freeze(left)
            self.ownership.freeze(right)
        return term

    def lookup(self, owners: Owners, ids: Tensor, values: Tensor, height: int) -> Deferred:
        """Rows `values` [rows, *more, *rest], added to a table at `ids` [rows, *more]."""
        self.ownership.freeze(values)
        rest = values.shape[ids.ndim :]
        ids, grouped = self.grouped(owners, ids.to(values.device).long() % height, values)
        ids = ids.reshape(self.examples, -1)
        term = Lookup(ids, grouped.reshape(*ids.shape, *rest), height, self.kernels)
        return Deferred((term,), (height, *rest), values)

    def summed(self, owners: Owners, values: Tensor, axis: int, over: set[int]) -> Tensor:
        """[examples, *shape]: each example's sum `over` these axes, which keep a size of 1."""
        dtype = torch.promote_types(values.dtype, torch.float32)
        if others := sorted(over - {axis}):
            values = values.sum(others, keepdim=True, dtype=dtype)
        (grouped,) = self.grouped(owners, values.movedim(axis, 0) if axis else values)
        return grouped.sum(1, dtype=dtype).unsqueeze(1 + axis)


def is_index(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


Sum = Callable[[Call, GradContext], Any]
GRAD_RULES: dict[str, Sum] = {}
DECLINE_BY_FORM: set[str] = set()


def grad_rule(names: str, *, cacheable: bool = False) -> Callable[[Sum], Sum]:
    """`cacheable`: whether it answers None never depends on a tensor's values."""

    def register(function: Sum) -> Sum:
        for name in overloads(names):
            if GRAD_RULES.setdefault(name, function) is not function:
                raise ValueError(f"{name} is deferred in two ways")
            if cacheable:
                DECLINE_BY_FORM.add(name)
        return function

    return register
