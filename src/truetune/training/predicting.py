"""The evaluation loop, which gives every record's outputs once and in order, on any ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.backend.batch import Batch
from truetune.data.example import IGNORE_INDEX
from truetune.errors import InputError
from truetune.training.batching.loader import MicroBatchLoader

# Given a batch: its mean loss if it has labels, and any nest of tensors with a row an example.
Predict = Callable[[dict[str, Any]], tuple[Tensor | None, Any]]
Advance = Callable[[int], None]  # It is told roughly how many more records are done.


@dataclass(frozen=True)
class Predictions:
    loss: float | None  # the mean over all targets
    outputs: Any  # the same nest, as arrays padded with -100


def scores_for(
    loader: MicroBatchLoader, score: Callable[[Batch], dict[str, Tensor]], advance: Advance
) -> dict[str, Tensor]:
    """A collective. Joins what `score` gives for each batch, with a row a record."""
    outputs = predictions_for(loader, lambda batch: (None, score(batch)), advance).outputs
    return {name: torch.from_numpy(array) for name, array in outputs.items()}


def predictions_for(
    loader: MicroBatchLoader, predict: Predict, advance: Advance = lambda _: None
) -> Predictions:
    """A collective."""
    ranks, parts, total, targets = loader.mesh.ranks, [], 0.0, 0
    for batch in loader.micro_batches(range(len(loader))):
        loss, outputs = predict(batch.tensors)
        if loss is not None and (count := int(batch.target_counts.sum())):
            total, targets = total + loss.item() * count, targets + count
        if not batch.is_dummy:
            parts.append((batch.records, _as_arrays(outputs, len(batch.records))))
        del outputs  # Else two batches of them would be on the device at once.
        advance(len(batch.records) * ranks.world_size)
    total, weight = ranks.all_reduce_sum(total, targets)
    everyones = [part for ranks_parts in ranks.all_gather(parts) for part in ranks_parts]
    return Predictions(total / weight if weight else None, _joined(everyones, len(loader)))


def _as_arrays(outputs: Any, examples: int) -> Any:
    if isinstance(outputs, Mapping):
        return {name: _as_arrays(each, examples) for name, each in outputs.items()}
    if isinstance(outputs, list | tuple):
        return tuple(_as_arrays(each, examples) for each in outputs)
    if not isinstance(outputs, Tensor):
        return None
    if outputs.shape[:1] != (examples,):
        raise InputError(
            f"For {examples} records an output or label has the shape {tuple(outputs.shape)}, not "
            "a row for each. Leave it out with ignore_keys or preprocess_logits_for_metrics."
        )
    return (outputs.float() if outputs.dtype == torch.bfloat16 else outputs).numpy(force=True)


def _joined(parts: Sequence[tuple[Sequence[int], Any]], records: int) -> Any:
    first = parts[0][1]
    if isinstance(first, dict | tuple):
        keys = first if isinstance(first, dict) else range(len(first))
        inner = [_joined([(rows, nest[key]) for rows, nest in parts], records) for key in keys]
        return dict(zip(keys, inner, strict=True)) if isinstance(first, dict) else tuple(inner)
    if first is None:
        return None
    widest = np.max([array.shape[1:] for _, array in parts], 0).astype(int)
    whole = np.full(
        (records, *widest), IGNORE_INDEX if first.dtype.kind in "if" else 0, first.dtype
    )
    for rows, array in parts:
        place: Any = (list(rows), *map(slice, array.shape[1:]))
        whole[place] = array
    return whole
