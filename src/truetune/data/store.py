"""Many items, held as a few flat arrays."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from truetune.data.layouts import Item


@dataclass(frozen=True, eq=False)
class Items:
    """Only `[index]` reads tokens, so everything else is quick for any number of items."""

    _tokens: NDArray[np.int32]  # each item's input ids, then its labels
    _starts: NDArray[np.int64]
    lengths: NDArray[np.int32]  # [items, 2]: of the input ids and the labels; 0 for a class id
    target_counts: NDArray[np.int32]
    highest_token: int
    fingerprint: str  # of the tokens, in their order

    @classmethod
    def of(cls, items: Iterable[Item]) -> "Items":
        tokens, starts, sizes, highest = array("i"), array("q"), array("i"), 0
        for item in items:
            is_class = isinstance(item.labels, int)
            labels = [item.labels] if isinstance(item.labels, int) else item.labels
            starts.append(len(tokens))
            tokens.extend(item.input_ids + labels)
            sizes.extend((len(item.input_ids), 0 if is_class else len(labels), item.target_count))
            highest = max(highest, *item.input_ids)
        digest = hashlib.sha256(sizes)
        digest.update(tokens)
        table = np.asarray(sizes).reshape(-1, 3)
        arrays = np.asarray(tokens), np.asarray(starts), table[:, :2], table[:, 2]
        return cls(*arrays, highest, digest.hexdigest()[:16])

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Item:
        inputs, labels = self.lengths[index].tolist()
        start = int(self._starts[index])
        tokens = self._tokens[start : start + inputs + max(labels, 1)].tolist()
        targets = tokens[inputs:] if labels else tokens[inputs]
        return Item(tokens[:inputs], targets, int(self.target_counts[index]))

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))
