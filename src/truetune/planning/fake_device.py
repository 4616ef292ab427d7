"""A device on which weights and activations are fake tensors.

Token ids, masks and indices stay real, so code that branches on them or takes a shape from them
runs as it would in training.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from truetune.backend import torch_private
from truetune.planning.fake_tensors import Fake, MetaKernelCache

aten = torch.ops.aten

_MOST_ELEMENTS_READ = 1 << 20
_FACTORIES = ("empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "linspace")
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

Watch = Callable[[Any, Any, Any], None]  # an operator, its arguments and its result


class FakeDeviceMode(torch_private.SimulatedDeviceMode):
    def __init__(self) -> None:
        super().__init__()
        self._faker = MetaKernelCache()
        self.watch: Watch = lambda *_: None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_private.is_working_out_shapes():  # DTensor is, for whole tensors that nobody holds
            return op(*args, **kwargs)
        if any(kind not in (Fake, Tensor) for kind in types):
            return NotImplemented  # a shard, which comes back as its local tensor
        has_fakes = Fake in types or (op is aten.detach.default and isinstance(args[0], Fake))
        is_real = not has_fakes and not _makes_values(op, args, kwargs)
        result = op(*args, **kwargs) if is_real else self._faked(op, args, kwargs)
        self.watch(op, args, kwargs.get("out", result))
        return result

    def _faked(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace == "c10d":
            return args[0], torch_private.finished_collective()
        if _reads_values(op):
            return _on_zeros(op, args, kwargs)
        result = self._faker.run(op, args, kwargs)
        if op.is_view or torch_private.writes_arguments(op):
            return result
        has_indices = any(map(_is_an_index, _listed(result)))
        return _with_real_indices(op, args, kwargs, result) if has_indices else result


def _makes_values(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call allocates floats or 4-bit codes from nothing but a shape."""
    if op.overloadpacket.__name__.removeprefix("new_") not in _FACTORIES:
        return False
    model = args[0] if isinstance(args[0], Tensor) else args[1] if op is aten.full.default else 0.0
    dtype = kwargs.get("dtype") or torch.result_type(model, model)
    return dtype.is_floating_point or dtype is torch.uint8


@cache
def _reads_values(op: Any) -> bool:
    return op is not aten.index.Tensor and not _READS.isdisjoint(op.tags)


def _is_an_index(output: Any) -> bool:
    is_whole = isinstance(output, Tensor) and output.dtype in (torch.bool, torch.int32, torch.int64)
    return is_whole and output.numel() <= _MOST_ELEMENTS_READ


def _with_real_indices(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    outputs, leaves = _listed(result), torch_private.tree_leaves((args, kwargs))
    if any(isinstance(each, Tensor) and each.numel() > _MOST_ELEMENTS_READ for each in leaves):
        real = [each.zeros().clone() if _is_an_index(each) else each for each in outputs]
    else:
        real = _listed(_on_zeros(op, args, kwargs))
    mixed = [r if _is_an_index(fake) else fake for r, fake in zip(real, outputs, strict=True)]
    return mixed[0] if isinstance(result, Tensor) else type(result)(mixed)


def _on_zeros(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = torch_private.tree_map_only(Fake, Fake.zeros, (args, kwargs))
    return op(*args, **kwargs)


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]
