"""Refuses what a script may ask of transformers' Trainer, and truetune cannot honour."""

import os
from typing import Any

import peft
import transformers
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from truetune.errors import InputError, PrivacyError
from truetune.models.history import state_digest
from truetune.settings.train import RunSettings
from truetune.training.run import ModelBundle, Run

_WAYS_OUT = {
    "dataloader": "truetune draws the batches; use data_collator",
    "sampler": "truetune draws the batches, as epsilon depends on how",
    "optimizer": "pass optimizers or optimizer_cls_and_kwargs",
    "scheduler": "pass optimizers",
}
_INSTEAD = _WAYS_OUT | {
    "tokenizer": "use processing_class",
    "hyperparameter": "make one Trainer for each trial; epsilon does not cover the search",
}


def absence_of(name: str) -> str:
    """Gives the message for an attribute that our Trainer lacks."""
    way_out = next((way for word, way in _INSTEAD.items() if word in name), "see docs/trainer.md")
    return f"truetune's Trainer has no {name}: {way_out}."


def refuse_overrides(subclass: type, ours: type) -> None:
    """A method that is never called would be ignored without a word."""
    for kind in subclass.__mro__[: subclass.__mro__.index(ours)]:
        for name in vars(kind).keys() - vars(ours).keys():
            if not name.startswith("__") and callable(getattr(transformers.Trainer, name, None)):
                usual = "override compute_loss or evaluate, or use a callback"
                way_out = next((way for word, way in _WAYS_OUT.items() if word in name), usual)
                raise InputError(f"{kind.__name__}.{name} would never be called: {way_out}.")


def refuse_near_misses(processing_class: Any, data_collator: Any, peft_config: Any) -> None:
    """Each of these would fail later, with an error that does not name the argument."""
    if isinstance(processing_class, str | os.PathLike):
        raise InputError(
            f'processing_class is a name. Pass AutoTokenizer.from_pretrained("{processing_class}").'
        )
    if isinstance(data_collator, transformers.PreTrainedTokenizerBase):
        raise InputError("data_collator is a tokenizer. Pass it as processing_class.")
    if isinstance(data_collator, type) and data_collator.__module__.startswith("transformers."):
        raise InputError(f"data_collator is a class. Pass {data_collator.__name__}(...).")
    if peft_config is not None and not isinstance(peft_config, peft.PeftConfig):
        raise InputError(
            f"peft_config is a {type(peft_config).__name__}. Pass peft.LoraConfig(...), or give "
            "a folder of adapters as the model."
        )


def require_own_optimizer_fits(
    trainer: Any, settings: RunSettings, adds_adapters: bool, model: Any
) -> None:
    optimizer, schedule = trainer.given_optimizers
    if optimizer is None:
        if schedule is not None:
            raise InputError("optimizers holds a schedule but not its optimizer. Give both.")
        return
    if trainer.optimizer_cls_and_kwargs:
        raise InputError("Give optimizers or optimizer_cls_and_kwargs, not both.")
    if settings.distributed.sharding or adds_adapters or not isinstance(model, nn.Module):
        raise InputError(
            "The weights that will be trained do not exist yet, so optimizers cannot hold them. "
            "Pass optimizer_cls_and_kwargs."
        )
    weights = set(model.parameters())
    if any(weight not in weights for group in optimizer.param_groups for weight in group["params"]):
        raise InputError("The optimizer holds weights that are not the model's. Add them to it.")
    if isinstance(schedule, ReduceLROnPlateau):
        raise InputError("The schedule must depend on the step alone, unlike ReduceLROnPlateau.")


def require_same_model(
    trainer: Any, bundle: ModelBundle, old: RunSettings, new: RunSettings
) -> None:
    """The model was made ready when the Trainer was made, and cannot be a second time."""
    late = {
        "trainer.model": trainer.model is not bundle.model,
        "trainer.processing_class": trainer.processing_class is not bundle.tokenizer,
        "Precision, quantisation or checkpointing": old.model != new.model,
        "fsdp or deepspeed": old.distributed != new.distributed,
        "Privacy": bool(old.distributed.sharding) and old.privacy.enabled != new.privacy.enabled,
    }
    for what, is_changed in late.items():
        if is_changed:
            raise InputError(f"{what} was changed after the Trainer was made. Make a new Trainer.")


def require_same_weights(model: nn.Module, run: Run, digest: str | None) -> None:
    """A collective. `digest` is of the weights as the run left them, or None while it goes on."""
    if digest is not None and run.mesh.ranks.all_reduce_max(state_digest(model) != digest):
        raise PrivacyError(
            "The weights have changed since this Trainer trained them, so its epsilon does not "
            "cover them. Call save_model on the Trainer that changed them, or the model's own "
            "save_pretrained, which states no epsilon."
        )


def require_trainable(model: nn.Module) -> None:
    if getattr(model, "is_quantized", False) and not getattr(model, "peft_config", None):
        raise InputError("A quantised model's own weights cannot be trained. Pass peft_config.")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(
            "Every weight of the model is frozen. Load adapters with is_trainable=True, or set "
            "requires_grad on the weights to train."
        )
