"""The placeholder that autograd carries in place of a sum over examples, and its arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truetune.gradients import internals
from truetune.gradients.calls import Call, overloads
from truetune.gradients.grouping import by_example, unowned_rows_are_zero
from truetune.gradients.marks import Rows
from truetune.gradients.terms import Dense, Lookup, Outer, Stacked, Term, Terms, added, written_out

# Past this, one tensor's written-out gradients risk the machine; the loop needs one at a time.
_MOST_WRITTEN_OUT_BYTES = 4 << 30


class Unproved(Exception):
    """The trace cannot keep the examples' shares apart. The message completes 'OPERATOR ...'."""


class Deferred(Tensor):
    """Immutable, because autograd hands one gradient to several branches."""

    __torch_function__ = internals.no_torch_function
    terms: Terms

    @staticmethod
    def __new__(cls, terms: Terms, shape: Sequence[int], like: Tensor) -> "Deferred":
        self = internals.tensor_without_data(cls, shape, like.dtype, like.device)
        self.terms = terms
        return self

    def __init__(self, terms: Terms, shape: Sequence[int], like: Tensor) -> None:
        """Torch's own would reject these arguments."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} was called on a per-example gradient outside its backward pass")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)})"


def from_gradients(gradients: Tensor) -> Deferred:
    """[examples, *shape] as the placeholder for their sum."""
    return Deferred((Dense(gradients),), gradients.shape[1:], gradients)


def check_room(examples: int, like: Tensor) -> None:
    if examples * like.numel() * 4 > _MOST_WRITTEN_OUT_BYTES:
        raise Unproved("would need every example's gradient of a large weight at once")


def from_rows(gradient: Tensor, mark: Rows, examples: int) -> Deferred:
    """A gradient whose slices each belong to one example already, as the sum of their shares."""
    axis, device = mark.axis, gradient.device
    if axis is not None and not unowned_rows_are_zero(gradient.movedim(axis, 0), mark.owners):
        raise Unproved("gives a gradient that no example's loss accounts for")
    if axis == 0:
        ids = by_example(torch.arange(len(gradient), device=device), mark.owners, examples)
        values = by_example(gradient.clone(), mark.owners, examples)
        return Deferred((Lookup(ids, values, len(gradient)),), gradient.shape, gradient)
    check_room(examples, gradient)
    owners = torch.tensor(mark.owners, device=device)
    owners = owners[0] if axis is None else owners.view(-1, *[1] * (gradient.ndim - 1 - axis))
    everyone = torch.arange(examples, device=device).view(-1, *[1] * gradient.ndim)
    return from_gradients(torch.where(owners == everyone, gradient, 0))


def apply(call: Call, examples: int) -> Any:
    """Run an operator whose operands are placeholders or the same for all examples.

    Each example's share goes through it alone, as it would in that example's own backward pass.
    """
    if call.facts.written:
        raise Unproved("writes in place to or from a sum over examples")
    shortcut = _SHORTCUTS.get(call.facts.name)
    result = shortcut(call) if shortcut else None
    return _share_by_share(call, examples) if result is None else result


def _share_by_share(call: Call, examples: int) -> Any:
    shares = {}
    for _, _, tensor in call.tensors():
        check_room(examples, tensor)
        if isinstance(tensor, Deferred):
            shares[id(tensor)] = written_out(tensor.terms).to(tensor.dtype).contiguous()
    results = []
    for example in range(examples):
        # A copy of its own, since an operator such as as_strided reads the whole storage.
        own = {key: gradients[example].clone() for key, gradients in shares.items()}
        results.append(_run_on(call, own))
    return _restack(results)


def _run_on(call: Call, shares: dict[int, Tensor]) -> Any:
    arguments = call.args, call.kwargs
    args, kwargs = internals.tree_map_only(Deferred, lambda each: shares[id(each)], arguments)
    return call.op(*args, **kwargs)


def _restack(results: Sequence[Any]) -> Any:
    first = results[0]
    if isinstance(first, Tensor):
        check_room(len(results), first)
        # Inside a dispatch mode, operators overlook a view's lazy conjugation or negation.
        return from_gradients(torch.stack([each.resolve_conj().resolve_neg() for each in results]))
    if isinstance(first, (list, tuple)):
        return type(first)(_restack(each) for each in zip(*results, strict=True))
    if first is not None:
        raise Unproved("reads a sum over examples into Python")
    return None


# A shortcut keeps factors as factors, or answers None if any argument is not what it expects.
Shortcut = Callable[[Call], Deferred | None]
_SHORTCUTS: dict[str, Shortcut] = {}


def _shortcut(names: str) -> Callable[[Shortcut], Shortcut]:
    def register(shortcut: Shortcut) -> Shortcut:
        _SHORTCUTS.update(dict.fromkeys(overloads(names), shortcut))
        return shortcut

    return register


@_shortcut("detach alias clone")
def _unchanged(call: Call) -> Deferred:
    return Deferred(call["self"].terms, call["self"].shape, call["self"])


@_shortcut("_to_copy")
def _cast(call: Call) -> Deferred | None:
    source = call["self"]
    dtype = call["dtype"] or source.dtype
    same_place = call["device"] in (None, source.device) and call["layout"] in (None, torch.strided)
    if not (same_place and dtype.is_floating_point and source.is_floating_point()):
        return None
    return Deferred(source.terms, source.shape, torch.empty(0, dtype=dtype, device=source.device))


@_shortcut("add.Tensor")
def _add(call: Call) -> Deferred | None:
    first, second = call["self"], call["other"]
    if not isinstance(second, Tensor) or call["alpha"] != 1:
        return None
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return None
    if isinstance(first, Deferred) and isinstance(second, Deferred):
        return Deferred(added(first.terms, second.terms), first.shape, first)
    deferred: Any
    deferred, shared = (first, second) if isinstance(first, Deferred) else (second, first)
    return None if shared.any() else Deferred(deferred.terms, deferred.shape, deferred)


@_shortcut("view _unsafe_view")
def _reshape(call: Call) -> Deferred | None:
    source = call["self"]
    shape = torch.empty(source.shape, device="meta").view(call["size"]).shape
    if shape == source.shape:
        return _unchanged(call)
    if not all(isinstance(term, Dense) for term in source.terms):
        return None
    gradients = written_out(source.terms)
    return Deferred((Dense(gradients.reshape(len(gradients), *shape)),), shape, source)


@_shortcut("t transpose.int permute")
def _reorder(call: Call) -> Deferred | None:
    source = call["self"]
    if source.ndim < 2:
        return _unchanged(call)
    order = [axis % source.ndim for axis in call.get("dims") or range(source.ndim)]
    if call.get("dims") is None:
        first, second = (0, 1) if call.get("dim0") is None else (call["dim0"], call["dim1"])
        order[first], order[second] = order[second], order[first]
    terms = [_permuted(term, order) for term in source.terms]
    if None in terms:
        return None
    return Deferred(tuple(filter(None, terms)), [source.shape[axis] for axis in order], source)


def _permuted(term: Term, order: list[int]) -> Any:
    if isinstance(term, Dense):
        return Dense(term.gradients.permute(0, *[axis + 1 for axis in order]))
    if isinstance(term, Outer) and order == [1, 0]:
        return Outer(term.right, term.left)
    if isinstance(term, Stacked) and order == [0, 2, 1]:
        return Stacked(tuple(_permuted(part, [1, 0]) for part in term.parts))
    return None
