"""Tokenised records, served as micro-batches on the model's device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.data.batches import collate, micro_batches
from truetune.data.tokens import Item


@dataclass(frozen=True)
class MicroBatch:
    tensors: dict[str, Tensor]
    target_counts: Tensor  # [examples]


@dataclass(frozen=True)
class Feed:
    items: Sequence[Item]
    micro_batch_size: int
    pad_token_id: int
    same_length: bool  # for models whose answer changes with padding
    has_decoder_input: bool
    device: torch.device

    def __len__(self) -> int:
        return len(self.items)

    def micro_batches(self, records: Sequence[int]) -> Iterator[MicroBatch]:
        """Each of `records` once; nothing at all when there are none."""
        chosen = [self.items[index] for index in records]
        for items in micro_batches(chosen, self.micro_batch_size, self.same_length):
            tensors = collate(items, self.pad_token_id)
            counts = [item.target_count for item in items]
            yield MicroBatch(
                {name: tensor.to(self.device) for name, tensor in tensors.items()},
                torch.tensor(counts, device=self.device),
            )

    def tokens_in(self, records: Sequence[int]) -> int:
        """How many tokens the model reads for these records, padding left out."""
        chosen = [self.items[index] for index in records]
        decoded = sum(item.target_count for item in chosen) if self.has_decoder_input else 0
        return sum(len(item.input_ids) for item in chosen) + decoded
