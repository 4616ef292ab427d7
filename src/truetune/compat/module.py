"""The two hooks by which a user's loop tells us that the model is running."""

from typing import Any

from torch import nn

from truetune.errors import PrivacyError
from truetune.gradients.causes import describe
from truetune.gradients.contract import check_model
from truetune.userloop.conductor import Conductor


def validate(model: nn.Module) -> None:
    """What can be refused before any data is seen. The rest is found as the model runs."""
    check_model(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
            raise PrivacyError(
                f"{describe(name, module)} mixes the examples of a batch, so no epsilon would "
                "hold. Use GroupNorm, or freeze it in eval mode."
            )


def standard(model: Any) -> nn.Module:
    """The model without Opacus's wrapper, and without our hooks from an earlier call."""
    return model.to_standard_module() if hasattr(model, "to_standard_module") else model


class ModelHooks:
    """A copy or pickle of the model gets hooks that do nothing."""

    def __init__(self, model: nn.Module, conductor: Conductor) -> None:
        self._module, self._conductor = model, conductor
        self._handles = [
            model.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True),
            model.register_forward_hook(self._after, always_call=True),
        ]
        # Opacus users reach the model through these. They stay out of its state dict.
        vars(model).update(self._additions())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_conductor": None}

    def cleanup(self) -> nn.Module:
        """Leave the model as it was before `make_private`."""
        if self._conductor is not None:
            self._conductor.abandon()
        for handle in self._handles:
            handle.remove()
        for name in self._additions():
            vars(self._module).pop(name, None)
        return self._module

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._conductor is not None:
            self._conductor.forget_gradients()
        type(self._module).zero_grad(self._module, set_to_none)

    def enable_hooks(self) -> None:
        """Only a batch of the private loader is ever traced, so there is nothing to switch."""

    disable_hooks, remove_hooks = enable_hooks, cleanup

    def _additions(self) -> dict[str, Any]:
        methods = ("zero_grad", "enable_hooks", "disable_hooks", "remove_hooks")
        added = {name: getattr(self, name) for name in methods}
        return added | {"_module": self._module, "to_standard_module": self.cleanup}

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._conductor is not None and self._conductor.handout is not None:
            self._conductor.handout.before_model(args, kwargs)

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._conductor is not None and self._conductor.handout is not None:
            self._conductor.handout.after_model(output)
