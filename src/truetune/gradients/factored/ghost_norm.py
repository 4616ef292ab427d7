"""Computes each example's gradient norm: the ghost norm from Gram matrices, or the plain one."""

from collections import deque
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from truetune.backend.precision import at_least_fp32, full_precision, sum_of_squares
from truetune.backend.views import View
from truetune.gradients.factored.forms import (
    Dense,
    GradForms,
    Lookup,
    Outer,
    Stacked,
    Streamed,
    materialize,
)
from truetune.gradients.kernels import Kernels

# Gram terms can cancel, leaving a sum that is mostly rounding. This many roundings of each term
# are added to the squared norm, so that it is never too small: 2^-20 of each term in fp32.
_ROUNDINGS = 8


def in_cheapest_form(forms: GradForms) -> GradForms:
    """Returns one dense or stacked form, or else factors with at most one of a kind."""
    if len(forms) == 1 and isinstance(forms[0], Dense | Stacked):
        return forms
    outers = [form for form in forms if isinstance(form, Outer)]
    lookups = [form for form in forms if isinstance(form, Lookup)]
    joined: list[Outer | Lookup] = []
    if len(outers) == 1:
        joined += outers
    elif outers:
        left, right = _join([t.left for t in outers]), _join([t.right for t in outers])
        joined.append(Outer(left, right, kernels=outers[0].kernels))
    if lookups:
        ids, values = _join([t.ids for t in lookups]), _join([t.values for t in lookups])
        joined.append(replace(lookups[0], ids=ids, values=values))
    others = [form for form in forms if not isinstance(form, Outer | Lookup)]
    if len(others) == 1 and isinstance(others[0], Streamed) and not outers:
        return (*others, *joined)  # an output layer, perhaps tied to the embeddings
    if others or any(form.is_smaller_materialized() for form in joined):
        return (Dense(materialize((*joined, *others))),)
    return tuple(joined)


def _join(factors: list[Tensor]) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, 1)


class Grams:
    """Remembers the last few Gram matrices, as neighbouring weights often share their input."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Tensor, Tensor]] = deque(maxlen=3)

    def of(self, first: Tensor, second: Tensor, kernels: Kernels) -> Tensor:
        """Returns [examples, rows, rows], which must not be written to."""
        known = (gram for factor, gram in self._recent if _is_the_same(factor, first))
        if first is not second or (gram := next(known, None)) is None:
            upcast = at_least_fp32(first)
            other = upcast if second is first else second.to(upcast.dtype)
            gram = kernels.products(upcast, other.mT)
        if first is second:
            self._recent.append((first, gram))
        return gram


def _is_the_same(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage() and (
        (first.dtype, View.of(first)) == (second.dtype, View.of(second))
    )


def squared_norms(forms: GradForms, grams: Grams | None = None) -> Tensor:
    """Returns [2, examples]: an upper bound on each squared norm, and how much of it is slack.

    `forms` are in their cheapest form.
    """
    first = forms[0]
    if isinstance(first, Stacked):
        return torch.stack([squared_norms((part,)) for part in first.parts]).sum(0)
    if isinstance(first, Dense):
        squares = sum_of_squares(first.materialize())
        return torch.stack([squares, torch.zeros_like(squares)])
    factored = [form for form in forms if isinstance(form, Outer | Lookup)]
    sums, sizes = [], []
    for one, other in combinations_with_replacement(factored, 2):
        parts = _gram_terms(one, other, grams or Grams())
        times = 1 if one is other else 2
        sums.append(times * parts.sum((1, 2)))
        sizes.append(times * parts.abs_().sum((1, 2)))
    if isinstance(first, Streamed):
        each = _streamed_terms(first, next((t for t in forms if isinstance(t, Lookup)), None))
        sums.append(torch.stack([parts.sum() for parts in each]))
        sizes.append(torch.stack([parts.abs_().sum() for parts in each]))
    total = torch.stack(sums).sum(0)
    slack = _ROUNDINGS * torch.finfo(total.dtype).eps * torch.stack(sizes).sum(0)
    return torch.stack([total.clamp(min=0) + slack, slack])


def with_squared_norms(forms: GradForms, device: torch.device) -> tuple[GradForms, Tensor]:
    """Returns the gradient in its cheapest form, and its `squared_norms`."""
    with torch.no_grad(), full_precision(device):
        forms = in_cheapest_form(forms)
        return forms, squared_norms(forms).to(device)


def _gram_terms(one: Outer | Lookup, other: Outer | Lookup, grams: Grams) -> Tensor:
    """Returns [examples, rows, rows], whose sum is the inner product of the two gradients."""
    gram = partial(grams.of, kernels=one.kernels)
    if isinstance(other, Outer):
        assert isinstance(one, Outer)
        return gram(one.left, other.left) * gram(one.right, other.right)
    values = other.values.reshape(*other.ids.shape, -1)
    if isinstance(one, Outer):
        columns = other.ids[:, None].expand(-1, one.left.shape[1], -1)
        return gram(one.right, values) * one.left.gather(2, columns)
    return gram(values, values).mul(other.ids[:, :, None] == other.ids[:, None])


def _streamed_terms(one: Streamed, tied: Lookup | None) -> list[Tensor]:
    """Returns, for each example, terms whose sum is |one|^2 + 2 <one, tied>."""
    product = one.kernels.product
    grams = [one.right.new_zeros(len(one.right[rows]), len(one.right[rows])) for rows in one.rows]
    ids = one.owners.new_zeros(len(one.owners), 0) if tied is None else tied.ids[one.owners]
    at_ids = one.right.new_zeros(ids.shape)  # the left factor, where the lookups add their rows
    for span, block in one.left():
        for gram, rows in zip(grams, one.rows, strict=True):
            gram += product(block[rows], block[rows].T)
        places = (ids - span.start).clamp(0, block.shape[1] - 1)
        at_ids = block.gather(1, places).where(places + span.start == ids, at_ids)
    found = []
    for example, (gram, rows) in enumerate(zip(grams, one.rows, strict=True)):
        right = one.right[rows]
        found.append(gram.mul_(product(right, right.T)))
        if tied is not None:
            across = product(right, tied.values[example].to(right.dtype).T)
            found[-1] = torch.cat([gram, 2 * at_ids[rows] * across], 1)
    return found
