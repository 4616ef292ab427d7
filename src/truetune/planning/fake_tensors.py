"""Tensors on the CPU that have shapes, strides and storages, but no values.

torch's `FakeTensorMode` takes half a millisecond an operator, and minutes for a large model's step.
Here each distinct call goes through its meta kernel once, and all layers share the answer.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truetune.backend import torch_private

aten = torch.ops.aten

_MAX_ELEMENTS_READ = 1 << 20
_FACTORIES = ("empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "linspace", "eye")
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorMeta":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def on_meta(self, dtype: torch.dtype) -> Tensor:
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        memory = torch.empty(self.offset + max(reach, 0) + 1, dtype=dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, self.offset)


class Fake(Tensor):
    """A tensor with no values, which reads as zeros."""

    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return MetaKernelCache().run(op, args, kwargs or {})

    def zeros(self) -> Tensor:
        with torch_private.without_any_dispatch():
            return torch.zeros((), dtype=self.dtype).expand(self.shape)

    def tolist(self) -> Any:
        return self.zeros().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fake(shape={tuple(self.shape)})"


class _Output(NamedTuple):
    meta: TensorMeta
    source: int | None  # the input whose storage it shares
    is_the_source: bool


class _Capacity:
    """Records a storage's size as FSDP2 resizes it. A real resize would lose the device."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._bytes = storage.nbytes()
        vars(storage).update(size=self.size, resize_=self.resize)

    def size(self) -> int:
        return self._bytes

    def resize(self, size: int) -> None:
        self._bytes = size


class MetaKernelCache:
    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Every new output is a `Fake`. A call with wrong shapes raises, as the real one would."""
        inputs: list[Tensor] = []
        key = op, _key(args, inputs), _key(tuple(kwargs.items()), inputs)
        if key not in self._known:
            self._known[key] = _outputs(op, args, kwargs)
        result = _materialize(self._known[key], inputs)
        if op is aten.empty.memory_format:
            _Capacity(result.untyped_storage())
        return result


def _key(value: Any, inputs: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        inputs.append(value)
        return value.shape, value.stride(), value.storage_offset(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_key(each, inputs) for each in value])
    return type(value), value


def _outputs(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs: list[Tensor] = []
    # Its meta kernel takes only bf16, though the real ones take fp32 too.
    dtype = args[0].dtype if op is aten._grouped_mm.default else None

    def on_meta(tensor: Tensor) -> Tensor:
        inputs.append(
            TensorMeta.of(tensor).on_meta(torch.bfloat16 if tensor.dtype is dtype else tensor.dtype)
        )
        return inputs[-1]

    def described(output: Tensor) -> _Output:
        shared = (
            k for k, t in enumerate(inputs) if t.untyped_storage() is output.untyped_storage()
        )
        source, meta = next(shared, None), TensorMeta.of(output)
        is_written = torch_private.writes_arguments(op) and source is not None
        return _Output(meta._replace(dtype=dtype or meta.dtype), source, is_written)

    args, kwargs = torch_private.tree_map_only(Tensor, on_meta, (args, kwargs))
    if any(
        each.name == "device" and each.kwarg_only for each in torch_private.schema_arguments(op)
    ):
        kwargs = kwargs | {"device": "meta"}
    kwargs.pop("pin_memory", None)
    return torch_private.tree_map_only(Tensor, described, op(*args, **kwargs))


def _materialize(output: Any, inputs: list[Tensor]) -> Any:
    if not isinstance(output, _Output):
        is_several = isinstance(output, list | tuple)
        return (
            type(output)([_materialize(each, inputs) for each in output]) if is_several else output
        )
    meta, source = output.meta, None if output.source is None else inputs[output.source]
    if source is None or not output.is_the_source:
        return torch_private.strided_without_data(Fake, *meta, sharing=source)
    if TensorMeta.of(source) != meta:
        with torch_private.without_any_dispatch():
            source.as_strided_(*meta[:3])
    return source


class FakeDeviceMode(torch_private.SimulatedDeviceMode):
    """Makes weights and activations fake tensors.

    Token ids, masks and indices stay real, so code that branches on them or takes a shape from them
    runs as it would in training.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kernels = MetaKernelCache()
        self.watch: Callable[[Any, Any, Any], None] = lambda op, args, result: None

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
        result = self._kernels.run(op, args, kwargs)
        if op.is_view or torch_private.writes_arguments(op):
            return result
        has_indices = any(map(_is_an_index, _listed(result)))
        return _with_real_indices(op, args, kwargs, result) if has_indices else result


def _makes_values(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call allocates floats or 4-bit codes from nothing but a shape."""
    if op.overloadpacket.__name__.removeprefix("new_") not in _FACTORIES:
        return False
    like = args[0] if isinstance(args[0], Tensor) else args[1] if op is aten.full.default else 0.0
    dtype = kwargs.get("dtype") or torch.result_type(like, like)
    return dtype.is_floating_point or dtype is torch.uint8


@cache
def _reads_values(op: Any) -> bool:
    return op is not aten.index.Tensor and not _READS.isdisjoint(op.tags)


def _is_an_index(output: Any) -> bool:
    is_whole = isinstance(output, Tensor) and output.dtype in (torch.bool, torch.int32, torch.int64)
    return is_whole and output.numel() <= _MAX_ELEMENTS_READ


def _with_real_indices(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    outputs, leaves = _listed(result), torch_private.tree_leaves((args, kwargs))
    if any(isinstance(each, Tensor) and each.numel() > _MAX_ELEMENTS_READ for each in leaves):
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
