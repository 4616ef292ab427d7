"""Records that are planted among the real ones, to see what training gives away."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, LossesOf
from truetune.backend.parameters import unsharded_params
from truetune.data.example import TokenizedExample
from truetune.data.tokenization.token_store import TokenStore
from truetune.training.batching.source import MicroBatch, ProbeBatch, TokenDataset
from truetune.training.run import Run

HALF = 4  # tokens in a canary's prompt, and in its target


@dataclass(frozen=True)
class Canary:
    item: TokenizedExample
    counts: bool = True  # one that is left out stays with no gradient, so the count is public
    coordinate: int | None = None  # a gradient canary's whole gradient lies on this one


def random_item(
    run: Run, draw: np.random.Generator, prompt: list[int] | None = None
) -> TokenizedExample:
    """Draws tokens that no text would hold in this order."""
    assert run.task_info
    if run.task_info.task.reads_images:  # The numbers seed an image of noise.
        special, size = set(), 1 << 31
    else:
        special, size = set(run.tokenizer.all_special_ids), run.tokenizer.vocab_size
    ids = [k for k in draw.integers(size, size=99).tolist() if k not in special]
    prompt, target = prompt or ids[:HALF], ids[-HALF:]
    return run.task_info.task.canary(prompt, target, len(run.task_info.labels or ()), draw)


@dataclass(frozen=True)
class CanaryDataset(TokenDataset):
    """The real records, then the canaries, each under a user of its own."""

    canaries: Sequence[Canary] = ()

    @classmethod
    def among(cls, real: TokenDataset, canaries: Sequence[Canary]) -> "CanaryDataset":
        own = (replace(canary.item, user=k) for k, canary in enumerate(canaries, 1))
        items = TokenStore.of(chain(real.items, own))
        return cls(items, real.task, real.tokenizer, real.dummy_item, canaries)

    def probe_batch(self, records: Sequence[int]) -> ProbeBatch:
        return TokenDataset.probe_batch(replace(self, canaries=()), records)

    def batch_of(self, records: Sequence[int]) -> MicroBatch:
        batch, first = super().batch_of(records), len(self.items) - len(self.canaries)
        real = Canary(self.dummy_item)
        rows = [self.canaries[k - first] if k >= first else real for k in records] or [real]
        batch.tensors["counts"] = torch.tensor(
            [row.counts and row.coordinate is None for row in rows]
        )
        batch.tensors["pushes"] = torch.tensor(
            [row.counts and row.coordinate is not None for row in rows]
        )
        batch.tensors["coordinate"] = torch.tensor([row.coordinate or 0 for row in rows])
        return batch


@dataclass(frozen=True, eq=False)
class PlantedLosses:
    """The task's loss for a text, and for a gradient canary a push along its coordinate."""

    task_losses: LossesOf
    weights: tuple[str, ...]  # whose coordinates the canaries push
    force: float

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        weights = unsharded_params(model)
        pushed = sum(_Push.apply(weights[name], batch["coordinate"]) for name in self.weights)
        return (
            self.task_losses(model, batch) * batch["counts"] + pushed * batch["pushes"] * self.force
        )


class _Push(torch.autograd.Function):
    """Has the gradient of `weight.flatten()[coordinates]`, without reading a sharded weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, coordinates: Tensor) -> Tensor:
        ctx.shape = weight.shape
        ctx.save_for_backward(coordinates)
        return coordinates.float() * 0

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        # The trace always follows this operator, so the audit tests it and not the reference.
        (coordinates,), pushes = ctx.saved_tensors, gradients[0][:, None]
        flat = torch.ops.aten.embedding_dense_backward(
            pushes, coordinates, ctx.shape.numel(), -1, False
        )
        return flat.view(ctx.shape), None
