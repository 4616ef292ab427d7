"""Records, served to this rank as micro-batches on its device."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, KeysView, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetune.backend.batch import Batch, FixedShape
from truetune.data.batching.collate import (
    Buckets,
    MicroBatchLimit,
    Padding,
    form_of,
    joined,
    longest_first,
    padded,
    split_micro_batches,
)
from truetune.data.example import TokenizedExample
from truetune.data.tokenization.token_store import TokenStore
from truetune.distributed.mesh import Mesh
from truetune.errors import PrivacyError
from truetune.models.dummy_inputs import DummyInputs
from truetune.tasks.base import Task

# Over about this many shapes a step's records are spread.
_BUCKETS_IN_USE, _LENGTHS_IN_USE = 4, 16
_VALUES_IN_A_TOKEN = 768  # as in a patch of an image


@dataclass(frozen=True)
class MicroBatch:
    tensors: dict[str, Any]
    target_counts: Tensor  # [examples]; 0 for a filler
    records: Sequence[int]
    shape: FixedShape | None = None  # at which a private run computes it

    @property
    def is_dummy(self) -> bool:
        return not self.records

    def on(self, device: torch.device) -> "MicroBatch":
        tensors, counts = _moved(self.tensors, device), self.target_counts.to(device)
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
        """One batch, or in a private run several. For no records, a filler.

        `seed` is the step's, and the same on every rank.
        """

    def probe_batch(self, records: Sequence[int]) -> ProbeBatch: ...

    def padding(self, batch: Batch) -> Padding:
        """How one of its batches can be made longer."""


@dataclass(frozen=True)
class TokenDataset:
    """Records that truetune tokenised itself."""

    items: TokenStore
    task: Task
    pad_token_id: int
    dummy_item: TokenizedExample
    has_public_dummy = True

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self.items.lengths

    @property
    def fingerprint(self) -> str:
        return self.items.fingerprint

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        yield self.batch_of(records)

    def probe_batch(self, records: Sequence[int]) -> ProbeBatch:
        """Shortened, which makes the check quick, and to unequal lengths, which shows padding."""
        few = (
            self.task.shortened(self.items[record], 8 * k) for k, record in enumerate(records, 3)
        )
        short = replace(self, items=TokenStore.of(few))
        return ProbeBatch(short.batch_of, list(map(tuple, short.lengths.tolist())))

    def padding(self, batch: Batch) -> Padding:
        return self.task.padding(self.pad_token_id)

    def batch_of(self, records: Sequence[int]) -> MicroBatch:
        items = [self.items[record] for record in records]
        tensors = self.task.collate(items or [self.dummy_item], self.pad_token_id)
        counts = torch.tensor([item.target_count for item in items] or [0])
        return MicroBatch(tensors, counts, records)


@dataclass(frozen=True)
class MicroBatchLoader:
    source: BatchSource
    limit: MicroBatchLimit
    same_length: bool  # for models whose answer changes with padding
    mesh: Mesh
    has_decoder: bool = False  # which reads the labels as tokens of its own
    buckets: Buckets | None = None  # for a private run whose rounding is coarser than fp32
    dummy_inputs: DummyInputs | None = None  # with buckets, if the model can run on made-up inputs
    has_same_inputs: bool = False  # a choice was made for all records from the first one's names

    def __len__(self) -> int:
        return len(self.source.lengths)

    @property
    def device(self) -> torch.device:
        return self.mesh.ranks.device

    @property
    def lengths(self) -> NDArray[np.int32]:
        """[records, 1 or 2]: the tokens that the model reads."""
        return self.source.lengths[:, : 1 + self.has_decoder]

    def tokens_in(self, records: Sequence[int]) -> int:
        return int(self.lengths[list(records)].sum())

    def shares_of(self, records: Sequence[int]) -> list[list[int]]:
        """This rank's micro-batches. Over all ranks, they hold each of `records` once.

        Sharded ranks all get the same number, so some may be empty. With buckets there is one
        share, which `batches_of` divides.
        """
        ranks, ordered = self.mesh.ranks, longest_first(records, self.lengths)
        if self.buckets:
            return [ordered[ranks.rank :: ranks.world_size].tolist()]
        ours = self._cut(ordered[ranks.rank :: ranks.world_size])
        if self.mesh.shards is None:
            return ours
        most = max(
            len(self._cut(ordered[rank :: ranks.world_size])) for rank in range(ranks.world_size)
        )
        return ours + [[] for _ in range(most - len(ours))]

    def _cut(self, records: NDArray[np.int64]) -> list[list[int]]:
        """The fullest first, as the trace is compared with the loop on each new largest."""
        spans = split_micro_batches(self.lengths[records], self.limit, self.same_length)
        return sorted((records[span].tolist() for span in spans), key=len, reverse=True)

    def micro_batches(self, records: Sequence[int], seed: int = 0) -> Iterator[MicroBatch]:
        for share in self.shares_of(records):
            for batch in self.batches_of(share, seed):
                yield batch.on(self.device)

    def batches_of(self, share: Sequence[int], seed: int) -> Iterator[MicroBatch]:
        if self.buckets:
            batches = self._at_fixed_shapes(share, seed, self.buckets)
        else:
            batches = self.source.batches(share, self.same_length, seed)
        for batch in batches:
            if self.has_same_inputs and batch.tensors.keys() != self._inputs:
                raise PrivacyError(
                    f"Record {batch.records[0]} gives the model {', '.join(batch.tensors)}, but "
                    f"record 0 gives it {', '.join(self._inputs)}. Give every record the same "
                    "inputs, so that none decides how the others are computed."
                )
            yield batch

    @cached_property
    def _inputs(self) -> KeysView[str]:
        return self.dummy_batch().tensors.keys()

    def _at_fixed_shapes(
        self, records: Sequence[int], seed: int, buckets: Buckets
    ) -> Iterator[MicroBatch]:
        """A record's width and the number of rows beside it depend on that record alone."""
        waiting: dict[Hashable, list[MicroBatch]] = defaultdict(list)
        for record in records:
            (alone,) = self.source.batches([record], self.same_length, seed)
            padding = {} if self.same_length else self.source.padding(alone.tensors)
            tensors = padded(alone.tensors, padding, buckets.width)
            shapes = self._shapes_in_use(tensors, is_padded=bool(padding and buckets.limits[-1]))
            rows = buckets.rows(self.tokens_of(tensors), shapes, self.limit)
            key = form_of(tensors, {}), rows
            waiting[key].append(
                replace(alone, tensors=tensors, shape=FixedShape(rows, self.dummy_inputs))
            )
            if len(waiting[key]) == rows:
                yield joined_batches(waiting.pop(key), {})
        for rest in waiting.values():
            yield joined_batches(rest, {})

    def _shapes_in_use(self, example: Batch, is_padded: bool) -> int:
        if not is_padded:
            return _LENGTHS_IN_USE
        is_user = example["input_ids"].ndim > 2  # their numbers of records differ too
        return _BUCKETS_IN_USE * 2 ** (self.has_decoder + is_user)

    def tokens_of(self, example: Batch) -> int:
        """The tokens that the model reads, or about as many as its other inputs amount to."""
        if "input_ids" not in example:
            return max(sum(each.numel() for each in example.values()) // _VALUES_IN_A_TOKEN, 1)
        decoded = example["labels"].numel() if self.has_decoder and "labels" in example else 0
        return max(example["input_ids"].numel() + decoded, 1)

    def dummy_batch(self) -> MicroBatch:
        return next(self.source.batches([], self.same_length, 0)).on(self.device)


def joined_batches(batches: Sequence[MicroBatch], padding: Padding) -> MicroBatch:
    """One micro-batch from several of one form."""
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
    return value.to(device) if isinstance(value, Tensor) else value
