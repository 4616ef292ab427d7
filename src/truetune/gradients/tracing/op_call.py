"""Describes one operator call, with its arguments by name."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truetune.backend import torch_private
from truetune.backend.torch_private import OpOverload
from truetune.gradients.tracing.taint import Taint


def _names(text: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in text.split())


_UNDECLARED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")
_ALLOCATORS = _names("empty empty_strided empty_permuted empty_like new_empty new_empty_strided")
_SHAPED_LIKE_SELF = _names(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
)
_IGNORE_SELF = _SHAPED_LIKE_SELF | _names(
    "new_empty new_empty_strided new_zeros new_ones new_full "
    "copy_ fill_ zero_ bernoulli_ normal_ uniform_ random_ exponential_"
)
# Their schemas do not say that they update the running statistics.
_BATCH_NORMS = _names("native_batch_norm cudnn_batch_norm miopen_batch_norm")
# Tagged as having a data-dependent shape, but the rule for masks covers the one form that has.
_SHAPE_HAS_A_RULE = _names("index")
# They answer with a number, but look at no values.
_DESCRIBE_TENSORS = _names(
    """_fused_sdp_choice _has_compatible_shallow_copy_type _has_same_storage_numel numel
    is_same_size is_pinned is_set_to is_coalesced dense_dim sparse_dim dim is_contiguous size
    _use_cudnn_ctc_loss sym_is_contiguous sym_numel sym_size sym_stride sym_storage_offset"""
)


class Operand(NamedTuple):
    name: str
    position: int  # within a list argument; else 0
    tensor: Tensor
    taint: Taint


@dataclass(frozen=True, eq=False, slots=True)
class OpInfo:
    """Holds what an operator's schema and tags say, looked up once."""

    op: OpOverload
    entry_point: Callable[..., Any]
    name: str
    names: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    unread: frozenset[str]  # arguments whose values the result does not depend on
    is_view: bool
    is_composite: bool
    allocates: bool
    shaped_like_self: bool
    reveals_values: bool  # to Python, as a number or as a shape
    is_batch_norm: bool


@cache
def op_info(op: OpOverload) -> OpInfo:
    family, arguments = str(op.overloadpacket), torch_private.schema_arguments(op)
    unread = {argument.name for argument in arguments if argument.is_out}
    unread |= {"self"} if family in _IGNORE_SELF else set()
    dynamic = torch.Tag.dynamic_output_shape in op.tags and family not in _SHAPE_HAS_A_RULE
    return OpInfo(
        op=op,
        entry_point=torch_private.entry_point(op),
        name=str(op),
        names=tuple(argument.name for argument in arguments),
        defaults={argument.name: argument.default_value for argument in arguments},
        written=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        unread=frozenset(unread),
        is_view=op.is_view or family in _UNDECLARED_VIEWS or torch.Tag.inplace_view in op.tags,
        is_composite=torch_private.is_only_composite(op),
        allocates=family in _ALLOCATORS,
        shaped_like_self=family in _SHAPED_LIKE_SELF,
        reveals_values=dynamic or torch.Tag.data_dependent_output in op.tags or _gives_numbers(op),
        is_batch_norm=family in _BATCH_NORMS,
    )


def _gives_numbers(op: OpOverload) -> bool:
    """Tags are optional, so an operator that hands Python anything but tensors is suspect too."""
    numbers = ["Tensor" not in kind for kind in torch_private.returned_types(op)]
    if op.namespace == "aten":  # beside tensors, torch's own operators return only sizes
        return bool(numbers) and all(numbers) and str(op.overloadpacket) not in _DESCRIBE_TENSORS
    return op.namespace != "prim" and any(numbers)


class Call:
    __slots__ = ("args", "given", "info", "kwargs", "op", "tensors")

    def __init__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs, self.info = op, args, kwargs, op_info(op)
        self.given = dict(zip(self.info.names, args, strict=False), **kwargs)
        # Every tensor argument, keywords and lists included: its name, its position and itself.
        self.tensors: list[tuple[str, int, Tensor]] = []
        for name, value in self.given.items():
            if isinstance(value, Tensor):
                self.tensors.append((name, 0, value))
            elif isinstance(value, (list, tuple)):
                self.tensors += [(name, k, t) for k, t in enumerate(value) if isinstance(t, Tensor)]

    def __getitem__(self, name: str) -> Any:
        return self.given[name] if name in self.given else self.info.defaults[name]

    def get(self, name: str) -> Any:
        return self[name] if name in self.info.defaults else None

    def run(self, /, **changes: Any) -> Any:
        if not changes:
            return self.info.entry_point(*self.args, **self.kwargs)
        args = [changes.pop(n, old) for n, old in zip(self.info.names, self.args, strict=False)]
        return self.op(*args, **self.kwargs | changes)

    @property
    def device(self) -> torch.device:
        return self.tensors[0][2].device

    def written(self) -> list[tuple[str, Tensor]]:
        names = self.info.written
        if self.info.is_batch_norm and self["training"]:
            names += ("running_mean", "running_var")
        return [(name, t) for name, _, t in self.tensors if name in names] if names else []


def axes_of(dim: int | list[int] | None, ndim: int) -> set[int]:
    """Returns the axes that a `dim` argument names; none named means all."""
    named = [dim] if isinstance(dim, int) else dim or range(ndim)
    return {axis % max(ndim, 1) for axis in named}


def overloads(names: str) -> Iterator[str]:
    """Expands 'mm sum.dim_IntList other::op' to the full names of overloads."""
    for name in names.split():
        namespace, _, name = name.rpartition("::")
        yield f"{namespace or 'aten'}.{name if '.' in name else name + '.default'}"
