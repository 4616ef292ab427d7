"""Holds the table of gradient rules, and the regrouping by example that they share."""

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
    """Holds what a gradient rule needs to know of the pass that it runs in."""

    taint_store: TaintStore
    examples: int
    kernels: Kernels

    def axis_of(self, *tensors: Tensor) -> int | None:
        taints = (self.taint_store.read(tensor) for tensor in tensors)
        return next(
            (m.axis for m in taints if isinstance(m, PerExample) and m.axis is not None), None
        )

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

    def outer(
        self, owners: Owners, left: Tensor, right: Tensor, used: Tensor | None = None
    ) -> Outer | Dense:
        """`used` is as in `Outer`, and only for owners in equal runs, which keep their order."""
        left_rows, right_rows = self.grouped(owners, left, right)
        form = in_smaller_form(Outer(left_rows, right_rows, used, self.kernels))
        if isinstance(form, Outer):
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
        return grouped.sum(1, dtype=dtype).unsqueeze(1 + axis)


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
