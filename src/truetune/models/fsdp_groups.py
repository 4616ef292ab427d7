"""Changes how FSDP2 gathers and reduces one unit's weights, where it has no public setting.

Everything here relies on FSDP2's private attributes, which the tests of several ranks exercise.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from truetune.backend.versions import private_torch_apis
from truetune.gradients.opaque import opaque

_FILLS_ZEROS = "_truetune_fills_zeros"


class IntegersStayFrozen(TorchFunctionMode):
    """Shard inside it. torch 2.11 makes each shard trainable at first, and so fails on 4 bits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.requires_grad_ and args[0].dtype is torch.uint8:
            return args[0]
        return func(*args, **kwargs or {})


@private_torch_apis()
def adapt_unit(unit: Any, halves: set[tuple[nn.Module, str]], dtype: torch.dtype) -> None:
    """Call it before the first pass. The weights in `halves` are gathered in `dtype`."""
    for group in _groups_of(unit):
        group.post_backward = partial(_post_backward, group, group.post_backward)
        # A replay runs no hook, so it must gather and free the weights where the hooks did. Its
        # collectives then match those of a rank that traces, or runs the reference.
        for name in ("unshard", "wait_for_unshard", "_to_sharded", "finalize_backward"):
            method = getattr(group, name)
            # Outside FSDP2's hooks, only an asynchronous gather overlaps the computation.
            again = partial(method, True) if name == "unshard" else method
            setattr(group, name, partial(_call_opaquely, method, again))
        for weight in group.fsdp_params:
            if (weight._module_info.module, weight._module_info.param_name) in halves:
                weight.init_dtype_attrs = partial(
                    _gather_in, weight, weight.init_dtype_attrs, dtype
                )


def reduce_unused_gradients(unit: Any, fills_zeros: bool) -> None:
    """With this on, a weight that got no gradient counts as zero, so all ranks reduce the same."""
    for group in _groups_of(unit):
        setattr(group, _FILLS_ZEROS, fills_zeros)


def _groups_of(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11


def _call_opaquely(method: Any, again: Callable[[], None], *args: Any, **kwargs: Any) -> None:
    opaque(partial(method, *args, **kwargs), again=again)


def _gather_in(weight: Any, usual: Callable[[Any], None], dtype: torch.dtype, policy: Any) -> None:
    """FSDP2's own policy would round a unit's norms and embeddings too."""
    usual(policy)
    weight.param_dtype = dtype


def _post_backward(group: Any, usual: Callable[..., None], *unused: Any) -> None:
    """FSDP2's own zeros would have the dtype of the gathered weight, not of the other gradients."""
    for each in group.fsdp_params if getattr(group, _FILLS_ZEROS, False) else ():
        weight = each.unsharded_param
        if weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight, dtype=each.orig_dtype)
    usual(*unused)
