"""From a step's items to padded micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetune.data.layouts import IGNORED, Item


def collate(items: Sequence[Item], pad_token_id: int) -> dict[str, Tensor]:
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
            _padded(sequences, IGNORED)
            if sequences
            else torch.tensor([item.labels for item in items], dtype=torch.long)
        ),
    }


def longest_first(records: Sequence[int], lengths: NDArray[np.int32]) -> NDArray[np.int64]:
    chosen = np.asarray(records, np.int64)
    own = lengths[chosen]  # [records, encoder and decoder]
    return chosen[np.lexsort([-own[:, 0], -own.sum(1)])]


@dataclass(frozen=True)
class Room:
    """What one forward pass may hold."""

    examples: int
    tokens: int | None = None  # with padding; a longer record gets a pass to itself
    cost: int | None = None  # of one more pass, in tokens. None: as few passes as there can be.


def cut(lengths: NDArray[np.int32], room: Room, same_length: bool = False) -> list[slice]:
    """Micro-batches for records in this order.

    With `same_length` none is ever padded, for models whose output depends on the padded length.
    """
    changes = np.flatnonzero(np.diff(lengths, axis=0).any(1)) + 1 if same_length else ()
    return [
        slice(start + first, start + last)
        for start, end in pairwise([0, *changes, len(lengths)])
        for first, last in pairwise(_cheapest_cuts(lengths[start:end], room))
    ]


def _cheapest_cuts(lengths: NDArray[np.int32], room: Room) -> list[int]:
    """The least sum of padded tokens and of the passes' own cost, by dynamic programming."""
    count = len(lengths)
    if room.cost is None or not lengths.any():
        return [*range(0, count, room.examples), count]
    least, ends = np.zeros(count + 1), np.zeros(count, int)
    for start in reversed(range(count)):
        widths = np.maximum.accumulate(lengths[start : start + room.examples]).sum(1)
        padded = widths * np.arange(1, len(widths) + 1)
        padded = padded[: max(1, int(padded.searchsorted(room.tokens or np.inf, "right")))]
        costs = padded + room.cost + least[start + 1 : start + 1 + len(padded)]
        least[start], ends[start] = costs.min(), start + len(costs) - costs[::-1].argmin()
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(int(ends[cuts[-1]]))
    return cuts


def _padded(rows: Sequence[list[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows], dtype=torch.long)
