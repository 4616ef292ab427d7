"""Records, served to this rank as micro-batches on its device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetune.data.batches import Room, collate, cut, longest_first
from truetune.data.store import Items
from truetune.data.tokens import IGNORED, Item
from truetune.ranks.layout import Layout


@dataclass(frozen=True)
class MicroBatch:
    tensors: dict[str, Any]
    target_counts: Tensor  # [examples]; 0 for a filler
    records: Sequence[int]

    @property
    def is_filler(self) -> bool:
        return not self.records

    def on(self, device: torch.device) -> "MicroBatch":
        return MicroBatch(_moved(self.tensors, device), self.target_counts.to(device), self.records)


@dataclass(frozen=True)
class Specimens:
    """A few examples that can be put in a batch in any order, for a check."""

    collate: Callable[[Sequence[int]], MicroBatch]
    shapes: list[tuple[int, ...]]  # unpadded


class Source(Protocol):
    """Where records come from, and how they become tensors."""

    @property
    def lengths(self) -> NDArray[np.int32]:
        """[records, 2]: tokens of the input and of the labels, or 0 where they are not known."""

    @property
    def fingerprint(self) -> str: ...

    @property
    def makes_up_its_filler(self) -> bool: ...

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        """One batch, or in a private run several. For no records, a filler.

        `seed` is the step's, and the same on every rank.
        """

    def specimens(self, records: Sequence[int]) -> Specimens: ...


@dataclass(frozen=True)
class Tokens:
    """Records that truetune tokenised itself."""

    items: Items
    pad_token_id: int
    filler_item: Item
    makes_up_its_filler = True

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self.items.lengths

    @property
    def fingerprint(self) -> str:
        return self.items.fingerprint

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        yield self.batch_of(records)

    def specimens(self, records: Sequence[int]) -> Specimens:
        """Shortened, which makes the check quick, and to unequal lengths, which shows padding."""
        few = (_shortened(self.items[record], 8 * k) for k, record in enumerate(records, 3))
        short = replace(self, items=Items.of(few))
        return Specimens(short.batch_of, list(map(tuple, short.lengths.tolist())))

    def batch_of(self, records: Sequence[int]) -> MicroBatch:
        items = [self.items[record] for record in records]
        counts = torch.tensor([item.target_count for item in items] or [0])
        return MicroBatch(collate(items or [self.filler_item], self.pad_token_id), counts, records)


def _shortened(item: Item, most: int) -> Item:
    ids, labels = item.input_ids, item.labels
    if isinstance(labels, int):
        return replace(item, input_ids=ids[:-1][: most - 1] + ids[-1:])
    end = max(place for place, label in enumerate(labels) if label != IGNORED) + 1
    kept = slice(max(end - most, 0), end)  # a causal model's labels stay beside their tokens
    ids = ids[kept] if len(ids) == len(labels) else ids[-most:]
    return replace(item, input_ids=ids, labels=labels[kept])


@dataclass(frozen=True)
class Feed:
    source: Source
    room: Room
    same_length: bool  # for models whose answer changes with padding
    layout: Layout
    has_decoder: bool = False  # which reads the labels as tokens of its own

    def __len__(self) -> int:
        return len(self.source.lengths)

    @property
    def device(self) -> torch.device:
        return self.layout.ranks.device

    @property
    def lengths(self) -> NDArray[np.int32]:
        """[records, 1 or 2]: the tokens that the model reads."""
        return self.source.lengths[:, : 1 + self.has_decoder]

    def tokens_in(self, records: Sequence[int]) -> int:
        return int(self.lengths[list(records)].sum())

    def shares_of(self, records: Sequence[int]) -> list[list[int]]:
        """This rank's micro-batches. Over all ranks, they hold each of `records` once.

        Sharded ranks all get the same number, so some may be empty.
        """
        ranks, ordered = self.layout.ranks, longest_first(records, self.lengths)
        ours = self._cut(ordered[ranks.rank :: ranks.count])
        if self.layout.shards is None:
            return ours
        most = max(len(self._cut(ordered[rank :: ranks.count])) for rank in range(ranks.count))
        return ours + [[] for _ in range(most - len(ours))]

    def _cut(self, records: NDArray[np.int64]) -> list[list[int]]:
        """The fullest first, as the trace is compared with the loop on each new largest."""
        spans = cut(self.lengths[records], self.room, self.same_length)
        return sorted((records[span].tolist() for span in spans), key=len, reverse=True)

    def micro_batches(self, records: Sequence[int], seed: int = 0) -> Iterator[MicroBatch]:
        for share in self.shares_of(records):
            for batch in self.source.batches(share, self.same_length, seed):
                yield batch.on(self.device)

    def filler(self) -> MicroBatch:
        return next(self.source.batches([], self.same_length, 0)).on(self.device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {name: _moved(each, device) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(each, device) for each in value)
    return value.to(device) if isinstance(value, Tensor) else value
