"""Run a model in fp32 for a trial, whatever its weights are held in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from truetune.backend import torch_private
from truetune.backend.precision import full_precision
from truetune.gradients.fallback_reason import is_called_from
from truetune.gradients.tracing.op_call import op_info
from truetune.gradients.verification.no_randomness import WithoutRandomness

HALF_DTYPES = (torch.float16, torch.bfloat16)


@contextmanager
def in_fp32(device: torch.device) -> Iterator[None]:
    """The model computes in fp32 in here, and without randomness."""
    with full_precision(device), _Upcasting(), WithoutRandomness():  # which also turns TF32 off
        yield


class _Upcasting(torch_private.TorchDispatchMode):
    """Converts an operator's operands as it runs, so that no fp32 copy of the model is held."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        computes = isinstance(op, torch_private.OpOverload) and not op_info(op).is_view
        if computes and not op_info(op).written and not is_called_from("torch.distributed.fsdp."):
            args = torch_private.tree_map_only(Tensor, _upcast, args)
            kwargs = torch_private.tree_map_only(Tensor, _upcast, kwargs)
            if kwargs.get("dtype") in HALF_DTYPES:
                kwargs["dtype"] = torch.float32
        return op(*args, **kwargs)


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor
