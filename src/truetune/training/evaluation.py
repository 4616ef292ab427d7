"""Loss on held-out records, with each target counted once."""

import math
from collections.abc import Callable

import torch
from torch import nn

from truetune.models.losses import TaskLosses
from truetune.training.feed import Feed


@torch.no_grad()
def evaluate(
    model: nn.Module, losses_of: TaskLosses, feed: Feed, advance: Callable[[int], None]
) -> dict[str, float]:
    """`eval_loss`, with `eval_accuracy` for a classifier and `eval_perplexity` otherwise.

    `advance` is told how many records each micro-batch held.
    """
    classifies, was_training = losses_of.task == "classification", model.training
    total, targets, correct = 0.0, 0, 0
    model.eval()
    for batch in feed.micro_batches(range(len(feed))):
        logits = losses_of.logits(model, batch.tensors)
        total += (losses_of.of_logits(logits, batch.tensors) * batch.target_counts).sum().item()
        targets += int(batch.target_counts.sum())
        if classifies:
            correct += int((logits.argmax(1) == batch.tensors["labels"]).sum())
        advance(len(batch.target_counts))
    model.train(was_training)
    loss = total / targets
    if classifies:
        return {"eval_loss": loss, "eval_accuracy": correct / targets}
    return {"eval_loss": loss, "eval_perplexity": math.inf if loss > 700 else math.exp(loss)}
