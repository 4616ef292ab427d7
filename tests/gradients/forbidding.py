"""Makes the tracer, the fused layers and the kernel swaps raise if anything runs them."""

import sys

import pytest

from truetune.gradients import (
    detours,
    dropout,
    linear_step,
    output_layer,
    products,
    python_side,
    token_losses,
    trace,
)

_CLASSES = (
    trace.Trace,
    python_side.PythonSide,
    output_layer.OutputLayer,
    products.QuickProducts,
    detours._Detour,
)
_FUNCTIONS = (
    token_losses.token_losses,
    linear_step.linear_step,
    dropout.draw_mask,
    products.product,
    products.products,
    products.add_product,
)


class FastPathRan(BaseException):
    """No `except Exception` may take it for a reason to fall back."""


def _raise(*_, **__):
    raise FastPathRan


def forbid_fast_paths(monkeypatch):
    for kind in _CLASSES:
        monkeypatch.setattr(kind, "__init__", _raise)
    for name, module in list(sys.modules.items()):
        if name.startswith("truetune."):
            for attribute, value in list(vars(module).items()):
                if any(value is function for function in _FUNCTIONS):
                    monkeypatch.setattr(module, attribute, _raise)
    monkeypatch.setattr("truetune.gradients.calls.Facts.run", _raise)


def on_every_rank(rank):
    forbid_fast_paths(pytest.MonkeyPatch())
