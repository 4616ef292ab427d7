"""From a step's items to padded micro-batches."""

from collections.abc import Sequence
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
    """So that a lack of memory shows at once. `lengths` has two columns, and a row a record."""
    chosen = np.asarray(records, np.int64)
    return chosen[np.lexsort(-lengths[chosen].T[::-1])]


def cut(lengths: NDArray[np.int32], size: int, same_length: bool = False) -> list[slice]:
    """Micro-batches of at most `size`, for records of these lengths in this order.

    With `same_length` none is ever padded, for models whose output depends on the padded length.
    """
    changes = np.flatnonzero(np.diff(lengths, axis=0).any(1)) + 1 if same_length else ()
    runs = pairwise([0, *changes, len(lengths)])
    return [slice(k, min(k + size, end)) for start, end in runs for k in range(start, end, size)]


def _padded(rows: Sequence[list[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows], dtype=torch.long)
