"""One loss for each example, for each task.

This is plain tensor code that keeps examples apart: no value reaches Python, no shape depends on
data, and the model is never given labels, with which it would take a mean over the batch.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truetune.data.tokens import IGNORED, Task
from truetune.gradients.passes import Batch
from truetune.models.balancing import balancing_losses, router_logits_of
from truetune.models.placing import device_of, gathering
from truetune.models.quantised import dequantising_again
from truetune.settings.groups import Precision

T = TypeVar("T")

# Beside labels, all that a batch may hold for the loss to be computed here.
INPUTS = ("input_ids", "attention_mask", "token_type_ids", "decoder_input_ids")


@dataclass(frozen=True)
class Computing:
    """How a model is run."""

    precision: Precision = "fp32"
    quantised: bool = False

    def of(self, model: nn.Module, use: Callable[[], T]) -> T:
        """A collective, if the model is sharded."""
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        device = device_of(model).type
        casting = torch.autocast(device, dtype, self.precision != "fp32", cache_enabled=False)
        with casting, dequantising_again() if self.quantised else nullcontext():
            return gathering(model, use)


@dataclass(frozen=True, eq=False)
class TaskLosses:
    """`losses_of(model, batch)`: each example's cross-entropy, averaged over its own targets."""

    task: Task
    precision: Precision = "fp32"
    balancing_weight: float = 0.0  # of the router's loss, in a mixture of experts
    quantised: bool = False

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        if not self.balancing_weight:
            return self.of_logits(self.logits(model, batch), batch)
        with router_logits_of(unwrapped(model)) as router_logits:
            losses = self.of_logits(self.logits(model, batch), batch)
        top_k = unwrapped(model).config.get_text_config().num_experts_per_tok
        balancing = balancing_losses(router_logits, batch["attention_mask"], top_k)
        return losses + self.balancing_weight * balancing

    @property
    def computing(self) -> Computing:
        return Computing(self.precision, self.quantised)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """[examples, positions, vocabulary], or [examples, classes] for a classifier."""
        return self.computing.of(model, lambda: _LOGITS[self.task](model, batch))

    def of_logits(self, logits: Tensor, batch: Batch) -> Tensor:
        labels = batch["labels"]
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.task == "classification":
            return F.cross_entropy(logits, labels, reduction="none")
        if self.task == "causal_lm":  # Shifting the logits instead would copy them.
            labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return each.view(labels.shape).sum(1) / (labels != IGNORED).sum(1).clamp(min=1)


def unwrapped(model: nn.Module) -> Any:
    """The transformers model itself. Adapters sit inside its layers, so they still act."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def pools_last_token(model: nn.Module) -> bool:
    """Whether this is a decoder with a classification head, which transformers calls `score`."""
    return isinstance(getattr(unwrapped(model), "score", None), nn.Module)


def _inputs(batch: Batch) -> dict[str, Tensor]:
    return {name: batch[name] for name in INPUTS if name in batch}


def _next_token_logits(model: nn.Module, batch: Batch) -> Tensor:
    return model(**_inputs(batch), use_cache=False).logits


def _decoder_logits(model: nn.Module, batch: Batch) -> Tensor:
    inputs = _inputs(batch)
    if "decoder_input_ids" not in inputs:
        inputs["decoder_input_ids"] = _decoder_inputs(unwrapped(model), batch["labels"])
    return model(**inputs, use_cache=False).logits


def _decoder_inputs(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):  # mBART starts from a language id
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    # Ignored labels lie after the last target, where any token will do.
    return F.pad(labels[:, :-1].clamp(min=0), (1, 0), value=model.config.decoder_start_token_id)


def _class_logits(model: nn.Module, batch: Batch) -> Tensor:
    inner = unwrapped(model)
    if not pools_last_token(model):
        takes_cache = "use_cache" in inspect.signature(inner.forward).parameters
        return model(**_inputs(batch), **({"use_cache": False} if takes_cache else {})).logits
    # The model's own pooling looks for the pad token's id, which may be a real stop token.
    hidden = inner.base_model(**_inputs(batch), use_cache=False)[0]  # [examples, positions, width]
    last = batch["attention_mask"].sum(1) - 1
    return inner.score(hidden.gather(1, last[:, None, None].expand(-1, 1, hidden.size(2)))[:, 0])


_LOGITS: dict[Task, Callable[[nn.Module, Batch], Tensor]] = {
    "causal_lm": _next_token_logits,
    "seq2seq": _decoder_logits,
    "classification": _class_logits,
}
