"""Hooks the user's model, so that the traced batch knows when it is running."""

import sys
from typing import Any

from torch import nn

from truetune.compat.opacus.distributed import bypass_reduction, restore_reduction, without_ddp
from truetune.compat.opacus.intercept.step_driver import StepDriver


def standard_module(model: Any) -> nn.Module:
    """Removes Opacus's wrapper, or our hooks from an earlier call."""
    return model.to_standard_module() if hasattr(model, "to_standard_module") else model


class ModelHooks:
    """A copy or pickle of the model gets hooks that do nothing."""

    def __init__(self, module: nn.Module, driver: StepDriver) -> None:
        self._module, self._driver = module, driver
        model = without_ddp(module)
        self._handles = [
            model.register_forward_pre_hook(self._before, prepend=True),
            model.register_forward_hook(self._after, with_kwargs=True, always_call=True),
        ]
        bypass_reduction(module)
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
        restore_reduction(self._module)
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
