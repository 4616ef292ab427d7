"""Divides a step's examples into micro-batches, and pads them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from truetune.data.example import TokenizedExample

Tensors = dict[str, Tensor]
Padding = Mapping[str, int]  # the inputs that run along the tokens, and what pads each

_SHORTEST_BUCKET = 8
_LARGE_BATCH = 512
# A pass of a large batch holds at most this share of its records, and this many tokens for each.
_MOST_SHARE, _TOKENS_A_RECORD = 1 / 32, 1.5


def collate(examples: Sequence[TokenizedExample], padding: Padding) -> Tensors:
    """Makes a tensor of each array, with a row an example, and a mask if the examples have none.

    Padding goes on the right, so each token has the position that it has in its example alone.
    """
    if not examples:
        raise ValueError("collate needs at least one example; an empty step has no micro-batches.")
    batch = {}
    for name in examples[0].arrays:
        rows = [example.arrays[name] for example in examples]
        batch[name] = _stacked(rows, padding.get(name))
        if name == "input_ids" and "attention_mask" not in examples[0].arrays:
            batch["attention_mask"] = _stacked([np.ones_like(row) for row in rows], 0)
    return batch


def _stacked(rows: Sequence[NDArray[Any]], pad_value: int | None) -> Tensor:
    if pad_value is None:
        stacked = np.stack(rows)
    else:
        width = max(row.shape[-1] for row in rows)
        stacked = np.full((len(rows), *rows[0].shape[:-1], width), pad_value, rows[0].dtype)
        for place, row in zip(stacked, rows, strict=True):
            place[..., : row.shape[-1]] = row
    return torch.tensor(stacked, dtype=torch.long if stacked.dtype == np.int32 else None)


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
    """Gives the shape of a record's pass from public figures and that record's length alone."""

    limits: tuple[int, ...]  # ascending; no record is padded past one that it fits
    expected_records: int  # of one rank, in a step
    is_binding: bool = True  # as in `FixedShape`

    def width(self, length: int) -> int:
        """Rounds up to the next of 8, 16, 24, 32, 48, 64, 96, 128 and so on.

        A large batch can fill twice as many: 8, 16, 24, 32, 40, 48, 56, 64, 80, 96 and so on.
        """
        digits = 3 if self.expected_records >= _LARGE_BATCH else 2
        step = max(_SHORTEST_BUCKET, 1 << max((length - 1).bit_length() - digits, 0))
        limit = next((limit for limit in self.limits if length <= limit), length)
        return min(-(-length // step) * step, limit)

    def rows(self, tokens: int, shapes: int, limit: MicroBatchLimit) -> int:
        """The rows of a pass with `tokens` a row, if a step has about `shapes` shapes.

        A shape's last pass is half dummy rows, on average. This size balances that waste against
        the cost of more passes.
        """
        records = self.expected_records / shapes
        cheapest = math.sqrt(2 * records * (limit.cost or 0) / tokens)
        fitting = limit.tokens // tokens if limit.tokens else limit.examples
        most = math.ceil(2 * records)
        if shapes > 1 and self.expected_records >= _LARGE_BATCH:
            # Long records are rare, so their passes would be mostly dummies if they were larger.
            most = int(self.expected_records * min(_MOST_SHARE, _TOKENS_A_RECORD / tokens))
        return max(min(round(cheapest), most, fitting, limit.examples), 1)


def padded(batch: Mapping[str, Tensor], padding: Padding, width: Callable[[int], int]) -> Tensors:
    """Pads each input that `padding` names on the right, from its length to `width` of that."""
    wider = dict(batch)
    for name, value in padding.items():
        length = batch[name].shape[-1]
        wider[name] = F.pad(batch[name], (0, width(length) - length), value=value)
    return wider


def form_of(batch: Mapping[str, Tensor], padding: Padding) -> Hashable:
    """Batches of one form can be joined."""
    return frozenset(
        (name, each.dtype, each.shape[1:-1] if name in padding else each.shape[1:], name in padding)
        for name, each in batch.items()
    )


def joined(batches: Sequence[Mapping[str, Tensor]], padding: Padding) -> Tensors:
    """Joins the rows of batches of one form, and pads them on the right to the longest."""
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
    lengths: NDArray[np.int32], limit: MicroBatchLimit, same_length: bool = False
) -> list[slice]:
    """Divides records into micro-batches, and keeps their order.

    With `same_length` none is ever padded, for models whose output depends on the padded length.
    """
    changes = np.flatnonzero(np.diff(lengths, axis=0).any(1)) + 1 if same_length else ()
    return [
        slice(start + first, start + last)
        for start, end in pairwise([0, *changes, len(lengths)])
        for first, last in pairwise(_cheapest_cuts(lengths[start:end], limit))
    ]


def _cheapest_cuts(lengths: NDArray[np.int32], limit: MicroBatchLimit) -> list[int]:
    """Minimises the padded tokens plus the passes' own cost, by dynamic programming."""
    count = len(lengths)
    if limit.cost is None or not lengths.any():
        return [*range(0, count, limit.examples), count]
    least, ends = np.zeros(count + 1), np.zeros(count, int)
    for start in reversed(range(count)):
        widths = np.maximum.accumulate(lengths[start : start + limit.examples]).sum(1)
        tokens = widths * np.arange(1, len(widths) + 1)
        tokens = tokens[: max(1, int(tokens.searchsorted(limit.tokens or np.inf, "right")))]
        costs = tokens + limit.cost + least[start + 1 : start + 1 + len(tokens)]
        least[start], ends[start] = costs.min(), start + len(costs) - costs[::-1].argmin()
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(int(ends[cuts[-1]]))
    return cuts
