"""Describes how a tensor lies in its storage."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, as is the offset
    offset: int
    item: int  # bytes an element: a view can change the dtype

    @staticmethod
    def of(tensor: Tensor) -> "View":
        fields = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.element_size()
        return tuple.__new__(View, fields)  # View(...) would run Python, for every operand


def storage_of(tensor: Tensor) -> Any:
    """Returns what all views of `tensor` share. Sparse and other opaque tensors have no storage."""
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


def has_strides(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested
