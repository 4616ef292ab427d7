"""Turns the loss that a user's own code gives for a batch into one loss for each example."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.backend.architectures import predicts_next_token, unwrapped
from truetune.data.example import IGNORE_INDEX
from truetune.errors import InputError
from truetune.gradients.reference import per_example_losses
from truetune.models.objectives.task_loss import ComputeContext


@dataclass(frozen=True, eq=False)
class UserLoss:
    """Gives each example's own loss under the trace, and otherwise the batch's mean."""

    compute_loss: Callable[..., Any]  # It has the signature of `Trainer.compute_loss`.
    computing: ComputeContext
    shifts_labels: bool

    def __call__(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        return per_example_losses(lambda: self.batch_loss(model, batch, False), batch)

    def batch_loss(self, model: nn.Module, batch: Mapping[str, Any], return_outputs: bool) -> Any:
        counts = target_counts(batch, self.shifts_labels)
        asked = {
            "return_outputs": return_outputs,
            "num_items_in_batch": None if counts is None else counts.sum().clamp(min=1),
        }
        result = self.computing.of(model, lambda: self.compute_loss(model, dict(batch), **asked))
        loss = result[0] if return_outputs else result
        if not isinstance(loss, Tensor) or (loss.ndim and loss.numel() != 1):
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"The loss must be one number for the batch, but is {got}.")
        return (loss.float().reshape(()), result[1]) if return_outputs else loss.float().reshape(())


def usual_loss(
    model: nn.Module,
    inputs: dict[str, Any],
    loss_function: Callable[..., Tensor] | None,
    label_smoothing: float,
    targets: Tensor | None,
) -> tuple[Tensor, Any]:
    """The model's own loss and outputs, unless a function or smoothing takes its labels."""
    inputs = without_cache(model, inputs)
    labels = inputs.pop("labels", None) if loss_function or label_smoothing else None
    outputs = model(**inputs)
    if loss_function:
        return loss_function(outputs, labels, num_items_in_batch=targets), outputs
    if labels is not None:
        logits = (outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]).float()
        if predicts_next_token(unwrapped(model)):
            labels = F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        flat = logits.flatten(0, -2), labels.flatten()
        return F.cross_entropy(*flat, label_smoothing=label_smoothing), outputs
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    if loss is None:
        raise InputError(
            f"The model returned no loss for the inputs {', '.join(inputs)}. Give the records "
            "labels, or pass compute_loss_func."
        )
    return loss[0] if isinstance(loss, tuple | list) else loss, outputs


def without_cache(model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
    inner = unwrapped(model)
    if isinstance(inner, PreTrainedModel) and "use_cache" in signature(inner.forward).parameters:
        return {**inputs, "use_cache": False}
    return dict(inputs)


def skips_first_label(model: nn.Module) -> bool:
    """A causal model does, unless a learned prompt stands before the first token."""
    config = getattr(model, "active_peft_config", None)
    has_prompt = config and config.is_prompt_learning and config.peft_type != "PREFIX_TUNING"
    return predicts_next_token(unwrapped(model)) and not has_prompt


def target_counts(batch: Mapping[str, Any], shifts_labels: bool) -> Tensor | None:
    """[rows]: the labels that count. None if the batch has no tensor of labels."""
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.ndim == 0:
        return None
    if labels.ndim == 1:
        return (labels != IGNORE_INDEX).long()
    return (labels[:, int(shifts_labels) :] != IGNORE_INDEX).flatten(1).sum(1)
