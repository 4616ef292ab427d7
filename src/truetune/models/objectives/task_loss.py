"""Computes one loss for each example, by the model's task.

This is plain tensor code that keeps examples apart: no value reaches Python, no shape depends on
data, and the model is never given labels, with which it would take a mean over the batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from truetune.backend.architectures import unwrapped
from truetune.backend.batch import Batch
from truetune.backend.precision import at_least_fp32
from truetune.errors import InputError
from truetune.gradients.fast_paths import fast_paths_are_on
from truetune.gradients.preconditions import disable_hub_kernels
from truetune.gradients.reference import per_example_losses
from truetune.models.fsdp import device_of, with_gathered_weights
from truetune.models.objectives.lm_head import Head, has_plain_output_layer
from truetune.models.quantised import dequantising_again
from truetune.settings.groups import Precision
from truetune.tasks.base import Task
from truetune.tasks.text_generation import mean_over_targets

T = TypeVar("T")


@dataclass(frozen=True)
class ComputeContext:
    """Runs a model in its precision, with its weights gathered and dequantised as needed."""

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
    """Called with a model and a batch, it gives each example's mean loss over its own targets."""

    task: Task
    precision: Precision = "fp32"
    balancing_weight: float = 0.0  # of the router's loss, in a mixture of experts
    quantised: bool = False
    head: Head | None = None  # known to equal the model's own
    class_weights: tuple[float, ...] | None = None  # Training reads them, and `scores` does not.
    needs_mask: bool = True  # False: padding is on the right, where no real token can see it

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        if not self.balancing_weight:
            return self.without_balancing(model, batch)
        with _router_logits_of(unwrapped(model)) as router_logits:
            losses = self.without_balancing(model, batch)
        top_k = unwrapped(model).config.get_text_config().num_experts_per_tok
        balancing = balancing_losses(router_logits, batch["attention_mask"].flatten(1), top_k)
        return losses + self.balancing_weight * balancing

    def without_balancing(self, model: nn.Module, batch: Batch) -> Tensor:
        head = self.head if fast_paths_are_on() else None
        if head is None or not has_plain_output_layer(unwrapped(model)):
            return self._weighted(self.logits(model, batch), batch)
        return self.through(head, model, batch, fused=True)

    def _weighted(self, logits: Tensor, batch: Batch) -> Tensor:
        if self.class_weights is None:
            return self.of_logits(logits, batch)
        logits = at_least_fp32(logits)
        weights = torch.tensor(self.class_weights, dtype=logits.dtype, device=logits.device)
        losses = partial(self.task.weighted_losses, logits, self.task.targets(batch), weights)
        return per_example_losses(losses, batch)  # Only in there do weights act after clipping.

    def through(self, head: Head, model: nn.Module, batch: Batch, fused: bool) -> Tensor:
        """The cross-entropies, with `head` in place of the model's own output layer."""
        labels, forward = self.task.targets(batch), partial(self._forward, model, batch)
        losses = partial(head.losses, unwrapped(model), forward, labels, fused)
        return mean_over_targets(self.computing.of(model, losses), labels)

    @property
    def computing(self) -> ComputeContext:
        return ComputeContext(self.precision, self.quantised)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.computing.of(model, lambda: self._forward(model, batch))

    def _forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """transformers drops a mask of ones, which lets torch use its flash kernel."""
        if not self.needs_mask:
            batch = {**batch, "attention_mask": torch.ones_like(batch["attention_mask"])}
        return self.task.logits(model, batch)

    def of_logits(self, logits: Tensor, batch: Batch) -> Tensor:
        return self.task.losses(at_least_fp32(logits), self.task.targets(batch))

    def scores(
        self, model: nn.Module, batch: Batch, keeps_logits: bool = False
    ) -> dict[str, Tensor]:
        """Each example's "loss" without the router's, the task's own scores, and any "logits"."""
        if self.task.generates and not keeps_logits:  # Its logits need never be held whole.
            return {"loss": self.without_balancing(model, batch)}
        logits, targets = at_least_fp32(self.logits(model, batch)), self.task.targets(batch)
        scores = {"loss": self.task.losses(logits, targets)}
        scores |= self.task.example_scores(logits, targets)
        return {**scores, "logits": logits} if keeps_logits else scores


def with_head(losses_of: TaskLosses, model: nn.Module) -> TaskLosses:
    """A collective. Adds a `head` if, on dummy tokens, that gives the model's own losses."""
    inner = unwrapped(model)
    if not losses_of.task.generates or (head := Head.guessed(inner)) is None:
        return losses_of
    ids = torch.arange(4, 10, device=device_of(model))[None]
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    probe = partial(head.is_all_that_follows, inner, partial(losses_of.task.logits, model, batch))
    try:  # Every rank takes all three passes before it judges any.
        with evaluating(model):
            is_all = losses_of.computing.of(model, probe)
            expected = replace(losses_of, head=None).without_balancing(model, batch)
            found = losses_of.through(head, model, batch, fused=False)
    except Exception:  # It calls its output layer in another way, or its own fault shows later.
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


def balancing_weight(model: Any, asked: float | None) -> float:
    """Gives the weight of a router's loss, and tells the model not to compute that itself."""
    config = model.config.get_text_config()
    is_on = getattr(config, "output_router_logits", False)
    stored = getattr(config, "router_aux_loss_coef", 0.0) if is_on else 0.0
    weight = stored if asked is None else asked
    if is_on:
        config.output_router_logits = False
    known = ("output_router_logits", "num_experts_per_tok")
    if weight and (config.is_encoder_decoder or not all(hasattr(config, key) for key in known)):
        raise InputError(
            f"{type(model).__name__} has no balancing loss that truetune can compute for each "
            "example. Pass --router_aux_loss_coef 0."
        )
    return float(weight)


@contextmanager
def _router_logits_of(model: Any) -> Iterator[list[Tensor]]:
    """Asks the inner model for them, so that the outer one computes no loss from them."""
    found: list[Tensor] = []

    def ask(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"output_router_logits": True}

    with (
        model.base_model.register_forward_pre_hook(ask, with_kwargs=True),
        model.base_model.register_forward_hook(lambda *call: found.extend(call[2].router_logits)),
    ):
        yield found


def balancing_losses(router_logits: Sequence[Tensor], mask: Tensor, top_k: int) -> Tensor:
    """Gives each example its own value of the loss that keeps a mixture's experts evenly used.

    transformers takes it over the whole batch. That would let examples influence one another, and
    make the update depend on the micro-batch size. On a batch of one example, the two agree.
    """
    logits = torch.stack([layer.view(*mask.shape, -1) for layer in router_logits], 1)
    probabilities = logits.float().softmax(-1)  # [examples, layers, positions, experts]
    experts = torch.arange(probabilities.shape[-1], device=probabilities.device)
    chosen = (probabilities.topk(top_k).indices[..., None] == experts).sum(-2)
    shares = (mask / mask.sum(1, keepdim=True) / len(router_logits))[:, None, :, None]
    token_shares = (chosen * shares).sum((1, 2))
    return len(experts) * (token_shares * (probabilities * shares).sum((1, 2))).sum(1)
