"""One model's clipped sum by truetune and by Opacus, against one backward pass an example."""

import copy
from dataclasses import dataclass

import peft
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers.pytorch_utils import Conv1D

import truetune

TOLERANCE = 1e-5
BATCH_NORM = nn.modules.batchnorm._BatchNorm


def prepared(model, lora):
    """In training mode but for BatchNorm, with every weight moved off its symmetric start."""
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=lora_targets(model)))
    model.train()
    for module in model.modules():
        if isinstance(module, BATCH_NORM):
            module.eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model


def lora_targets(model):
    """Every linear layer and ungrouped 2-d convolution that PEFT can wrap, but the output head."""
    rejected = ("lm_head", "router", "mixer.out_proj", "mamba.out_proj")
    return [
        name
        for name, module in model.named_modules()
        if (isinstance(module, (nn.Linear, Conv1D)) and not name.endswith(rejected))
        or (type(module) is nn.Conv2d and module.groups == 1)
    ]


def with_checkpointing(model):
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def flat(gradients, weights):
    pairs = zip(gradients, weights, strict=True)
    return torch.cat([(torch.zeros_like(w) if g is None else g).flatten() for g, w in pairs])


@dataclass(frozen=True)
class Expected:
    norms: torch.Tensor
    max_norm: float
    clipped_sum: torch.Tensor

    def error(self, norms, clipped_sum):
        """The worst relative error among the clipped sum and the examples' norms."""
        of_sum = (clipped_sum - self.clipped_sum).norm() / self.clipped_sum.norm()
        return float(torch.maximum(of_sum, (norms / self.norms - 1).abs().max()))


def plain_loop(model, losses_of, batch):
    weights, rows = trainable(model), []
    for example in range(len(batch["labels"])):
        loss = losses_of(model, {name: value[[example]] for name, value in batch.items()}).sum()
        rows.append(flat(torch.autograd.grad(loss, weights, allow_unused=True), weights))
    gradients = torch.stack(rows).double()
    norms = gradients.norm(dim=1)
    max_norm = float(norms.median())
    return Expected(norms, max_norm, (max_norm / norms).clamp(max=1) @ gradients)


@dataclass(frozen=True)
class Ours:
    method: str
    reason: str | None
    error: float


def by_truetune(model, losses_of, batch, expected):
    result = truetune.backward_clipped(model, losses_of, batch, expected.max_norm)
    weights = trainable(model)
    clipped_sum = flat([weight.grad for weight in weights], weights)
    model.zero_grad()
    return Ours(result.method, result.reason, expected.error(result.norms, clipped_sum))


def by_opacus(model, losses_of, batch, expected):
    """Its error in its default hooks mode, with no noise, or the exception that it raises."""
    from opacus import PrivacyEngine

    model, examples = copy.deepcopy(model), len(batch["labels"])
    weights = trainable(model)
    loader = DataLoader(TensorDataset(batch["labels"]), batch_size=examples)
    try:
        wrapped, optimizer, _ = PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(weights, lr=0),
            data_loader=loader,
            noise_multiplier=0,
            max_grad_norm=expected.max_norm,
            loss_reduction="sum",
        )
        losses_of(wrapped, batch).sum().backward()
        optimizer.step()
    except Exception as error:
        return error
    norms = torch.cat([each.flatten(1) for each in optimizer.grad_samples], 1).norm(dim=1)
    clipped_sum = flat([weight.grad for weight in weights], weights)
    return expected.error(norms if len(norms) == examples else expected.norms, clipped_sum)


def in_double_precision(model, batch):
    doubled = {name: t.double() if t.is_floating_point() else t for name, t in batch.items()}
    return model.double(), doubled
