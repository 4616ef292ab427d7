"""From a step's items to padded micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import torch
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


def micro_batches(
    items: Iterable[Item], size: int, same_length: bool = False
) -> Iterator[list[Item]]:
    """Each item exactly once, in lists of at most `size` items of similar length.

    The longest come first, so that a lack of memory shows at once. With `same_length` no item is
    ever padded, for models whose output depends on the padded length.
    """
    if size < 1:
        raise ValueError(f"A micro-batch needs room for at least one item, not {size}.")
    ordered = sorted(items, key=lengths_of, reverse=True)
    groups = (
        [list(group) for _, group in groupby(ordered, lengths_of)] if same_length else [ordered]
    )
    for group in groups:
        for start in range(0, len(group), size):
            yield group[start : start + size]


def lengths_of(item: Item) -> tuple[int, int]:
    return len(item.input_ids), 1 if isinstance(item.labels, int) else len(item.labels)


def _padded(rows: Sequence[list[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows], dtype=torch.long)
