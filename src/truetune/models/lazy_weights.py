"""Weights that stay in their files until some of their rows are asked for.

`from_pretrained` is given these in place of tensors. It renames, fuses, casts and ties them as it
always does, and each operation is only noted. So a rank can read just its own shard.
"""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from truetune.backend import torch_private

aten = torch.ops.aten
_ROW_BY_ROW = (aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default)


class LazyTensor(Tensor):
    __torch_function__ = torch_private.no_torch_function
    read: Callable[[slice], Tensor]
    is_stored_as_nf4 = False  # so that rounding it to NF4 changes nothing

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
            return _worked_out(op, args, kwargs)
        on_meta = torch_private.tree_map_only(Tensor, _on_meta, args)
        like = op(*on_meta, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if not isinstance(like, Tensor):
            return [
                LazyTensor(part, partial(_part_rows, op, args, kwargs, k))
                for k, part in enumerate(like)
            ]
        if like.ndim == 0:
            return _worked_out(op, args, kwargs)
        result = LazyTensor(like, partial(_result_rows, op, args, kwargs))
        result.is_stored_as_nf4 = op in _ROW_BY_ROW and args[0].is_stored_as_nf4
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Unread(shape={tuple(self.shape)})"


def rows_of(tensor: Tensor, rows: slice = slice(None)) -> Tensor:
    return tensor.read(rows) if isinstance(tensor, LazyTensor) else tensor.detach()[rows]


def materialize(model: nn.Module, weights: Iterable[Tensor]) -> None:
    """Reads those of the model's `weights` that are unread. Tied ones stay tied."""
    read = {
        id(weight): nn.Parameter(rows_of(weight).contiguous(), weight.requires_grad)
        for weight in weights
        if isinstance(weight, LazyTensor)
    }
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(weight) in read:
                setattr(module, name, read[id(weight)])


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _worked_out(op: Any, args: Any, kwargs: Any) -> Any:
    return op(
        *torch_private.tree_map_only(LazyTensor, lambda t: rows_of(t).contiguous(), args), **kwargs
    )


def _part_rows(op: Any, args: Any, kwargs: Any, part: int, rows: slice) -> Tensor:
    return _worked_out(op, args, kwargs)[part][rows]


def _result_rows(op: Any, args: Any, kwargs: Any, rows: slice) -> Tensor:
    first, axis = args[0], args[1] if len(args) > 1 else 0
    if op in _ROW_BY_ROW:
        return op(rows_of(first, rows), **kwargs)
    if op is aten.stack.default and axis == 0 and first[rows]:  # one file entry for each expert
        return torch.stack([rows_of(each) for each in first[rows]])
    if op is aten.cat.default and axis % first[0].ndim:
        return torch.cat([rows_of(each, rows) for each in first], axis)
    return _worked_out(op, args, kwargs)[rows]


def lazy_state_dict(name: str, commit: str | None = None) -> dict[str, Tensor] | None:
    """Every tensor of the model's safetensors files; None if it has none."""
    weights: dict[str, Tensor] = {}
    for path in _files_of(name, commit):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118  # it is no mapping
                entry = file.get_slice(key)
                if len(shape := entry.get_shape()) < 2:
                    weights[key] = file.get_tensor(key).clone()
                else:
                    like = torch.empty(shape, dtype=entry[:1].dtype, device="meta")
                    weights[key] = LazyTensor(like, partial(_file_rows, path, key))
    return weights or None


def _file_rows(path: str, key: str, rows: slice) -> Tensor:
    with safe_open(path, "pt") as file:  # a mapping of the file: only the rows' pages are read
        return file.get_tensor(key)[rows].clone()


def _files_of(name: str, commit: str | None) -> list[str]:
    def find(file: str) -> str | None:
        return cached_file(name, file, revision=commit, _raise_exceptions_for_missing_entries=False)

    if single := find(SAFE_WEIGHTS_NAME):
        return [single]
    if not (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        return []
    parts = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    return [str(cached_file(name, part, revision=commit)) for part in parts]
