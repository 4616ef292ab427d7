"""The optimizer that `make_private` returns moves weights only by noised and charged sums."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truetune.backend.parameters import trainable
from truetune.compat.opacus.accountant import Accountant, Target
from truetune.compat.opacus.intercept.clipper import LoopClipper
from truetune.compat.opacus.intercept.step_driver import StepDriver, StepSums
from truetune.distributed.mesh import Mesh, local_shard
from truetune.errors import PrivacyError
from truetune.gradients.clipping.core import Clipping
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.private_step import private_step
from truetune.privacy.randomness import SecretKey

USE_OUR_MANAGER = (
    "Only truetune's own loader can split a private batch. "
    "Import BatchMemoryManager from truetune.opacus."
)
_SPENT = "truetune_privacy_spent"


def weights_held(model: nn.Module, optimizer: Optimizer) -> dict[str, nn.Parameter]:
    """Gives the trainable weights that the optimizer moves, and refuses any of another model."""
    held = {id(weight): weight for group in optimizer.param_groups for weight in group["params"]}
    known = {id(weight) for weight in model.parameters()}
    if foreign := [weight for key, weight in held.items() if key not in known]:
        raise PrivacyError(
            f"The optimizer ({type(optimizer).__name__}) holds {len(foreign)} parameter(s) that "
            f"are not the model's, the first of shape {tuple(foreign[0].shape)}. They would be "
            "neither clipped nor noised. Build the optimizer from the model that you pass."
        )
    return {name: weight for name, weight in trainable(model).items() if id(weight) in held}


def _shared(name: str) -> Any:
    return property(
        lambda self: getattr(self.original_optimizer, name),
        lambda self, value: setattr(self.original_optimizer, name, value),
    )


class PrivateOptimizer(Optimizer):
    """Shares its groups and state with `original_optimizer`, so schedulers may hold either."""

    param_groups, state, defaults = _shared("param_groups"), _shared("state"), _shared("defaults")
    _step_supports_amp_scaling = False  # A GradScaler must not hand a fused optimizer its scale.

    def __init__(
        self,
        original: Optimizer,
        model: nn.Module,
        mesh: Mesh,
        accountant: Accountant,
        mechanism: Mechanism,
        *,
        clipper: LoopClipper,
        layer_shares: Mapping[str, float] | None,
        poisson_sampling: bool,
        loss_reduction: str,
    ) -> None:
        """A collective."""
        self.original_optimizer = original
        # Opacus's schedulers and its users write to these attributes.
        self.noise_multiplier = mechanism.noise_multiplier
        self.max_grad_norm = mechanism.max_grad_norm
        self.expected_batch_size = mechanism.expected_batch_size
        self.loss_reduction, self.poisson_sampling = loss_reduction, poisson_sampling
        self.mesh = mesh
        self.target: Target | None = None
        self._model, self._accountant, self._mechanism = model, accountant, mechanism
        self._layer_shares = layer_shares
        self._step_hooks: list[Callable[[PrivateOptimizer], None]] = []
        # With one key, a coordinate gets the same noise on every rank that holds it.
        self._key, self._steps = SecretKey.shared(mesh.ranks.broadcast), 0
        self._is_last_step_skipped = False
        self.driver = StepDriver(clipper, StepSums(model, mesh, self._weights), self._update)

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
        """Describes the next step. Schedulers change its noise and norm, never its rate."""
        return replace(
            self._mechanism,
            noise_multiplier=float(self.noise_multiplier),
            max_grad_norm=float(self.max_grad_norm),
            expected_batch_size=self.expected_batch_size if self.loss_reduction == "mean" else 1,
        )

    @property
    def clipping(self) -> Clipping:
        mechanism = self.mechanism
        return Clipping(mechanism.max_grad_norm, mechanism.clipping, shares=self._layer_shares)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Moves the weights once the last micro-batch of a draw has been through the model."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._is_last_step_skipped = not self.driver.on_optimizer_step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.driver.forget_gradients()
        self.original_optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """It holds the steps taken too, so that a framework's own checkpoint keeps epsilon."""
        return self.original_optimizer.state_dict() | {_SPENT: self._accountant.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = {key: value for key, value in state_dict.items() if key != _SPENT}
        self.original_optimizer.load_state_dict(own)
        if _SPENT in state_dict:
            self._accountant.load_state_dict(state_dict[_SPENT])

    def attach_step_hook(self, fn: Callable[["PrivateOptimizer"], None]) -> None:
        """`fn` is called once the noisy gradient is in place. It never replaces the accounting."""
        self._step_hooks.append(fn)

    def signal_skip_step(self, do_skip: bool = True) -> None:
        raise PrivacyError(USE_OUR_MANAGER)

    def _weights(self) -> dict[str, nn.Parameter]:
        return weights_held(self._model, self.original_optimizer)

    def _update(self, sums: dict[str, Tensor], clipping: Clipping) -> None:
        # The noise must fit the norm that the sums were clipped to, whatever was scheduled since.
        mechanism = replace(self.mechanism, max_grad_norm=clipping.max_norm)
        if mechanism.noise_multiplier and not self.poisson_sampling:
            raise PrivacyError("With poisson_sampling=False no epsilon holds; leave it out.")
        if self.target is not None:
            self.target.require_budget(self._accountant, mechanism.phase(1))
        self._steps += 1
        parts = {name: local_shard(total) for name, total in sums.items()}
        offsets = {name: self.mesh.first_coordinate(total) for name, total in sums.items()}
        charge = self._accountant.charge
        private_step(parts, mechanism, self._key, self._steps, charge, offsets=offsets)
        self.original_optimizer.zero_grad(set_to_none=True)  # Nothing unclipped may stay.
        for name, weight in self._weights().items():
            weight.grad = sums[name]
        for hook in self._step_hooks:
            hook(self)
        self.original_optimizer.step()
