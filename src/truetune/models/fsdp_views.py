"""Refuse a sharded model that changes in place a view which one of its blocks returned.

That drops the hook by which FSDP2 gathers the block's weights for the backward pass. FSDP2 warns of
every view, though nearly all, like T5's position bias, are only read.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from truetune.backend import torch_private
from truetune.errors import InputError


class ReturnedViews:
    def __init__(self, units: list[nn.Module]) -> None:
        self._seen: list[tuple[nn.Module, torch.Tensor, int]] | None = None
        for unit in units:
            unit.register_forward_hook(self._note)
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")

    def _note(self, unit: nn.Module, _: Any, output: Any) -> None:
        if self._seen is not None:
            self._seen += [
                (unit, tensor, torch_private.version_of(tensor))
                for tensor in torch_private.tensors_in(output)
                if tensor.requires_grad and torch_private.is_view(tensor)
            ]

    @contextmanager
    def left_unchanged(self) -> Iterator[None]:
        self._seen = []
        try:
            yield
        finally:
            seen, self._seen = self._seen, None
        for unit, view, version in seen:
            if torch_private.version_of(view) != version:
                name = type(unit).__name__.removeprefix("FSDP")
                raise InputError(
                    f"The model changes the output of {name} in place, and FSDP2 cannot follow "
                    "that. Name a class that contains the change in "
                    "--fsdp_transformer_layer_cls_to_wrap, or leave out --fsdp."
                )
