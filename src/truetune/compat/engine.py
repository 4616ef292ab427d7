"""`PrivacyEngine`, with the arguments and return shapes of Opacus's."""

import math
import warnings
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from truetune.compat import checkpoints
from truetune.compat.accountant import Accountant
from truetune.compat.loader import (
    PrivateLoader,
    original_of,
    records_in,
    require_independent_records,
    sample_rate_of,
)
from truetune.compat.module import ModelHooks, standard, validate
from truetune.compat.optimizer import PrivateOptimizer, weights_held
from truetune.errors import PrivacyError
from truetune.gradients.hub_kernels import disable_hub_kernels
from truetune.privacy.accounting import noise_for
from truetune.privacy.mechanism import Mechanism
from truetune.userloop.collation import Collator, secret_draws

_MODES = ("hooks", "functorch", "ew", "ghost")
_CALIBRATION_OPTIONS = ("epsilon_tolerance", "alphas", "eps_error", "delta_error")


class PrivacyEngine:
    def __init__(self, *, accountant: str = "prv", secure_mode: bool = False) -> None:
        """Sampling and noise are always cryptographic, whatever `secure_mode` says."""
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
        max_grad_norm: float,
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
        """(model, optimizer, data loader); with `grad_sample_mode="ghost"`, the criterion third.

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
        records, original = (
            records_in(data_loader),
            getattr(optimizer, "original_optimizer", optimizer),
        )
        disable_hub_kernels(module)
        validate(module)
        if not weights_held(module, original):
            raise ValueError("The optimizer holds none of the model's trainable parameters.")
        if noise_multiplier > 0:
            require_independent_records(data_loader)
        with secret_draws(poisson_sampling):
            filler = data_loader.dataset[0]
        model = standard(module)
        sample_rate = sample_rate_of(data_loader)
        expected_batch_size = max(int(records * sample_rate), 1)
        private = PrivateOptimizer(
            original,
            model,
            self.accountant,
            Mechanism(sample_rate, expected_batch_size, noise_multiplier, max_grad_norm),
            collator=Collator(data_loader.collate_fn, filler, is_secret=poisson_sampling),
            filler=filler,
            poisson_sampling=poisson_sampling,
            loss_reduction=loss_reduction,
        )
        loader = PrivateLoader(data_loader, private)
        hooks = ModelHooks(model, private.conductor)
        first = model if wrap_model else hooks
        if grad_sample_mode == "ghost":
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
        """`make_private` with the least noise that keeps `epochs` within the target.

        The target also covers the steps that this engine has taken or loaded already.
        """
        for name in _CALIBRATION_OPTIONS:
            if options.pop(name, None) is not None:
                _no_effect(name, "the noise is calibrated to five digits")
        records_in(data_loader)
        if 0 < 0.999 * target_epsilon < (epsilon := self.get_epsilon(target_delta)):
            raise PrivacyError(
                f"This engine's {len(self.accountant)} steps have spent epsilon {epsilon:.3f}, "
                f"which leaves nothing of {target_epsilon:g}. Raise target_epsilon, or use a new "
                "PrivacyEngine for other records."
            )
        steps = math.ceil(epochs * len(original_of(data_loader)))
        rate, spent = sample_rate_of(data_loader), self.accountant.phases
        noise = noise_for(target_epsilon, rate, steps, target_delta, spent)
        return self.make_private(data_loader=data_loader, noise_multiplier=noise, **options)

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
            require_independent_records(data_loader)

    @classmethod
    def get_compatible_module(cls, module: nn.Module) -> nn.Module:
        """The model itself: no layer needs replacing, and BatchNorm is refused, not swapped."""
        validate(module)
        return module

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
    if clipping != "flat" or isinstance(max_norm, list | tuple):
        raise ValueError('Only clipping="flat", with one max_grad_norm, is supported.')
    if not 0 < max_norm < math.inf:
        raise ValueError(f"max_grad_norm must be above 0 and finite, not {max_norm}.")
    if not 0 <= noise < math.inf:
        raise ValueError(f"noise_multiplier must be finite and not negative, not {noise}.")
    if reduction not in ("mean", "sum"):
        raise ValueError(f'loss_reduction must be "mean" or "sum", not {reduction!r}.')
    if mode not in _MODES:
        raise ValueError(f"grad_sample_mode must be one of {', '.join(_MODES)}, not {mode!r}.")
