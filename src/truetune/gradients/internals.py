"""Every private torch API that the engine uses, so that an upgrade has one file to check."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

without_function_modes = torch._C.DisableTorchFunction
without_dispatch_modes = _disable_current_modes
no_torch_function: Any = torch._C._disabled_torch_function_impl


def schema_arguments(op: OpOverload) -> list[Any]:
    return list(op._schema.arguments)


def tensor_without_data(cls: type, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def running_backward_node() -> Any:
    return torch._C._current_autograd_node()


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own parameters and buffers, in the dicts that it really keeps them in."""
    return module._parameters, module._buffers
