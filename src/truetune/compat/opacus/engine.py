"""`PrivacyEngine` makes a user's own loop private, with the arguments of Opacus's.

Its epsilon holds for the weights of a loop that trains only on the returned loader's batches and
steps only the returned optimizer. The number of records is public.
"""

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from truetune.compat.opacus import checkpoint as checkpoints
from truetune.compat.opacus.accountant import Accountant, Target
from truetune.compat.opacus.data_loader import (
    PrivateLoader,
    original_of,
    records_in,
    require_independent_records,
    sample_rate_of,
)
from truetune.compat.opacus.distributed import mesh_of, require_same_on_all, without_ddp
from truetune.compat.opacus.intercept.clipper import LoopClipper
from truetune.compat.opacus.intercept.collator import Collator, secret_draws
from truetune.compat.opacus.model import ModelHooks, upcast, validate, without_batch_statistics
from truetune.compat.opacus.optimizer import PrivateOptimizer, weights_held
from truetune.errors import PrivacyError
from truetune.gradients.preconditions import disable_hub_kernels
from truetune.models.fsdp import fsdp_units
from truetune.privacy.accounting import Phase, noise_for
from truetune.privacy.ledger import Ledger
from truetune.privacy.mechanism import Mechanism

_MODES = ("hooks", "functorch", "ew", "ghost", "hooks_fsdp", "ghost_fsdp")
_CALIBRATION_OPTIONS = ("epsilon_tolerance", "alphas", "eps_error", "delta_error")


class PrivacyEngine:
    def __init__(
        self, *, accountant: str = "prv", secure_mode: bool = False, gradient_method: str = "auto"
    ) -> None:
        """Sampling and noise are always cryptographic, whatever `secure_mode` says."""
        if gradient_method not in ("auto", "reference"):
            raise ValueError(
                f'gradient_method must be "auto" or "reference", not {gradient_method!r}.'
            )
        self.gradient_method = gradient_method
        if accountant not in ("prv", "pld", "rdp", "gdp"):
            raise ValueError(f'accountant must be "prv", "rdp" or "gdp", not {accountant!r}.')
        if accountant in ("rdp", "gdp"):
            _no_effect(f"accountant={accountant!r}", "the tight PLD accountant is always used")
        self.accountant, self.secure_mode = Accountant(), secure_mode

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        criterion: Any = None,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str = "flat",
        noise_generator: Any = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        rand_on_empty: bool = False,
    ) -> tuple[Any, ...]:
        """Returns (model, optimizer, loader). With a "ghost" mode, the criterion comes third.

        The model is the one passed in. `batch_first` and `rand_on_empty` describe what is found
        out or avoided anyway: the axis of examples is measured, and no batch is ever empty.
        """
        _check_options(noise_multiplier, max_grad_norm, loss_reduction, clipping, grad_sample_mode)
        if not poisson_sampling and noise_multiplier > 0:
            raise PrivacyError(
                "With poisson_sampling=False the batches are not drawn as the accountant assumes, "
                "so its epsilon would be too small. Leave it out."
            )
        if noise_generator is not None:
            _no_effect("noise_generator", "noise that can be repeated can be subtracted")
        for option in ("pin_memory", "persistent_workers"):
            if getattr(data_loader, option):
                _no_effect(option, "each epoch's workers only fetch records, and collate none")
        records = records_in(data_loader, _world_size_of(module))
        original = getattr(optimizer, "original_optimizer", optimizer)
        validate(module)
        if noise_multiplier > 0:
            require_independent_records(data_loader)
        if remove_hooks := getattr(module, "to_standard_module", None):  # Opacus's, or our own.
            module = remove_hooks()
        model = without_ddp(module)
        upcast(model, original)
        mesh = mesh_of(module)
        validate(module)
        disable_hub_kernels(model)
        if not (weights := weights_held(model, original)):
            raise ValueError("The optimizer holds none of the model's trainable parameters.")
        norm, shares = _norm_and_shares(max_grad_norm, weights, original)
        rate = sample_rate_of(data_loader)
        style: Any = "flat" if shares is None else "by_layer"
        mechanism = Mechanism(rate, max(int(records * rate), 1), noise_multiplier, norm, style)
        dataset = data_loader.dataset
        require_same_on_all(mesh.ranks, dataset, arguments=(mechanism, shares, loss_reduction))
        with secret_draws(poisson_sampling):
            dummy_record = dataset[0]
        collator = Collator(data_loader.collate_fn, dummy_record, is_secret=poisson_sampling)
        # accelerate's loader and DDP move a batch to the device, and neither will run.
        if getattr(data_loader, "device", None) or getattr(module, "device_ids", None):
            collator.device = next(iter(weights.values())).device
        private = PrivateOptimizer(
            original,
            model,
            mesh,
            self.accountant,
            mechanism,
            clipper=LoopClipper(model, collator, dummy_record, self.gradient_method == "reference"),
            layer_shares=shares,
            poisson_sampling=poisson_sampling,
            loss_reduction=loss_reduction,
        )
        loader = PrivateLoader(data_loader, private, collator)
        _hand_to_lightning(model, loader)
        hooks = ModelHooks(module, private.driver)
        first = module if wrap_model else hooks
        if grad_sample_mode.startswith("ghost"):
            return first, private, _Criterion(criterion, loss_reduction), loader
        return first, private, loader

    def make_private_with_epsilon(
        self,
        *,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        epochs: float,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Calls `make_private` with the least noise that keeps `epochs` within the target.

        The target also covers the steps that this engine has taken or loaded already.
        """
        for name in _CALIBRATION_OPTIONS:
            if options.pop(name, None) is not None:
                _no_effect(name, "the noise is calibrated to five digits")
        records_in(data_loader, _world_size_of(options.get("module")))
        if 0 < 0.999 * target_epsilon < (epsilon := self.get_epsilon(target_delta)):
            raise PrivacyError(
                f"This engine's {len(self.accountant)} steps have spent epsilon {epsilon:.3f}, "
                f"which leaves nothing of {target_epsilon:g}. Raise target_epsilon, or use a new "
                "PrivacyEngine for other records."
            )
        steps = math.ceil(epochs * len(original_of(data_loader)))
        rate, spent = sample_rate_of(data_loader), self.accountant.phases
        noise = noise_for(target_epsilon, rate, steps, target_delta, spent)
        made = self.make_private(data_loader=data_loader, noise_multiplier=noise, **options)
        planned = Ledger(tuple(spent)).plus(Phase(noise, rate, steps))
        made[1].target = Target(target_epsilon, target_delta, planned)
        return made

    def get_epsilon(self, delta: float) -> float:
        return self.accountant.get_epsilon(delta)

    def save_checkpoint(
        self,
        *,
        path: Any,
        module: Any,
        optimizer: Optimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        checkpoint_dict: dict[str, Any] | None = None,
        module_state_dict_kwargs: dict[str, Any] | None = None,
        torch_save_kwargs: dict[str, Any] | None = None,
    ) -> None:
        checkpoint = dict(checkpoint_dict or {})
        checkpoint[checkpoints.MODULE] = _model(module).state_dict(**module_state_dict_kwargs or {})
        checkpoint[checkpoints.ACCOUNTANT] = self.accountant.state_dict()
        for key, part in _parts(optimizer, noise_scheduler, grad_clip_scheduler).items():
            if part is not None:
                checkpoint[key] = part.state_dict()
        checkpoints.write(checkpoint, path, torch_save_kwargs or {})

    def load_checkpoint(
        self,
        *,
        path: Any,
        module: Any,
        optimizer: Optimizer | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        module_load_dict_kwargs: dict[str, Any] | None = None,
        torch_load_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Runs no code from the file, unless `torch_load_kwargs` allows that."""
        schedulers = [each for each in (noise_scheduler, grad_clip_scheduler) if each is not None]
        checkpoint = checkpoints.read(path, torch_load_kwargs or {}, schedulers)
        self.accountant.load_state_dict(checkpoint[checkpoints.ACCOUNTANT])
        _model(module).load_state_dict(
            checkpoint[checkpoints.MODULE], **module_load_dict_kwargs or {}
        )
        for key, part in _parts(optimizer, noise_scheduler, grad_clip_scheduler).items():
            state = checkpoint.pop(key, None)
            if part is not None and state is not None:
                part.load_state_dict(state)
            elif part is not None or state is not None:
                missing = "the checkpoint" if state is None else "the call"
                warnings.warn(f"{key} was not loaded: {missing} lacks it.", stacklevel=2)
        return checkpoint

    def validate(
        self, *, module: nn.Module, optimizer: Any = None, data_loader: Any = None
    ) -> None:
        validate(module)
        if optimizer is not None:
            weights_held(module, optimizer)
        if data_loader is not None:
            records_in(data_loader, _world_size_of(module))
            require_independent_records(data_loader)

    @classmethod
    def get_compatible_module(cls, module: nn.Module) -> nn.Module:
        """Gives a copy with GroupNorm in place of BatchNorm. No other layer needs replacing."""
        compatible = without_batch_statistics(copy.deepcopy(module))
        validate(compatible)
        return compatible

    def is_compatible(
        self, *, module: nn.Module, optimizer: Any = None, data_loader: Any = None
    ) -> bool:
        try:
            self.validate(module=module, optimizer=optimizer, data_loader=data_loader)
        except PrivacyError:
            return False
        return True


class _Criterion:
    """Ghost clipping's criterion takes the `shape` of the logits, which the trace knows."""

    def __init__(self, criterion: Any, reduction: str) -> None:
        self.criterion = (
            nn.CrossEntropyLoss(reduction=reduction) if criterion is None else criterion
        )

    def __call__(self, *args: Any, shape: Any = None, **kwargs: Any) -> Tensor:
        return self.criterion(*args, **kwargs)


def _world_size_of(module: Any) -> int:
    is_distributed = isinstance(module, nn.Module) and (
        without_ddp(module) is not module or fsdp_units(module)
    )
    return dist.get_world_size() if is_distributed else 1


def _norm_and_shares(
    max_grad_norm: float | Sequence[float], weights: dict[str, nn.Parameter], optimizer: Optimizer
) -> tuple[float, dict[str, float] | None]:
    """Gives the bound on a whole gradient, and each tensor's share of it."""
    if not isinstance(max_grad_norm, Sequence):
        return max_grad_norm, None
    if len(max_grad_norm) != len(weights):
        raise ValueError(
            f"max_grad_norm has {len(max_grad_norm)} norms for {len(weights)} trained tensors."
        )
    # As in Opacus, the norms follow the order of the optimizer's parameters.
    names = {weight: name for name, weight in weights.items()}
    held = (weight for group in optimizer.param_groups for weight in group["params"])
    order, whole = [names[weight] for weight in held if weight in names], math.hypot(*max_grad_norm)
    return whole, {name: float(n) / whole for name, n in zip(order, max_grad_norm, strict=True)}


def _hand_to_lightning(model: nn.Module, loader: PrivateLoader) -> None:
    """`configure_optimizers` can return only the optimizer, so `fit` is given the loader here."""
    trainer = vars(model).get("_trainer")
    if trainer is not None and trainer.state.fn == "fit" and trainer.state.status == "running":
        trainer.fit_loop._data_source.instance, trainer.fit_loop._combined_loader = loader, None


def _model(module: Any) -> nn.Module:
    return getattr(module, "_module", module)


def _parts(optimizer: Any, noise_scheduler: Any, grad_clip_scheduler: Any) -> dict[str, Any]:
    return {
        "optimizer_state_dict": optimizer,
        "noise_scheduler_state_dict": noise_scheduler,
        "grad_clip_scheduler_state_dict": grad_clip_scheduler,
    }


def _no_effect(option: str, reason: str) -> None:
    warnings.warn(f"{option} has no effect in truetune: {reason}.", stacklevel=3)


def _check_options(noise: float, max_norm: Any, reduction: str, clipping: str, mode: str) -> None:
    if clipping not in ("flat", "per_layer"):
        raise ValueError(f'clipping must be "flat" or "per_layer", not {clipping!r}.')
    if (clipping == "per_layer") != isinstance(max_norm, list | tuple):
        raise ValueError(
            'With clipping="per_layer", max_grad_norm is a list with a norm for each trained '
            "tensor. Otherwise it is one number."
        )
    if not all(0 < each < math.inf for each in np.ravel(max_norm)):
        raise ValueError(f"max_grad_norm must be above 0 and finite, not {max_norm}.")
    if not 0 <= noise < math.inf:
        raise ValueError(f"noise_multiplier must be finite and not negative, not {noise}.")
    if reduction not in ("mean", "sum"):
        raise ValueError(f'loss_reduction must be "mean" or "sum", not {reduction!r}.')
    if mode not in _MODES:
        raise ValueError(f"grad_sample_mode must be one of {', '.join(_MODES)}, not {mode!r}.")
