"""From a step's items to padded micro-batches."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from truetune.data.example import IGNORE_INDEX, TokenizedExample

Tensors = dict[str, Tensor]
Padding = Mapping[str, int]  # the inputs that run along the tokens, and what pads each

_SHORTEST_BUCKET = 8


def collate(items: Sequence[TokenizedExample], pad_token_id: int) -> dict[str, Tensor]:
    """`input_ids`, `attention_mask` and `labels`, with one row an item; class ids have shape [n].

    Padding goes on the right, so each token has the position that it has in its item alone.
    """
    if not items:
        raise ValueError("collate needs at least one item; an empty step has no micro-batches.")
    sequences = [item.labels for item in items if not isinstance(item.labels, int)]
    return {
        "input_ids": _padded([item.input_ids for item in items], pad_token_id),
        "attention_mask": _padded([[1] * len(item.input_ids) for item in items], 0),
        "labels": (
            _padded(sequences, IGNORE_INDEX)
            if sequences
            else torch.tensor([item.labels for item in items], dtype=torch.long)
        ),
    }


def longest_first(records: Sequence[int], lengths: NDArray[np.int32]) -> NDArray[np.int64]:
    chosen = np.asarray(records, np.int64)
    own = lengths[chosen]  # [records, encoder and decoder]
    return chosen[np.lexsort([-own[:, 0], -own.sum(1)])]


@dataclass(frozen=True)
class MicroBatchLimit:
    """What one forward pass may hold."""

    examples: int
    tokens: int | None = None  # with padding; a longer record gets a pass to itself
    cost: int | None = None  # of one more pass, in tokens. None: as few passes as there can be.


@dataclass(frozen=True)
class Buckets:
    """The few shapes of a run's passes. Each follows from public figures and one record."""

    limits: tuple[int, ...]  # ascending; no record is padded past one that it fits
    expected_records: int  # of one rank, in a step

    def width(self, length: int) -> int:
        """The next of 8, 16, 24, 32, 48, 64, 96, 128 and so on."""
        step = max(_SHORTEST_BUCKET, 1 << max((length - 1).bit_length() - 2, 0))
        limit = next((limit for limit in self.limits if length <= limit), length)
        return min(-(-length // step) * step, limit)

    def rows(self, tokens: int, shapes: int, room: MicroBatchLimit) -> int:
        """Of a pass with `tokens` a row, if a step's records are spread over about `shapes` shapes.

        A shape's last pass is half filler, on average. This size balances that waste against the
        cost of more passes.
        """
        records = self.expected_records / shapes
        cheapest = math.sqrt(2 * records * (room.cost or 0) / tokens)
        fitting = room.tokens // tokens if room.tokens else room.examples
        return max(min(round(cheapest), math.ceil(2 * records), fitting, room.examples), 1)


def padded(batch: Mapping[str, Tensor], padding: Padding, width: Callable[[int], int]) -> Tensors:
    """Pads each input that `padding` names on the right, from its length to `width` of that."""
    wider = dict(batch)
    for name, filler in padding.items():
        length = batch[name].shape[-1]
        wider[name] = F.pad(batch[name], (0, width(length) - length), value=filler)
    return wider


def form_of(batch: Mapping[str, Tensor], padding: Padding) -> Hashable:
    """Batches of one form can be joined."""
    return frozenset(
        (name, each.dtype, each.shape[1:-1] if name in padding else each.shape[1:], name in padding)
        for name, each in batch.items()
    )


def joined(batches: Sequence[Mapping[str, Tensor]], padding: Padding) -> Tensors:
    """The rows of batches of one form, padded on the right to the longest."""
    whole = {}
    for name in batches[0]:
        parts = [batch[name] for batch in batches]
        if name in padding:
            width = max(part.shape[-1] for part in parts)
            parts = [
                F.pad(part, (0, width - part.shape[-1]), value=padding[name]) for part in parts
            ]
        whole[name] = torch.cat(parts)
    return whole


def split_micro_batches(
    lengths: NDArray[np.int32], room: MicroBatchLimit, same_length: bool = False
) -> list[slice]:
    """Micro-batches for records in this order.

    With `same_length` none is ever padded, for models whose output depends on the padded length.
    """
    changes = np.flatnonzero(np.diff(lengths, axis=0).any(1)) + 1 if same_length else ()
    return [
        slice(start + first, start + last)
        for start, end in pairwise([0, *changes, len(lengths)])
        for first, last in pairwise(_cheapest_cuts(lengths[start:end], room))
    ]


def _cheapest_cuts(lengths: NDArray[np.int32], room: MicroBatchLimit) -> list[int]:
    """The least sum of padded tokens and of the passes' own cost, by dynamic programming."""
    count = len(lengths)
    if room.cost is None or not lengths.any():
        return [*range(0, count, room.examples), count]
    least, ends = np.zeros(count + 1), np.zeros(count, int)
    for start in reversed(range(count)):
        widths = np.maximum.accumulate(lengths[start : start + room.examples]).sum(1)
        tokens = widths * np.arange(1, len(widths) + 1)
        tokens = tokens[: max(1, int(tokens.searchsorted(room.tokens or np.inf, "right")))]
        costs = tokens + room.cost + least[start + 1 : start + 1 + len(tokens)]
        least[start], ends[start] = costs.min(), start + len(costs) - costs[::-1].argmin()
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(int(ends[cuts[-1]]))
    return cuts


def _padded(rows: Sequence[list[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows], dtype=torch.long)
