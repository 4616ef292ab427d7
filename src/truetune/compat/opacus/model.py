"""Checks what `make_private` needs of a model, converts one that lacks it, and hooks it."""

import math
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from truetune.backend import torch_private
from truetune.backend.parameters import describe, is_sharded
from truetune.compat.opacus.distributed import without_ddp
from truetune.compat.opacus.intercept.step_driver import StepDriver
from truetune.errors import PrivacyError
from truetune.gradients.preconditions import check_model
from truetune.models.fsdp import fsdp_units

_HALF = (torch.float16, torch.bfloat16)
_MOST_GROUPS = 32


def validate(module: nn.Module) -> None:
    """Refuses what shows before any data is seen. The rest is found as the model runs."""
    model = without_ddp(module)
    is_prepared = not _trains_in_half(model) and (is_sharded(model) or not fsdp_units(model))
    if is_prepared:  # `make_private` sees to both, and then checks again.
        check_model(model)
    for name, part in model.named_modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training:
            raise PrivacyError(
                f"{describe(name, part)} mixes the examples of a batch, so no epsilon would hold. "
                "Use GroupNorm, as PrivacyEngine.get_compatible_module(model) does, or freeze it "
                "in eval mode."
            )


def without_batch_statistics(module: Any) -> nn.Module:
    """Puts GroupNorm in each BatchNorm's place, and makes InstanceNorms keep no statistics."""
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        like = [*module.parameters(), *module.buffers(), torch.empty(0)][0]
        groups = math.gcd(_MOST_GROUPS, module.num_features)
        norm = nn.GroupNorm(groups, module.num_features, affine=module.affine, device=like.device)
        return norm.to(like.dtype).train(module.training)
    if isinstance(module, nn.modules.instancenorm._InstanceNorm):
        module.track_running_stats = False
        module.running_mean = module.running_var = module.num_batches_tracked = None
    for name, child in module.named_children():
        setattr(module, name, without_batch_statistics(child))
    return module


def upcast(model: nn.Module, optimizer: Optimizer) -> None:
    """Trained weights are held in fp32, where a small noisy update is not rounded away."""
    if not _trains_in_half(model):
        return
    warnings.warn(
        "The model was in half precision, and has been converted to float32 for private training.",
        stacklevel=3,
    )
    model.float()
    optimizer.load_state_dict(optimizer.state_dict())  # This gives its state the weights' dtype.
    model.register_forward_pre_hook(_with_fp32_inputs, with_kwargs=True)


def _trains_in_half(model: nn.Module) -> bool:
    return any(weight.requires_grad and weight.dtype in _HALF for weight in model.parameters())


def _with_fp32_inputs(model: nn.Module, args: Any, kwargs: Any) -> Any:
    def upcast(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in _HALF else tensor

    return torch_private.tree_map_only(Tensor, upcast, (args, kwargs))


class ModelHooks:
    """Tells the traced batch when the model runs. A copy or pickle gets hooks that do nothing."""

    def __init__(self, module: nn.Module, driver: StepDriver) -> None:
        self._module, self._driver = module, driver
        model = without_ddp(module)
        self._handles = [
            model.register_forward_pre_hook(self._before, prepend=True),
            model.register_forward_hook(self._after, with_kwargs=True, always_call=True),
        ]
        if isinstance(module, DistributedDataParallel):
            # DDP would wait for gradients to average. Clipped sums are added up in their place.
            vars(module)["forward"] = model
        # Opacus users reach the model through these. They stay out of its state dict.
        vars(module).update(self._additions())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_driver": None}

    def cleanup(self) -> nn.Module:
        """Leaves the model as it was before `make_private`."""
        if self._driver is not None:
            self._driver.abandon()
        for handle in self._handles:
            handle.remove()
        for name in self._additions():
            vars(self._module).pop(name, None)
        if isinstance(self._module, DistributedDataParallel):
            vars(self._module).pop("forward", None)
        return self._module

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._driver is not None:
            self._driver.forget_gradients()
        type(self._module).zero_grad(self._module, set_to_none)

    def enable_hooks(self) -> None:
        """Only a batch of the private loader is ever traced, so there is nothing to switch."""

    disable_hooks, remove_hooks = enable_hooks, cleanup

    def _additions(self) -> dict[str, Any]:
        methods = ("zero_grad", "enable_hooks", "disable_hooks", "remove_hooks")
        added = {name: getattr(self, name) for name in methods}
        return added | {"_module": self._module, "to_standard_module": self.cleanup}

    def _before(self, model: nn.Module, args: Any) -> Any:
        batch = self._driver and self._driver.active
        return batch.before_module(model, args) if batch else args

    def _after(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if batch := self._driver and self._driver.active:
            has_failed = output is None and sys.exception() is not None
            batch.after_module(model, args, *([output] if has_failed else [kwargs, output]))
