"""Records for a plan whose model came without its tokenizer: each as long as is allowed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from truetune.data.batches import Padding
from truetune.data.store import Items
from truetune.data.tokens import IGNORED, Item, Task
from truetune.gradients.batch import Batch
from truetune.training.feed import MicroBatch, Specimens, Tokens

_ANY_TOKEN = 3


@dataclass(frozen=True)
class Untokenised:
    one: Tokens
    count: int
    fingerprint = "unknown"
    makes_up_its_filler = True

    @classmethod
    def of(cls, count: int, length: int, task: Task) -> "Untokenised":
        return cls(Tokens(Items.of([_item(length, task)]), 0, _item(2, task)), count)

    @property
    def lengths(self) -> NDArray[np.int32]:
        return np.broadcast_to(self.one.lengths, (self.count, 2))

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        yield replace(self.one.batch_of([0] * len(records)), records=records)

    def specimens(self, records: Sequence[int]) -> Specimens:
        return self.one.specimens([0] * len(records))

    def padding(self, batch: Batch) -> Padding:
        return self.one.padding(batch)


def _item(length: int, task: Task) -> Item:
    ids = [_ANY_TOKEN] * length
    if task == "classification":
        return Item(ids, 0, 1)
    labels = [IGNORED, *ids[1:]] if task == "causal_lm" else ids
    return Item(ids, labels, length - labels.count(IGNORED))
