"""The optimizer that `make_private` returns."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truetune.compat.accountant import Accountant
from truetune.errors import PrivacyError
from truetune.gradients.passes import trainable
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.private_step import private_step
from truetune.privacy.randomness import SecretKey
from truetune.userloop.collation import Collator
from truetune.userloop.conductor import Conductor
from truetune.userloop.schedules import ScheduleHold

USE_OUR_MANAGER = (
    "Only truetune's own loader can split a private batch. "
    "Import BatchMemoryManager from truetune.opacus."
)


def weights_held(model: nn.Module, optimizer: Optimizer) -> dict[str, nn.Parameter]:
    """The model's trainable weights that the optimizer moves. It may hold no others."""
    held = {id(weight): weight for group in optimizer.param_groups for weight in group["params"]}
    known = {id(weight) for weight in model.parameters()}
    if foreign := [weight for key, weight in held.items() if key not in known]:
        raise PrivacyError(
            f"The optimizer ({type(optimizer).__name__}) holds {len(foreign)} parameter(s) that "
            f"are not the model's, the first of shape {tuple(foreign[0].shape)}. They would be "
            "neither clipped nor noised. Build the optimizer from the model that you pass."
        )
    return {name: weight for name, weight in trainable(model).items() if id(weight) in held}


class PrivateOptimizer(Optimizer):
    """Shares its groups and state with `original_optimizer`, so schedulers may hold either."""

    def __init__(
        self,
        original: Optimizer,
        model: nn.Module,
        accountant: Accountant,
        mechanism: Mechanism,
        *,
        collator: Collator,
        filler: Any,
        poisson_sampling: bool,
        loss_reduction: str,
    ) -> None:
        self.original_optimizer = original
        # Opacus's schedulers and its users write to these attributes.
        self.noise_multiplier = mechanism.noise_multiplier
        self.max_grad_norm = mechanism.max_grad_norm
        self.expected_batch_size = mechanism.expected_batch_size
        self.loss_reduction, self.poisson_sampling = loss_reduction, poisson_sampling
        self._model, self._accountant, self._mechanism = model, accountant, mechanism
        self._step_hooks: list[Callable[[PrivateOptimizer], None]] = []
        self._key, self._steps = SecretKey.fresh(), 0
        self._is_last_step_skipped = False
        hold = ScheduleHold(self, original)
        self.conductor = Conductor(model, collator, filler, self._weights, self._move, hold)

    def __getattr__(self, name: str) -> Any:
        if name == "original_optimizer":
            raise AttributeError(name)
        return getattr(self.original_optimizer, name)

    def __repr__(self) -> str:
        return repr(self.original_optimizer)

    @property
    def params(self) -> list[nn.Parameter]:
        return list(self._weights().values())

    @property
    def mechanism(self) -> Mechanism:
        """The mechanism of the next step. Schedulers change its noise and norm, never its rate."""
        return replace(
            self._mechanism,
            noise_multiplier=float(self.noise_multiplier),
            max_grad_norm=float(self.max_grad_norm),
            expected_batch_size=self.expected_batch_size if self.loss_reduction == "mean" else 1,
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Moves the weights once the last part of a sampled batch has been through the model."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._is_last_step_skipped = not self.conductor.take_turn()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.conductor.forget_gradients()
        self.original_optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return self.original_optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.original_optimizer.load_state_dict(state_dict)

    def attach_step_hook(self, fn: Callable[["PrivateOptimizer"], None]) -> None:
        """Called once the noisy gradient is in place. It never replaces the accounting."""
        self._step_hooks.append(fn)

    def signal_skip_step(self, do_skip: bool = True) -> None:
        raise PrivacyError(USE_OUR_MANAGER)

    def _weights(self) -> dict[str, nn.Parameter]:
        return weights_held(self._model, self.original_optimizer)

    def _move(self, sums: dict[str, Tensor], max_norm: float) -> None:
        # The noise must fit the norm that the sums were clipped to, whatever was scheduled since.
        mechanism = replace(self.mechanism, max_grad_norm=max_norm)
        if mechanism.noise_multiplier and not self.poisson_sampling:
            raise PrivacyError("With poisson_sampling=False no epsilon holds; leave it out.")
        self._steps += 1
        private_step(sums, mechanism, self._key, self._steps, self._accountant.charge)
        self.original_optimizer.zero_grad(set_to_none=True)  # of anything that was not clipped
        for name, weight in self._weights().items():
            weight.grad = sums[name]
        for hook in self._step_hooks:
            hook(self)
        self.original_optimizer.step()
