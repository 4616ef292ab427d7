"""A source turns records into a micro-batch, in which each row holds its own record alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetune.backend.batch import Batch, FixedShape
from truetune.data.batching.collate import Padding, joined
from truetune.data.example import TokenizedExample
from truetune.data.tokenization.token_store import TokenStore
from truetune.tasks.base import Task, pad_id_of
from truetune.tasks.preference import REF_LOG_PROBS


@dataclass(frozen=True)
class MicroBatch:
    tensors: dict[str, Any]
    target_counts: Tensor  # [examples]; 0 for a dummy
    records: Sequence[int]
    shape: FixedShape | None = None  # at which a private run computes it

    @property
    def is_dummy(self) -> bool:
        return not self.records

    def on(self, device: torch.device) -> "MicroBatch":
        tensors, counts = _moved((self.tensors, self.target_counts), device)
        return replace(self, tensors=tensors, target_counts=counts)


@dataclass(frozen=True)
class ProbeBatch:
    """A few examples that can be put in a batch in any order, for a check."""

    collate: Callable[[Sequence[int]], MicroBatch]
    shapes: list[tuple[int, ...]]  # unpadded


class BatchSource(Protocol):
    """Where records come from, and how they become tensors."""

    @property
    def lengths(self) -> NDArray[np.int32]:
        """[records, 2]: tokens of the input and of the labels, or 0 where they are not known."""

    @property
    def fingerprint(self) -> str: ...

    @property
    def has_public_dummy(self) -> bool: ...

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        """Yields one batch, or in a private run several. For no records it yields a dummy.

        `seed` is the step's, and the same on every rank.
        """

    def probe_batch(self, records: Sequence[int]) -> ProbeBatch: ...

    def padding(self, batch: Batch) -> Padding:
        """Says how one of its batches can be made longer."""


@dataclass(frozen=True)
class TokenDataset:
    """Records that truetune tokenised itself."""

    items: TokenStore
    task: Task
    tokenizer: Any  # or an `ImageEncoder`; None in a plan for a model that has neither
    dummy_item: TokenizedExample
    has_public_dummy = True

    @cached_property
    def ref_log_probs(self) -> NDArray[np.float32]:
        """[pairs, 2], for preferences. They are filled in before the first step."""
        return np.zeros((len(self.items), 2), np.float32)

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self.task.lengths(self.items, self.tokenizer)

    @property
    def fingerprint(self) -> str:
        return self.items.fingerprint

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        yield self.batch_of(records)

    def probe_batch(self, records: Sequence[int]) -> ProbeBatch:
        """Short examples make the check quick, and unequal lengths show what padding does."""
        few = (
            self.task.shortened(self.items[record], 8 * k) for k, record in enumerate(records, 3)
        )
        short = replace(self, items=TokenStore.of(few))
        return ProbeBatch(short.batch_of, list(map(tuple, short.lengths.tolist())))

    def padding(self, batch: Batch) -> Padding:
        return self.task.padding(pad_id_of(self.tokenizer))

    def batch_of(self, records: Sequence[int]) -> MicroBatch:
        items = [self.items[record] for record in records]
        tensors = self.task.batch_of(items or [self.dummy_item], self.tokenizer)
        if items and REF_LOG_PROBS in tensors:
            tensors[REF_LOG_PROBS] = torch.tensor(self.ref_log_probs[list(records)])
        counts = torch.tensor([item.target_count for item in items] or [0])
        return MicroBatch(tensors, counts, records)


def joined_batches(batches: Sequence[MicroBatch], padding: Padding) -> MicroBatch:
    """Joins several micro-batches of one form."""
    return replace(
        batches[0],
        tensors=joined([batch.tensors for batch in batches], padding),
        target_counts=torch.cat([batch.target_counts for batch in batches]),
        records=[record for batch in batches for record in batch.records],
    )


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {name: _moved(each, device) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(each, device) for each in value)
    if not isinstance(value, Tensor):
        return value
    return value.to(device, non_blocking=value.is_cpu)  # The host need not wait for a GPU's queue.
