"""Computes each example's gradient norm: the ghost norm from Gram matrices, or the plain one."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from truetune.backend.precision import full_precision, sum_of_squares
from truetune.backend.views import View
from truetune.gradients.factored.forms import (
    Dense,
    GradForm,
    GradForms,
    Lookup,
    Outer,
    Stacked,
    Streamed,
    materialize,
)
from truetune.gradients.factored.products import gram, slack_share, use_tensor_cores
from truetune.gradients.kernels import Kernels

# Gram terms can cancel, leaving a sum that is mostly rounding. This many roundings of each term
# are added to the squared norm, so that it is never too small: 2^-20 of each term in fp32.
_ROUNDINGS = 8
# bf16 moves a gradient by a hundredth anyway, so the tensor cores' slack is judged more mildly.
_TENSOR_CORES_WEIGHT = 1 / 32
_STACKED_ELEMENTS = 1 << 24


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
        joined.append(Outer(left, right, outers[0].kernels))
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
        known = (each for factor, each in self._recent if _is_the_same(factor, first))
        if first is not second or (found := next(known, None)) is None:
            found = gram(kernels, first, second)
        if first is second:
            self._recent.append((first, found))
        return found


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
    parts = []
    for one, other in combinations_with_replacement(factored, 2):
        part = _sum_and_size(_gram_terms(one, other, grams or Grams()))
        parts.append(part if one is other else 2 * part)
    if isinstance(first, Streamed):
        stacks = _streamed_terms(first, next((t for t in forms if isinstance(t, Lookup)), None))
        parts.append(torch.cat([_sum_and_size(terms) for terms in stacks], 1))
    return _with_slack(sum(parts[1:], parts[0]), max(map(_tensor_core_slack, forms)))


def total_squared_norms(gradients: Iterable[GradForms]) -> list[Tensor]:
    """Returns a few `squared_norms` whose sum is that of all. Like products are taken together."""
    grams, found = Grams(), []
    waiting: dict[Hashable, list[Outer]] = defaultdict(list)
    for forms in gradients:
        first = forms[0]
        if len(forms) > 1 or not isinstance(first, Outer):
            found.append(squared_norms(forms, grams))
            continue
        examples, rows, _ = first.left.shape
        like = waiting[key := (rows, first.left.device, first.left.dtype, first.right.dtype)]
        like.append(first)
        if len(like) * examples * rows**2 >= _STACKED_ELEMENTS:
            found.append(_of_like_products(waiting.pop(key), grams))
    return found + [_of_like_products(like, grams) for like in waiting.values()]


def _of_like_products(like: list[Outer], grams: Grams) -> Tensor:
    pairs = [[grams.of(f, f, form.kernels) for f in (form.left, form.right)] for form in like]
    terms = torch.stack([left for left, _ in pairs]).mul_(
        torch.stack([right for _, right in pairs])
    )
    return _with_slack(_sum_and_size(terms), max(map(_tensor_core_slack, like))).sum(1)


def _sum_and_size(terms: Tensor) -> Tensor:
    """Adds up the last two axes as they are, and then without their signs."""
    return torch.stack([terms.sum((-2, -1)), terms.abs_().sum((-2, -1))])


def _with_slack(sum_and_size: Tensor, tensor_cores: float) -> Tensor:
    (total, size), usual = sum_and_size, _ROUNDINGS * torch.finfo(sum_and_size.dtype).eps
    bound = total.clamp(min=0).add_(size, alpha=usual + tensor_cores)
    return torch.stack([bound, size * (usual + _TENSOR_CORES_WEIGHT * tensor_cores)])


def _tensor_core_slack(form: GradForm) -> float:
    if isinstance(form, Outer) and use_tensor_cores(form.left, form.right):
        return slack_share(form.left.shape[1], form.left.shape[2] + form.right.shape[2])
    if isinstance(form, Streamed) and use_tensor_cores(form.right):
        return slack_share(max(form.counts), form.height + form.right.shape[1])
    if isinstance(form, Lookup) and use_tensor_cores(form.values):
        return slack_share(0, form.values.shape[2:].numel())  # Only its Gram matrix uses them.
    return 0.0


def with_squared_norms(forms: GradForms, device: torch.device) -> tuple[GradForms, Tensor]:
    """Returns the gradient in its cheapest form, and its `squared_norms`."""
    with torch.no_grad(), full_precision(device):
        forms = in_cheapest_form(forms)
        return forms, squared_norms(forms).to(device)


def _gram_terms(one: Outer | Lookup, other: Outer | Lookup, grams: Grams) -> Tensor:
    """Returns [examples, rows, rows], whose sum is the inner product of the two gradients."""
    of = partial(grams.of, kernels=one.kernels)
    if isinstance(other, Outer):
        assert isinstance(one, Outer)
        return of(one.left, other.left) * of(one.right, other.right)
    values = other.values.reshape(*other.ids.shape, -1)
    if isinstance(one, Outer):
        columns = other.ids[:, None].expand(-1, one.left.shape[1], -1)
        return of(one.right, values) * one.left.gather(2, columns)
    return of(values, values).mul(other.ids[:, :, None] == other.ids[:, None])


def _streamed_terms(one: Streamed, tied: Lookup | None) -> list[Tensor]:
    """Returns, for each stack of examples, terms whose sums are |one|^2 + 2 <one, tied>."""
    of, rights = partial(gram, one.kernels), one.stacks(one.right)
    ids = one.owners.new_zeros(len(one.owners), 0) if tied is None else tied.ids[one.owners]
    at_ids = one.right.new_zeros(ids.shape)  # the left factor, where the lookups add their rows
    lefts: list[Tensor] = []
    for span, block in one.left():
        parts = [of(stack, stack) for stack in one.stacks(block)]
        lefts = list(map(Tensor.add_, parts, lefts)) if lefts else parts
        if tied is not None:
            places = (ids - span.start).clamp(0, block.shape[1] - 1)
            at_ids = block.gather(1, places).where(places + span.start == ids, at_ids)
    found = [left.mul_(of(right, right)) for left, right in zip(lefts, rights, strict=True)]
    if tied is None:
        return found
    stacks = zip(found, rights, tied.values.chunk(len(rights)), one.stacks(at_ids), strict=True)
    return [torch.cat([own, 2 * at * of(right, values)], 2) for own, right, values, at in stacks]
