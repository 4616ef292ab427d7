"""Keeps transformers from running kernels that it downloads from the Hub."""

from typing import Any

from torch import nn


def disable_hub_kernels(model: nn.Module) -> None:
    """Makes every transformers model within `model` run its own code from now on.

    By default, each `train()` or `eval()` on a GPU swaps layers for Hub kernels. Those need the
    network, and the trace cannot see inside them.
    """
    for module in model.modules():
        if hasattr(type(module), "reset_kernels") and module.use_kernels:
            _reset_kernels(module)


def _reset_kernels(model: Any) -> None:
    # transformers' reset would also drop a `forward` that the user has set on a layer.
    patches = {
        layer: vars(layer)["forward"]
        for layer in model.modules()
        if "forward" in vars(layer) and "_kernel_repo" not in vars(layer)
    }
    model.reset_kernels()
    for layer, forward in patches.items():
        layer.forward = forward
