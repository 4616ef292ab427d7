"""One loss for each example, for each task.

This is plain tensor code that keeps examples apart: no value reaches Python, no shape depends on
data, and the model is never given labels, with which it would take a mean over the batch.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truetune.backend.architectures import unwrapped
from truetune.backend.batch import Batch
from truetune.backend.precision import at_least_fp32
from truetune.data.example import IGNORE_INDEX
from truetune.data.tokenization.tokenize import Task
from truetune.gradients.fast_paths import fast_paths_are_on
from truetune.gradients.hub_kernels import disable_hub_kernels
from truetune.models.fsdp import device_of, with_gathered_weights
from truetune.models.objectives.lm_head import Head, has_plain_output_layer
from truetune.models.objectives.router_loss import balancing_losses, router_logits_of
from truetune.models.quantised import dequantising_again
from truetune.settings.groups import Precision

T = TypeVar("T")

# Beside labels, all that a batch may hold for the loss to be computed here.
INPUTS = ("input_ids", "attention_mask", "token_type_ids", "decoder_input_ids")


@dataclass(frozen=True)
class ComputeContext:
    """How a model is run."""

    precision: Precision = "fp32"
    quantised: bool = False

    def of(self, model: nn.Module, use: Callable[[], T]) -> T:
        """A collective, if the model is sharded."""
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        device = device_of(model).type
        casting = torch.autocast(device, dtype, self.precision != "fp32", cache_enabled=False)
        with casting, dequantising_again() if self.quantised else nullcontext():
            return with_gathered_weights(model, use)


@dataclass(frozen=True, eq=False)
class TaskLosses:
    """`losses_of(model, batch)`: each example's cross-entropy, averaged over its own targets."""

    task: Task
    precision: Precision = "fp32"
    balancing_weight: float = 0.0  # of the router's loss, in a mixture of experts
    quantised: bool = False
    head: Head | None = None  # known to equal the model's own

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        if not self.balancing_weight:
            return self.cross_entropies(model, batch)
        with router_logits_of(unwrapped(model)) as router_logits:
            losses = self.cross_entropies(model, batch)
        top_k = unwrapped(model).config.get_text_config().num_experts_per_tok
        balancing = balancing_losses(router_logits, batch["attention_mask"], top_k)
        return losses + self.balancing_weight * balancing

    def cross_entropies(self, model: nn.Module, batch: Batch) -> Tensor:
        head = self.head if fast_paths_are_on() else None
        if head is None or not has_plain_output_layer(unwrapped(model)):
            return self.of_logits(self.logits(model, batch), batch)
        return self.through(head, model, batch, fused=True)

    def through(self, head: Head, model: nn.Module, batch: Batch, fused: bool) -> Tensor:
        """The cross-entropies, with `head` in place of the model's own output layer."""
        labels, forward = self.targets(batch), partial(_LOGITS[self.task], model, batch)
        losses = partial(head.losses, unwrapped(model), forward, labels, fused)
        return _means(self.computing.of(model, losses), labels)

    @property
    def computing(self) -> ComputeContext:
        return ComputeContext(self.precision, self.quantised)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """[examples, positions, vocabulary], or [examples, classes] for a classifier."""
        return self.computing.of(model, lambda: _LOGITS[self.task](model, batch))

    def of_logits(self, logits: Tensor, batch: Batch) -> Tensor:
        labels, logits = self.targets(batch), at_least_fp32(logits)
        if self.task == "classification":
            return F.cross_entropy(logits, labels, reduction="none")
        each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return _means(each.view(labels.shape), labels)

    def targets(self, batch: Batch) -> Tensor:
        if self.task == "causal_lm":  # Shifting the logits instead would copy them.
            return F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)
        return batch["labels"]


def _means(each: Tensor, labels: Tensor) -> Tensor:
    return each.sum(1) / (labels != IGNORE_INDEX).sum(1).clamp(min=1)


def with_head(losses_of: TaskLosses, model: nn.Module) -> TaskLosses:
    """A collective. With a `head` if, on made-up tokens, that gives the model's own losses."""
    inner = unwrapped(model)
    if losses_of.task == "classification" or (head := Head.guessed(inner)) is None:
        return losses_of
    ids = torch.arange(4, 10, device=device_of(model))[None]
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    forward = partial(_LOGITS[losses_of.task], model, batch)
    try:  # every rank takes all three passes before it judges any
        with evaluating(model):
            is_all = losses_of.computing.of(
                model, partial(head.is_all_that_follows, inner, forward)
            )
            expected = replace(losses_of, head=None).cross_entropies(model, batch)
            found = losses_of.through(head, model, batch, fused=False)
    except Exception:  # it calls its output layer in another way, or its own fault shows later
        return losses_of
    tolerance = 1e-4 if losses_of.precision == "fp32" else 2e-2
    agrees = is_all and torch.allclose(found, expected, tolerance, 0)
    return replace(losses_of, head=head) if agrees else losses_of


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    disable_hub_kernels(model)
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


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
