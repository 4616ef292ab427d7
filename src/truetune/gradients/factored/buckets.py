"""Joins the small dense gradients of a pass, so that a few kernels serve hundreds of weights."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.backend import torch_private
from truetune.backend.precision import full_precision
from truetune.gradients.factored.forms import Dense, GradForms

_SMALL = 1 << 18  # values of one weight; copying more would cost more than its own kernels
_BUCKET_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Bucket:
    dense: Dense  # [examples, the values of all its weights]
    shapes: dict[str, torch.Size]

    def by_name(self) -> dict[str, GradForms]:
        parts = self._parts_of(self.dense.gradients)
        return {name: (Dense(part),) for name, part in zip(self.shapes, parts, strict=True)}

    def add_to(self, totals: Mapping[str, Tensor], weights: Tensor) -> None:
        gradients = self.dense.gradients
        with torch.no_grad(), full_precision(gradients.device):
            sums = self._parts_of(weights.to(gradients) @ gradients)
            torch_private.add_each([totals[name] for name in self.shapes], sums)

    def _parts_of(self, joined: Tensor) -> list[Tensor]:
        shapes, outer = self.shapes.values(), joined.shape[:-1]
        parts = joined.split_with_sizes([shape.numel() for shape in shapes], -1)
        return [part.view(outer + shape) for part, shape in zip(parts, shapes, strict=True)]


def take_buckets(gradients: dict[str, GradForms]) -> list[Bucket]:
    """Removes what goes into them from `gradients`, which frees it bucket by bucket."""
    buckets = []
    waiting: dict[Hashable, dict[str, Tensor]] = defaultdict(dict)
    sizes: dict[Hashable, int] = defaultdict(int)
    for name in list(gradients):
        form, *others = gradients[name]
        if others or not isinstance(form, Dense) or form.gradients.shape[1:].numel() > _SMALL:
            continue
        del gradients[name]
        values = form.materialize()
        waiting[key := (values.dtype, values.device)][name] = values
        sizes[key] += values.numel()
        if sizes[key] >= _BUCKET_ELEMENTS:
            buckets.append(_joined(waiting.pop(key)))
            del sizes[key]
    return buckets + [_joined(rest) for rest in waiting.values()]


def _joined(parts: dict[str, Tensor]) -> Bucket:
    shapes = {name: part.shape[1:] for name, part in parts.items()}
    flat = [part.reshape(part.shape[0], shapes[name].numel()) for name, part in parts.items()]
    return Bucket(Dense(torch.cat(flat, 1)), shapes)
