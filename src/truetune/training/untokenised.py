"""Records for a plan whose model came without its tokenizer: each as long as is allowed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from truetune.data.store import Items
from truetune.data.tokens import IGNORED, Item, Task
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
        return self.one.batches([0] * len(records), same_length, seed)

    def specimens(self, records: Sequence[int]) -> Specimens:
        return self.one.specimens([0] * len(records))


def _item(length: int, task: Task) -> Item:
    ids = [_ANY_TOKEN] * length
    if task == "classification":
        return Item(ids, 0, 1)
    labels = [IGNORED, *ids[1:]] if task == "causal_lm" else ids
    return Item(ids, labels, length - labels.count(IGNORED))
