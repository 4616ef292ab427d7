"""Defines the placeholder that autograd carries for a sum over examples, and its arithmetic."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.backend import torch_private
from truetune.backend.precision import full_precision
from truetune.gradients.factored.forms import (
    Dense,
    GradForm,
    GradForms,
    Lookup,
    Outer,
    Stacked,
    added,
    materialize,
)
from truetune.gradients.tracing.op_call import Call, overloads
from truetune.gradients.tracing.taint import NO_OWNER, Owners, PerExample

# Past this, one tensor's gradients risk the machine. The reference holds one example's at a time.
_MOST_MATERIALIZED_BYTES = 4 << 30


class CannotTrace(Exception):
    """The trace cannot keep the examples' shares apart. The message completes 'OPERATOR ...'."""


class Deferred(Tensor):
    """It is immutable, because autograd hands one gradient to several branches."""

    __torch_function__ = torch_private.no_torch_function
    forms: GradForms

    @staticmethod
    def __new__(cls, forms: GradForms, shape: Sequence[int], like: Tensor) -> "Deferred":
        self = torch_private.tensor_without_data(cls, shape, like.dtype, like.device)
        self.forms = forms
        return self

    def __init__(self, forms: GradForms, shape: Sequence[int], like: Tensor) -> None:
        """Torch's own would reject these arguments."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} was called on a per-example gradient outside its backward pass")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)})"


def by_example(tensor: Tensor, owners: Owners, examples: int) -> Tensor:
    """Regroups [rows, ...] as [examples, most rows of one, ...], padded with zeros.

    Rows that nobody owns are left out.
    """
    grouping = _grouping(owners.tobytes(), examples)
    if grouping == "blocks":
        return torch.unflatten(tensor, 0, (examples, -1))
    if grouping == "cycles":
        return torch.unflatten(tensor, 0, (-1, examples)).transpose(0, 1)
    assert isinstance(grouping, tuple)
    most, places = grouping
    source, example, slot = torch.from_numpy(places).to(tensor.device)
    grouped = tensor.new_zeros(examples, most, *tensor.shape[1:])
    grouped[example, slot] = tensor[source]
    return grouped


@lru_cache(maxsize=256)
def _grouping(packed_owners: bytes, examples: int) -> str | tuple[int, np.ndarray]:
    owners, everyone = np.frombuffer(packed_owners, np.int32), np.arange(examples)
    each = len(owners) // examples
    if each and np.array_equal(owners, everyone.repeat(each)):
        return "blocks"
    if each and np.array_equal(owners, np.tile(everyone, each)):
        return "cycles"
    source = np.argsort(owners, kind="stable")
    source = source[owners[source] != NO_OWNER]
    counts = np.bincount(owners[source], minlength=examples)
    slot = np.arange(len(source)) - (counts.cumsum() - counts).repeat(counts)
    return max(int(counts.max()), 1), np.stack([source, owners[source], slot]).astype(np.int64)


def unowned_rows_are_zero(tensor: Tensor, owners: Owners) -> bool:
    """Tells whether leaving out the rows that nobody owns changes nothing."""
    if _all_are_owned(owners.tobytes()):
        return True
    return not tensor[torch.from_numpy(owners == NO_OWNER).to(tensor.device)].any()


@lru_cache(maxsize=256)
def _all_are_owned(packed_owners: bytes) -> bool:
    return NO_OWNER not in np.frombuffer(packed_owners, np.int32)


def from_gradients(gradients: Tensor, like: Tensor | None = None) -> Deferred:
    """Turns [examples, *shape] into the placeholder for their sum, in the dtype of `like`."""
    return Deferred((Dense(gradients),), gradients.shape[1:], gradients if like is None else like)


def check_fits(examples: int, like: Tensor) -> None:
    if examples * like.numel() * 4 > _MOST_MATERIALIZED_BYTES:
        raise CannotTrace("would need every example's gradient of a large weight at once")


def from_rows(gradient: Tensor, taint: PerExample, examples: int) -> Deferred:
    """Turns a gradient whose slices each belong to one example into such a placeholder."""
    axis, device = taint.axis, gradient.device
    if axis is not None and not unowned_rows_are_zero(gradient.movedim(axis, 0), taint.owners):
        raise CannotTrace("gives a gradient that no example's loss accounts for")
    if axis == 0:
        ids = by_example(torch.arange(len(gradient), device=device), taint.owners, examples)
        values = by_example(gradient.clone(), taint.owners, examples)
        return Deferred((Lookup(ids, values, len(gradient)),), gradient.shape, gradient)
    check_fits(examples, gradient)
    owners = torch.tensor(taint.owners, device=device)
    owners = owners[0] if axis is None else owners.view(-1, *[1] * (gradient.ndim - 1 - axis))
    everyone = torch.arange(examples, device=device).view(-1, *[1] * gradient.ndim)
    return from_gradients(torch.where(owners == everyone, gradient, 0))


def apply(call: Call, examples: int) -> Any:
    """Run an operator whose operands are placeholders or the same for all examples.

    Each example's share goes through it alone, as it would in that example's own backward pass.
    """
    if call.info.written:
        raise CannotTrace("writes in place to or from a sum over examples")
    shortcut = _SHORTCUTS.get(call.info.name)
    result = shortcut(call) if shortcut else None
    if result is not None:
        return result
    with full_precision(call.device):
        return _share_by_share(call, examples)


def _share_by_share(call: Call, examples: int) -> Any:
    shares = {}
    for _, _, tensor in call.tensors:
        check_fits(examples, tensor)
        if isinstance(tensor, Deferred):
            shares[id(tensor)] = materialize(tensor.forms).to(tensor.dtype).contiguous()
    results = []
    for example in range(examples):
        # A copy of its own, since an operator such as as_strided reads the whole storage.
        own = {key: gradients[example].clone() for key, gradients in shares.items()}
        results.append(_run_on(call, own))
    return _restack(results)


def _run_on(call: Call, shares: dict[int, Tensor]) -> Any:
    arguments = call.args, call.kwargs
    args, kwargs = torch_private.tree_map_only(Deferred, lambda each: shares[id(each)], arguments)
    return call.op(*args, **kwargs)


def _restack(results: Sequence[Any]) -> Any:
    first = results[0]
    if isinstance(first, Tensor):
        check_fits(len(results), first)
        # Inside a dispatch mode, operators overlook a view's lazy conjugation or negation.
        return from_gradients(torch.stack([each.resolve_conj().resolve_neg() for each in results]))
    if isinstance(first, (list, tuple)):
        return type(first)(_restack(each) for each in zip(*results, strict=True))
    if first is not None:
        raise CannotTrace("reads a sum over examples into Python")
    return None


# A shortcut keeps factors as factors, or answers None if any argument is not what it expects.
# It must multiply nothing, as it runs outside `full_precision`.
Shortcut = Callable[[Call], Deferred | None]
_SHORTCUTS: dict[str, Shortcut] = {}


def _shortcut(names: str) -> Callable[[Shortcut], Shortcut]:
    def register(shortcut: Shortcut) -> Shortcut:
        _SHORTCUTS.update(dict.fromkeys(overloads(names), shortcut))
        return shortcut

    return register


@_shortcut("detach alias clone")
def _unchanged(call: Call) -> Deferred:
    source = call["self"]
    return Deferred(source.forms, source.shape, source)


@_shortcut("_to_copy")
def _cast(call: Call) -> Deferred | None:
    source = call["self"]
    dtype = call["dtype"] or source.dtype
    same_place = call["device"] in (None, source.device) and call["layout"] in (None, torch.strided)
    if not (same_place and dtype.is_floating_point and source.is_floating_point()):
        return None
    return Deferred(source.forms, source.shape, torch.empty(0, dtype=dtype, device=source.device))


@_shortcut("add.Tensor")
def _add(call: Call) -> Deferred | None:
    first, second = call["self"], call["other"]
    if not isinstance(second, Tensor) or call["alpha"] != 1:
        return None
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return None
    if isinstance(first, Deferred) and isinstance(second, Deferred):
        return Deferred(added(first.forms, second.forms), first.shape, first)
    deferred: Any
    deferred, shared = (first, second) if isinstance(first, Deferred) else (second, first)
    return None if shared.any() else Deferred(deferred.forms, deferred.shape, deferred)


@_shortcut("view _unsafe_view")
def _reshape(call: Call) -> Deferred | None:
    source = call["self"]
    shape = tuple(call["size"])
    if min(shape, default=0) < 0 or math.prod(shape) != source.numel():  # torch infers or refuses
        shape = torch.empty(source.shape, device="meta").view(shape).shape
    if shape == source.shape:
        return _unchanged(call)
    return _in_shape(source, shape)


@_shortcut("squeeze.dim")
def _squeeze(call: Call) -> Deferred | None:
    source, axis = call["self"], call["dim"]
    if not 0 <= axis < source.ndim or source.shape[axis] != 1:
        return None
    return _in_shape(source, source.shape[:axis] + source.shape[axis + 1 :])


def _in_shape(source: Deferred, shape: Sequence[int]) -> Deferred | None:
    gradients = _if_dense(source)
    if gradients is None:
        return None
    return from_gradients(gradients.reshape(len(gradients), *shape), source)


def _if_dense(source: Tensor) -> Tensor | None:
    """Returns [examples, *shape] for a placeholder that holds no factors."""
    if isinstance(source, Deferred) and all(isinstance(form, Dense) for form in source.forms):
        return materialize(source.forms)
    return None


@_shortcut("where.self")
def _masked(call: Call) -> Deferred | None:
    """Handles the gradient of a bias under a mask that is the same for all examples."""
    mask, source, other = call["condition"], call["self"], call["other"]
    if isinstance(mask, Deferred) or isinstance(other, Deferred):
        return None
    if other.ndim or other.dtype != source.dtype or mask.ndim != source.ndim:
        return None
    fits = all(size in (1, full) for size, full in zip(mask.shape, source.shape, strict=True))
    gradients = _if_dense(source) if fits else None
    if gradients is None:
        return None
    return from_gradients(torch.where(mask, gradients, other), source)


@_shortcut("embedding_dense_backward")
def _at_shared_ids(call: Call) -> Deferred | None:
    """Handles a table that all examples read alike, as they do one of positions."""
    source, ids, height = call["grad_output"], call["indices"], call["num_weights"]
    if isinstance(ids, Deferred) or call["scale_grad_by_freq"] or not source.numel():
        return None
    gradients = _if_dense(source) if source.shape[:-1] == ids.shape else None
    if gradients is None:
        return None
    ids = ids.to(torch.int64, copy=True).reshape(-1)  # a copy, as the form outlives this call
    values = gradients.reshape(len(gradients), len(ids), -1)
    if call["padding_idx"] >= 0:
        values = values.masked_fill((ids == call["padding_idx"])[:, None], 0)
    lookup = Lookup(ids.expand(len(values), -1), values, height)
    form = Dense(lookup.materialize()) if lookup.is_smaller_materialized() else lookup
    return Deferred((form,), (height, source.shape[-1]), source)


@_shortcut("t")
def _transpose_matrix(call: Call) -> Deferred | None:
    source = call["self"]
    return _unchanged(call) if source.ndim < 2 else _with_axes(source, [1, 0])


@_shortcut("transpose.int permute")
def _reorder(call: Call) -> Deferred | None:
    source = call["self"]
    if source.ndim < 2:
        return _unchanged(call)
    order = [axis % source.ndim for axis in call.get("dims") or range(source.ndim)]
    if call.get("dims") is None:
        first, second = call["dim0"], call["dim1"]
        order[first], order[second] = order[second], order[first]
    return _with_axes(source, order)


def _with_axes(source: Deferred, order: list[int]) -> Deferred | None:
    forms, shape = tuple(_permuted(form, order) for form in source.forms), source.shape
    return None if None in forms else Deferred(forms, [shape[axis] for axis in order], source)


def _permuted(form: GradForm, order: list[int]) -> Any:
    if isinstance(form, Dense):
        return Dense(form.gradients.permute(0, *[axis + 1 for axis in order]))
    if isinstance(form, Outer) and order == [1, 0]:
        return Outer(form.right, form.left, form.kernels)
    if isinstance(form, Stacked) and order == [0, 2, 1]:
        return Stacked(tuple(_permuted(part, [1, 0]) for part in form.parts))
    return None
