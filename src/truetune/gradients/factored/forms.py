"""Holds every example's gradient of one tensor, materialized or as factors.

Each form can write itself out, pick or drop examples, and add its weighted sum to a gradient. All
arithmetic is as accurate as fp32, or better.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from truetune.backend.precision import at_least_fp32
from truetune.gradients.factored.products import (
    add_split_product,
    products,
    split,
    use_tensor_cores,
)
from truetune.gradients.kernels import TORCH_KERNELS, Kernels


def _each(values: Tensor, like: Tensor) -> Tensor:
    """Shapes one value an example to broadcast against `like`."""
    return values.to(like.device).view(-1, *[1] * (like.ndim - 1))


def _zero_unless(kept: Tensor, tensor: Tensor) -> Tensor:
    if kept.is_cpu and kept.all():  # elsewhere, asking would cost more than copying
        return tensor
    return torch.where(_each(kept, tensor), tensor, 0)


@dataclass(frozen=True, eq=False)
class Dense:
    gradients: Tensor  # [examples, *shape]

    @property
    def nbytes(self) -> int:
        return self.gradients.nbytes

    def materialize(self) -> Tensor:
        return at_least_fp32(self.gradients)

    def of(self, example: int) -> "Dense":
        return Dense(self.gradients[example, None])

    def only(self, kept: Tensor) -> "Dense":
        return Dense(_zero_unless(kept, self.gradients))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        gradients = self.gradients.to(total.dtype)
        # Sum in memory order, since a transposed gradient would otherwise be copied first.
        order = sorted(range(total.ndim), key=lambda axis: -gradients.stride(axis + 1))
        gradients = gradients.permute(0, *[axis + 1 for axis in order])
        if len(gradients) == 1:
            total.permute(order).addcmul_(gradients[0], weights.to(total)[0])
        else:
            total.permute(order).add_(torch.tensordot(weights.to(total), gradients, 1))


@dataclass(frozen=True, eq=False)
class Outer:
    """Example b's gradient is `left[b].T @ right[b]`."""

    left: Tensor  # [examples, rows, height]
    right: Tensor  # [examples, rows, width]
    kernels: Kernels = TORCH_KERNELS

    @property
    def nbytes(self) -> int:
        return self.left.nbytes + self.right.nbytes

    def materialize(self) -> Tensor:
        return products(self.kernels, self.left.mT, self.right)

    def of(self, example: int) -> "Outer":
        return Outer(self.left[example, None], self.right[example, None], self.kernels)

    def only(self, kept: Tensor) -> "Outer":
        return Outer(_zero_unless(kept, self.left), _zero_unless(kept, self.right), self.kernels)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        left, right, scales = self.left, self.right, _each(weights.to(total.dtype), self.left)
        scales_left = left.shape[2] < right.shape[2]  # the narrower, as that is less work
        if use_tensor_cores(left, right):
            total, left, right = (total.T, right, left) if scales_left else (total, left, right)
            add_split_product(total, left.flatten(0, 1), split(right, scales).flatten(0, 1))
            return
        left, right = left.to(total.dtype), right.to(total.dtype)
        left, right = (left * scales, right) if scales_left else (left, right * scales)
        self.kernels.add_product(total, left.flatten(0, 1).T, right.flatten(0, 1))

    def is_smaller_materialized(self) -> bool:
        """The same test decides the cheaper norm: rows^2 (h + w) against rows h w."""
        (_, count, height), width = self.left.shape, self.right.shape[-1]
        return count * (height + width) >= height * width


@dataclass(frozen=True, eq=False)
class Lookup:
    """Example b's gradient adds each `values[b, r]` to row `ids[b, r]` of a table of zeros."""

    ids: Tensor  # [examples, rows], int64
    values: Tensor  # [examples, rows, *rest]
    height: int
    kernels: Kernels = TORCH_KERNELS

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def of(self, example: int) -> "Lookup":
        return replace(self, ids=self.ids[example, None], values=self.values[example, None])

    def materialize(self) -> Tensor:
        examples, _, *rest = self.values.shape
        starts = torch.arange(examples, device=self.ids.device)[:, None] * self.height
        values = at_least_fp32(self.values).flatten(0, 1)
        table = values.new_zeros(examples * self.height, *rest)
        table.index_add_(0, (self.ids + starts).flatten(), values)
        return table.unflatten(0, (examples, -1))

    def only(self, kept: Tensor) -> "Lookup":
        return replace(self, values=_zero_unless(kept, self.values))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        values = self.values.to(total.dtype) * _each(weights.to(total.dtype), self.values)
        total.index_add_(0, self.ids.flatten(), values.flatten(0, 1))

    def is_smaller_materialized(self) -> bool:
        return self.ids.shape[1] >= self.height


@dataclass(frozen=True, eq=False)
class Stacked:
    """Holds one matrix for each expert, along axis 0 of the weight."""

    parts: tuple[Dense | Outer, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def of(self, example: int) -> "Stacked":
        return Stacked(tuple(part.of(example) for part in self.parts))

    def materialize(self) -> Tensor:
        return torch.stack([part.materialize() for part in self.parts], 1)

    def only(self, kept: Tensor) -> "Stacked":
        return Stacked(tuple(part.only(kept) for part in self.parts))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        for part, matrix in zip(self.parts, total, strict=True):
            part.add_to(matrix, weights)


@dataclass(frozen=True, eq=False)
class Streamed:
    """This is an `Outer` without padding, whose left factor is too large and comes in spans."""

    left: Callable[[], Iterator[tuple[slice, Tensor]]]  # columns, as [rows, span]
    right: Tensor  # [rows, width]
    owners: Tensor  # [rows], ascending
    counts: tuple[int, ...]  # of each example's rows
    height: int
    kernels: Kernels

    @property
    def nbytes(self) -> int:
        return self.right.nbytes

    def stacks(self, matrix: Tensor) -> Sequence[Tensor]:
        """Divides its rows into [examples, rows, width]: as one stack, if all have equally many."""
        if len(set(self.counts)) == 1:
            return [matrix.unflatten(0, (len(self.counts), self.counts[0]))]
        return [rows[None] for rows in matrix.split(list(self.counts))]

    def materialize(self) -> Tensor:
        right = at_least_fp32(self.right)
        whole = right.new_empty(len(self.counts), self.height, right.shape[1])
        for span, block in self.left():
            pairs = zip(self.stacks(block), self.stacks(self.right), strict=True)
            whole[:, span] = torch.cat([products(self.kernels, a.mT, b) for a, b in pairs])
        return whole

    def of(self, example: int) -> "Streamed":
        start, count = sum(self.counts[:example]), self.counts[example]
        rows = slice(start, start + count)

        def left() -> Iterator[tuple[slice, Tensor]]:
            return ((span, block[rows]) for span, block in self.left())

        owners = self.owners[rows] * 0
        return replace(self, left=left, right=self.right[rows], owners=owners, counts=(count,))

    def only(self, kept: Tensor) -> "Streamed":
        kept = kept.to(self.owners.device)[self.owners]

        def left() -> Iterator[tuple[slice, Tensor]]:
            return ((span, _zero_unless(kept, block)) for span, block in self.left())

        return replace(self, left=left, right=_zero_unless(kept, self.right))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        scales, is_split = weights.to(total)[self.owners, None], use_tensor_cores(self.right)
        right = split(self.right, scales) if is_split else self.right.to(total.dtype) * scales
        for span, block in self.left():
            if is_split:
                add_split_product(total[span], block, right)
            else:
                self.kernels.add_product(total[span], block.T.to(total.dtype), right)


GradForm = Dense | Outer | Lookup | Stacked | Streamed
GradForms = tuple[GradForm, ...]  # a sum: a weight that is used twice has two


def materialize(forms: GradForms) -> Tensor:
    first, *rest = (form.materialize() for form in forms)
    return sum(rest, first)


def added(first: GradForms, second: GradForms) -> GradForms:
    """Returns the sum, with at most one dense form."""
    if not first and len(second) == 1:
        return second
    dense = tuple(form for form in first + second if isinstance(form, Dense))
    factored = tuple(form for form in first + second if not isinstance(form, Dense))
    return factored + ((Dense(materialize(dense)),) if len(dense) > 1 else dense)


def zero_gradient(weight: Tensor, shape: torch.Size | None = None) -> Tensor:
    """FSDP2 may gather a weight in half precision, or have freed it."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return torch.zeros(weight.shape if shape is None else shape, dtype=dtype, device=weight.device)
