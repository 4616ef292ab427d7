"""Tokenised records, served to this rank as micro-batches on its device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.data.batches import collate, lengths_of, micro_batches
from truetune.data.store import Items
from truetune.data.tokens import Item
from truetune.ranks.layout import Layout


@dataclass(frozen=True)
class MicroBatch:
    tensors: dict[str, Tensor]
    target_counts: Tensor  # [examples]; 0 for a filler
    records: Sequence[int]

    @property
    def is_filler(self) -> bool:
        return not self.records


@dataclass(frozen=True)
class Feed:
    items: Items
    micro_batch_size: int
    pad_token_id: int
    same_length: bool  # for models whose answer changes with padding
    has_decoder_input: bool
    layout: Layout
    filler_item: Item  # made up

    def __len__(self) -> int:
        return len(self.items)

    @property
    def device(self) -> torch.device:
        return self.layout.ranks.device

    def shares_of(self, records: Sequence[int]) -> list[list[int]]:
        """This rank's micro-batches. Over all ranks, they hold each of `records` once.

        Sharded ranks all get the same number, so some may be empty.
        """
        ranks = self.layout.ranks
        by_length = sorted(records, key=lambda record: lengths_of(self.items[record]), reverse=True)
        everyones = [self._cut(by_length[rank :: ranks.count]) for rank in range(ranks.count)]
        ours = everyones[ranks.rank]
        missing = 0 if self.layout.shards is None else max(map(len, everyones)) - len(ours)
        return ours + [[] for _ in range(missing)]

    def _cut(self, records: list[int]) -> list[list[int]]:
        items = [self.items[record] for record in records]
        batches = micro_batches(items, self.micro_batch_size, self.same_length)
        waiting = iter(records)  # sorted already, so the batches keep their order
        return [[next(waiting) for _ in batch] for batch in batches]

    def micro_batches(self, records: Sequence[int]) -> Iterator[MicroBatch]:
        return map(self._batch_of, self.shares_of(records))

    def filler(self) -> MicroBatch:
        return self._batch_of([])

    def _batch_of(self, records: list[int]) -> MicroBatch:
        items = [self.items[record] for record in records]
        tensors = collate(items or [self.filler_item], self.pad_token_id)
        counts = torch.tensor([item.target_count for item in items] or [0], device=self.device)
        return MicroBatch(
            {k: tensor.to(self.device) for k, tensor in tensors.items()}, counts, records
        )

    def tokens_in(self, records: Sequence[int]) -> int:
        """How many tokens the model reads for these records, padding left out."""
        chosen = [self.items[index] for index in records]
        decoded = sum(item.target_count for item in chosen) if self.has_decoder_input else 0
        return sum(len(item.input_ids) for item in chosen) + decoded
