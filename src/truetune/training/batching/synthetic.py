"""Gives `truetune plan` records of the greatest length, if the model has no tokenizer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from truetune.backend.batch import Batch
from truetune.data.batching.collate import Padding
from truetune.data.tokenization.token_store import TokenStore
from truetune.tasks.base import Task
from truetune.training.batching.source import MicroBatch, ProbeBatch, TokenDataset

_ANY_TOKEN = 3


@dataclass(frozen=True)
class Untokenised:
    one: TokenDataset
    count: int
    fingerprint = "unknown"
    has_public_dummy = True

    @classmethod
    def of(cls, count: int, length: int, task: Task) -> "Untokenised":
        longest, dummy = (task.dummy_example([_ANY_TOKEN] * tokens) for tokens in (length, 2))
        return cls(TokenDataset(TokenStore.of([longest]), task, 0, dummy), count)

    @property
    def lengths(self) -> NDArray[np.int32]:
        return np.broadcast_to(self.one.lengths, (self.count, 2))

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        yield replace(self.one.batch_of([0] * len(records)), records=records)

    def probe_batch(self, records: Sequence[int]) -> ProbeBatch:
        return self.one.probe_batch([0] * len(records))

    def padding(self, batch: Batch) -> Padding:
        return self.one.padding(batch)
