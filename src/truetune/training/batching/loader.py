"""Divides a step's records among the ranks, and serves this rank's as micro-batches."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, KeysView, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from truetune.backend.batch import Batch, FixedShape
from truetune.data.batching.collate import (
    Buckets,
    MicroBatchLimit,
    form_of,
    longest_first,
    padded,
    split_micro_batches,
)
from truetune.data.example import VALUES_IN_A_PATCH
from truetune.distributed.mesh import Mesh
from truetune.errors import PrivacyError
from truetune.models.dummy_inputs import DummyInputs
from truetune.training.batching.source import BatchSource, MicroBatch, joined_batches

# A step's records are spread over about this many shapes.
_BUCKETS_IN_USE, _LENGTHS_IN_USE = 4, 16


@dataclass(frozen=True)
class MicroBatchLoader:
    source: BatchSource
    limit: MicroBatchLimit
    same_length: bool  # for models whose answer changes with padding
    mesh: Mesh
    has_decoder: bool = False  # which reads the labels as tokens of its own
    buckets: Buckets | None = None  # for a private run on a GPU, or coarser than fp32
    dummy_inputs: DummyInputs | None = None  # with buckets, if the model can run on dummy inputs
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
        """Returns this rank's micro-batches. Over all ranks, they hold each of `records` once.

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
        """The fullest comes first, as the trace is verified on each new largest micro-batch."""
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
            shape = FixedShape(rows, self.dummy_inputs, buckets.is_binding)
            waiting[key].append(replace(alone, tensors=tensors, shape=shape))
            if len(waiting[key]) == rows:
                yield joined_batches(waiting.pop(key), {})
        for rest in waiting.values():
            yield joined_batches(rest, {})

    def _shapes_in_use(self, example: Batch, is_padded: bool) -> int:
        if "pixel_values" in example and "input_ids" not in example:  # Images have one size.
            return _BUCKETS_IN_USE if example["pixel_values"].ndim > 4 else 1
        if not is_padded:
            return _LENGTHS_IN_USE
        is_user = example["input_ids"].ndim > 2  # their numbers of records differ too
        return _BUCKETS_IN_USE * 2 ** (self.has_decoder + is_user)

    def tokens_of(self, example: Batch) -> int:
        """Counts the tokens that the model reads, or estimates them from its other inputs."""
        if "input_ids" not in example:
            return max(sum(each.numel() for each in example.values()) // VALUES_IN_A_PATCH, 1)
        decoded = example["labels"].numel() if self.has_decoder and "labels" in example else 0
        return max(example["input_ids"].numel() + decoded, 1)

    def dummy_batch(self) -> MicroBatch:
        return next(self.source.batches([], self.same_length, 0)).on(self.device)
