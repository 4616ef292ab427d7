"""Makes the tracer, the fused layers and the kernel swaps raise if anything runs them."""

import sys

import pytest

from truetune.gradients.fused import cpu_matmul, cross_entropy, dropout, forward_override, linear
from truetune.gradients.tracing import dispatch_mode, function_mode

_CLASSES = (
    dispatch_mode.TaintDispatchMode,
    function_mode.TaintFunctionMode,
    cross_entropy.OutputLayer,
    cpu_matmul.QuickProducts,
    forward_override._ForwardOverride,
)
_FUNCTIONS = (
    cross_entropy.token_losses,
    linear.linear_step,
    dropout.draw_mask,
    cpu_matmul.product,
    cpu_matmul.products,
    cpu_matmul.add_product,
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
    monkeypatch.setattr(dispatch_mode.TaintDispatchMode, "_run", _raise)


def on_every_rank(rank):
    forbid_fast_paths(pytest.MonkeyPatch())


def without_fused_layers(monkeypatch):
    for kind in list(linear.LINEAR_LAYERS):
        monkeypatch.delitem(linear.LINEAR_LAYERS, kind)
