"""Many items, held as a few flat arrays."""

import hashlib
import io
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.data.layouts import Item

_TOKENS_AT_A_TIME = 1 << 18


def write_items(items: Iterable[Item], write: Callable[[bytes], object]) -> dict[str, Any]:
    """Writes the tokens, then three sizes an item. Returns what `Items.within` needs besides."""
    digest, tokens, sizes, highest = hashlib.sha256(), array("i"), array("i"), 0

    def flush(numbers: "array[int]") -> None:
        digest.update(numbers)
        write(numbers.tobytes())
        del numbers[:]

    for item in items:
        is_class = isinstance(item.labels, int)
        labels = [item.labels] if isinstance(item.labels, int) else item.labels
        tokens.fromlist(item.input_ids + labels)
        sizes.extend((len(item.input_ids), 0 if is_class else len(labels), item.target_count))
        highest = max(highest, *item.input_ids)
        if len(tokens) >= _TOKENS_AT_A_TIME:
            flush(tokens)
    count = len(sizes) // 3
    flush(tokens)
    flush(sizes)
    return {"count": count, "highest_token": highest, "fingerprint": digest.hexdigest()[:16]}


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
        memory = io.BytesIO()
        facts = write_items(items, memory.write)
        return cls.within(memory.getvalue(), facts)

    @classmethod
    def within(cls, written: bytes | memoryview, facts: dict[str, Any]) -> "Items":
        """Views of what `write_items` wrote. If that is a mapped file, its tokens stay on disk."""
        numbers = np.frombuffer(written, np.int32)
        end = len(numbers) - 3 * facts["count"]
        table = numbers[end:].reshape(-1, 3)
        sizes = table[:, 0].astype(np.int64) + np.maximum(table[:, 1], 1)
        arrays = numbers[:end], np.cumsum(sizes) - sizes, table[:, :2], table[:, 2]
        return cls(*arrays, facts["highest_token"], facts["fingerprint"])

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
