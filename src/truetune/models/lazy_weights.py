"""Weights that stay in their files until some of their rows are asked for.

`from_pretrained` is given these in place of tensors. It renames, fuses, casts and ties them as it
always does, and each operation is only recorded. So a rank can read just its own shard.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import get_checkpoint_shard_files

from truetune.backend import torch_private
from truetune.models.source import ModelSource

aten = torch.ops.aten
_ROW_BY_ROW = (aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default)


class LazyTensor(Tensor):
    __torch_function__ = torch_private.no_torch_function
    read: Callable[[slice], Tensor]
    is_stored_as_nf4 = False  # If so, rounding it to NF4 changes nothing.

    @staticmethod
    def __new__(cls, like: Tensor, read: Callable[[slice], Tensor]) -> "LazyTensor":
        self = torch_private.tensor_without_data(cls, like.shape, like.dtype, torch.device("cpu"))
        self.read = read
        return self

    def __init__(self, like: Tensor, read: Callable[[slice], Tensor]) -> None:
        """Torch's own would reject these arguments."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch_private.writes_arguments(op):
            raise NotImplementedError(f"{op} changes a weight while the model is being loaded")
        if op is aten.equal.default:
            return _evaluate(op, args, kwargs)
        on_meta = torch_private.tree_map_only(Tensor, _on_meta, args)
        like = op(*on_meta, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if not isinstance(like, Tensor):
            return [
                LazyTensor(part, partial(_part_rows, op, args, kwargs, k))
                for k, part in enumerate(like)
            ]
        if like.ndim == 0:
            return _evaluate(op, args, kwargs)
        result = LazyTensor(like, partial(_result_rows, op, args, kwargs))
        result.is_stored_as_nf4 = op in _ROW_BY_ROW and args[0].is_stored_as_nf4
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={tuple(self.shape)})"


def rows_of(tensor: Tensor, rows: slice = slice(None)) -> Tensor:
    return tensor.read(rows) if isinstance(tensor, LazyTensor) else tensor.detach()[rows]


def materialize(
    model: nn.Module,
    weights: Iterable[Tensor] | None = None,
    own_rows: Callable[[int], range] = range,
) -> None:
    """Reads the model's lazy buffers and its lazy `weights`, by default all. Ties are kept.

    Rows outside `own_rows(len(weight))` stay untouched memory, which costs nothing until FSDP2
    drops it.
    """
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if isinstance(buffer, LazyTensor):
                setattr(module, name, rows_of(buffer))
    holders = holders_of_weights(model)
    for weight in holders if weights is None else dict.fromkeys(weights):
        if isinstance(weight, LazyTensor):
            own = own_rows(len(weight))
            values = rows_of(weight, slice(own.start, own.stop))
            if len(own) < len(weight):
                values, shard = torch.empty(weight.shape, dtype=weight.dtype), values
                values[own.start : own.stop] = shard
            parameter = nn.Parameter(values.contiguous(), weight.requires_grad)
            for module, name in holders[weight]:
                setattr(module, name, parameter)


def holders_of_weights(model: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    """Maps each weight to the modules that hold it, and to its name in each."""
    holders: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[weight].append((module, name))
    return holders


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _evaluate(op: Any, args: Any, kwargs: Any) -> Any:
    values = torch_private.tree_map_only(LazyTensor, lambda each: rows_of(each).contiguous(), args)
    return op(*values, **kwargs)


def _part_rows(op: Any, args: Any, kwargs: Any, part: int, rows: slice) -> Tensor:
    return _evaluate(op, args, kwargs)[part][rows]


def _result_rows(op: Any, args: Any, kwargs: Any, rows: slice) -> Tensor:
    first, axis = args[0], args[1] if len(args) > 1 else 0
    if op in _ROW_BY_ROW:
        return op(rows_of(first, rows), **kwargs)
    if op is aten.stack.default and axis == 0 and first[rows]:  # Each expert is stored apart.
        return torch.stack([rows_of(each) for each in first[rows]])
    if op is aten.cat.default and axis % first[0].ndim:
        return torch.cat([rows_of(each, rows) for each in first], axis)
    return _evaluate(op, args, kwargs)[rows]


def lazy_state_dict(source: ModelSource) -> dict[str, Tensor] | None:
    """Gives every tensor of the model's safetensors files, or None if it has no such files."""
    paths: list[Any] = []
    if single := source.file(SAFE_WEIGHTS_NAME):
        paths = [single]
    elif index := source.file(SAFE_WEIGHTS_INDEX_NAME):
        paths, _ = get_checkpoint_shard_files(source.name, index, revision=source.commit)
    weights: dict[str, Tensor] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118  # The file is not a mapping.
                entry = file.get_slice(key)
                if len(shape := entry.get_shape()) < 2:
                    weights[key] = file.get_tensor(key).clone()
                else:
                    like = torch.empty(shape, dtype=entry[:1].dtype, device="meta")
                    weights[key] = LazyTensor(like, partial(_file_rows, path, key))
    return weights or None


def _file_rows(path: str, key: str, rows: slice) -> Tensor:
    with safe_open(path, "pt") as file:  # The file is mapped, so only these rows are read.
        return file.get_tensor(key)[rows].clone()
