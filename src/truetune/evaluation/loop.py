"""Run a saved model over many records in batches, giving each what it would get alone."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from truetune.data.batching.collate import collate
from truetune.data.example import TokenizedExample
from truetune.errors import InputError
from truetune.models.for_inference import LoadedModel
from truetune.models.generate import Answer, Search, ignores_padding, room_after, write
from truetune.models.objectives.task_loss import TaskLosses
from truetune.models.padding import depends_on_padding


@dataclass(frozen=True)
class Passes:
    """Results come back in the order of their inputs."""

    saved: LoadedModel
    losses_of: TaskLosses
    batch_size: int

    def losses(self, items: Sequence[TokenizedExample]) -> list[float]:
        """Each item's mean over its own targets."""
        return self._losses(items, None)

    def losses_and_logits(self, items: Sequence[TokenizedExample]) -> tuple[list[float], Tensor]:
        """For a classifier. The logits are [items, classes]."""
        logits = torch.empty(len(items), self.saved.model.config.num_labels)
        return self._losses(items, logits), logits

    def answers(self, prompts: Sequence[list[int]], search: Search) -> list[Answer]:
        saved, may_pad = self.saved, ignores_padding(self.saved)
        by_length = {len(prompt): prompt for prompt in prompts}
        rooms = {n: room_after(saved, ids, search.max_new_tokens) for n, ids in by_length.items()}
        sizes = [(len(prompt),) for prompt in prompts]
        kinds = [(rooms[len(prompt)],) for prompt in prompts] if may_pad else sizes
        found: dict[int, Answer] = {}
        for indices in _watched(_batches(sizes, kinds, self.batch_size), "writing"):
            writing = partial(write, saved, [prompts[index] for index in indices], search)
            written = self.losses_of.computing.of(saved.model, writing)
            found.update(zip(indices, written, strict=True))
        return [found[index] for index in range(len(prompts))]

    @torch.no_grad()
    def _losses(self, items: Sequence[TokenizedExample], all_logits: Tensor | None) -> list[float]:
        """Also fills `all_logits`, if it is given."""
        found: dict[int, float] = {}
        model, tokenizer = self.saved.model, self.saved.tokenizer
        sizes = [
            (len(item.input_ids), 1 if isinstance(item.labels, int) else len(item.labels))
            for item in items
        ]
        is_strict = depends_on_padding(model, tokenizer, self.losses_of.task, model.device)
        kinds = sizes if is_strict else [()] * len(sizes)
        for indices in _watched(_batches(sizes, kinds, self.batch_size), "scoring"):
            padded = collate([items[index] for index in indices], tokenizer.pad_token_id)
            batch = {name: tensor.to(model.device) for name, tensor in padded.items()}
            logits = self.losses_of.logits(model, batch)
            losses = self.losses_of.of_logits(logits, batch)
            if not losses.isfinite().all():
                raise InputError(
                    f"{model.name_or_path} gives a loss that is not finite, so no score would "
                    "mean anything. Its weights may have diverged; try an earlier model."
                )
            if all_logits is not None:
                all_logits[indices] = logits.to(all_logits)
            del logits  # or two batches of them would be held at once
            found.update(zip(indices, losses.tolist(), strict=True))
        return [found[index] for index in range(len(items))]


def _batches(
    sizes: Sequence[tuple[int, ...]], kinds: Sequence[tuple[int, ...]], most: int
) -> list[list[int]]:
    """Indices of one kind and similar size. The longest come first, so that memory fails early."""
    ordered = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    groups = [list(group) for _, group in groupby(ordered, kinds.__getitem__)]
    return [group[start : start + most] for group in groups for start in range(0, len(group), most)]


def _watched(batches: list[list[int]], description: str) -> Iterable[list[int]]:
    if not sys.stderr.isatty():
        return batches
    return track(batches, description, console=Console(stderr=True), transient=True)
