"""Tensors on the CPU that have shapes, strides and storages, but no values.

torch's `FakeTensorMode` takes half a millisecond an operator, and minutes for a large model's step.
Here each distinct call goes through its meta kernel once, and all layers share the answer.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truetune.backend import torch_private

aten = torch.ops.aten


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def on_meta(self, dtype: torch.dtype) -> Tensor:
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        memory = torch.empty(self.offset + max(reach, 0) + 1, dtype=dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, self.offset)


class Fake(Tensor):
    """It reads as zeros."""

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
    form: Form
    source: int | None  # the input whose storage it shares
    is_the_source: bool


class _Capacity:
    """FSDP2 empties and refills storages. Really resized, these would lose their device."""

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
        result = _made(self._known[key], inputs)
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
            Form.of(tensor).on_meta(torch.bfloat16 if tensor.dtype is dtype else tensor.dtype)
        )
        return inputs[-1]

    def described(output: Tensor) -> _Output:
        shared = (
            k for k, t in enumerate(inputs) if t.untyped_storage() is output.untyped_storage()
        )
        source, form = next(shared, None), Form.of(output)
        is_written = torch_private.writes_arguments(op) and source is not None
        return _Output(form._replace(dtype=dtype or form.dtype), source, is_written)

    args, kwargs = torch_private.tree_map_only(Tensor, on_meta, (args, kwargs))
    if any(
        each.name == "device" and each.kwarg_only for each in torch_private.schema_arguments(op)
    ):
        kwargs = kwargs | {"device": "meta"}
    kwargs.pop("pin_memory", None)
    return torch_private.tree_map_only(Tensor, described, op(*args, **kwargs))


def _made(output: Any, inputs: list[Tensor]) -> Any:
    if not isinstance(output, _Output):
        is_several = isinstance(output, list | tuple)
        return type(output)([_made(each, inputs) for each in output]) if is_several else output
    form, source = output.form, None if output.source is None else inputs[output.source]
    if source is None or not output.is_the_source:
        return torch_private.strided_without_data(Fake, *form, sharing=source)
    if Form.of(source) != form:
        with torch_private.without_any_dispatch():
            source.as_strided_(*form[:3])
    return source
