"""Watches what the dispatcher never shows: values that reach Python, and one-kernel layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truetune.backend import torch_private
from truetune.gradients.opaque import note_read
from truetune.gradients.tracing.decompositions import DECOMPOSITIONS
from truetune.gradients.tracing.dispatch_mode import TRUE_VALUE, TaintDispatchMode


def _methods(names: str) -> frozenset[Any]:
    found = (getattr(Tensor, name) for name in names.split() if hasattr(Tensor, name))
    return frozenset(each if callable(each) else each.__get__ for each in found)


_READS_BY_OPERATOR = _methods("item __bool__ __int__ __index__ __float__ __complex__")
_SHARES_MEMORY = _methods("numpy __array__ __dlpack__ apply_ map_ map2_")
_GIVES_ADDRESS = _methods(
    "data_ptr const_data_ptr __cuda_array_interface__ storage untyped_storage"
)
_READS_VALUES = _methods("tolist __repr__ __format__ __reduce_ex__ __deepcopy__").union(
    _READS_BY_OPERATOR, _SHARES_MEMORY, _GIVES_ADDRESS
)
_READS_SHAPE = _methods(
    "shape size numel nbytes stride storage_offset __len__ __iter__ unbind split chunk"
) | {torch.numel, torch.unbind, torch.split, torch.chunk}
# These give one tensor the shape of another, in a view that no operator taints.
_LENDS_SHAPE = _methods("expand_as view_as reshape_as resize_as_ is_same_size") | {
    getattr(torch, name) for name in ("broadcast_tensors", "meshgrid", "is_same_size")
}
# These turn a list of tensors into numbers with every mode switched off.
_READS_LISTS = _methods("new_tensor new __getitem__ __setitem__") | {
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
    torch.sparse_coo_tensor,
}
_SPLITS_BY_VALUE = frozenset({torch.tensor_split, Tensor.tensor_split})
_CALLS_BACK = frozenset(
    {
        torch.autograd.backward,
        torch.autograd.grad,
        Tensor.backward,
        F.triplet_margin_with_distance_loss,
    }
)
_WATCHED = _READS_VALUES | _READS_LISTS | _SPLITS_BY_VALUE


class TaintFunctionMode(TorchFunctionMode):
    def __init__(self, trace: TaintDispatchMode) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _READS_SHAPE:
            self._on_size_read(func, args[:1] or torch_private.tree_leaves(kwargs))
        elif func in _WATCHED:
            answer = self._on_read(func, args, kwargs)
            if answer is not TRUE_VALUE:
                return answer
        elif func in _LENDS_SHAPE:
            self._on_size_read(func, torch_private.tree_leaves((args, kwargs)), only_if_lent=True)
        elif func in _CALLS_BACK:
            # Torch would switch this mode off for the user's code in there: hooks, recomputation.
            with self:
                return torch_private.redispatch(func, types, args, kwargs)
        elif func is F.one_hot and (args[1] if args[1:] else kwargs.get("num_classes", -1)) > 0:
            self.trace.only_validating = True
            try:
                return func(*args, **kwargs)
            finally:
                self.trace.only_validating = False
        elif func in DECOMPOSITIONS and not self.trace.is_single_example:
            return DECOMPOSITIONS[func](func, *args, **kwargs)
        return func(*args, **kwargs)

    def _on_read(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = self._tensors_read(func, args, kwargs)
        if not tensors:
            return TRUE_VALUE
        with torch_private.without_function_modes():
            tensors = [torch_private.unwrapped(tensor) for tensor in tensors]
            if func not in _READS_BY_OPERATOR:
                note_read(tensors, shares_memory=func in _SHARES_MEMORY | _GIVES_ADDRESS)
            if func in _SHARES_MEMORY:
                with torch_private.without_dispatch_modes():
                    self.trace.state.expose(tensors[0])
            return self.trace.on_read(_name(func), tensors)

    def _on_size_read(self, func: Any, values: Sequence[Any], only_if_lent: bool = False) -> None:
        with torch_private.without_function_modes():
            tensors = [torch_private.unwrapped(each) for each in values if isinstance(each, Tensor)]
            sized = [each for each in tensors if self.trace.taint_store.size_is_data(each)]
            if sized and not (only_if_lent and len(sized) == len(tensors)):
                self.trace.on_size_read(_name(func), sized)

    def _tensors_read(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        arguments = [*args, *kwargs.values()]
        if func in _READS_LISTS:
            # In an index, the outermost tuple lists the axes and is not converted.
            if func in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple):
                arguments = [*args[1], *args[2:]]
            arguments = [each for each in arguments if isinstance(each, Sequence)]
        elif func in _SPLITS_BY_VALUE:
            arguments = arguments[1:]
        return torch_private.tensors_in(arguments) if arguments else []


def _name(func: Any) -> str:
    return func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
