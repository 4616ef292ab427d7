"""Many items, held as a few flat arrays."""

import hashlib
import io
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.data.example import TokenizedExample

_TOKENS_AT_A_TIME = 1 << 18
_ROW = struct.Struct("=iiiQ8s")
_TABLE = np.dtype([("lengths", "i4", 2), ("targets", "i4"), ("user", "u8"), ("digest", "u8")])


def write_items(
    items: Iterable[TokenizedExample], write: Callable[[bytes], object]
) -> dict[str, Any]:
    """Writes the tokens, then a row an item. Returns what `Items.within` needs besides."""
    digest, tokens, table, highest = hashlib.sha256(), array("i"), bytearray(), 0

    def flush(numbers: "array[int] | bytearray") -> None:
        digest.update(numbers)
        write(bytes(numbers))
        del numbers[:]

    for item in items:
        is_class = isinstance(item.labels, int)
        labels = [item.labels] if isinstance(item.labels, int) else item.labels
        tokens += (own := array("i", item.input_ids + labels))
        sizes = len(item.input_ids), 0 if is_class else len(labels), item.target_count
        table += _ROW.pack(*sizes, item.user, hashlib.blake2b(own, digest_size=8).digest())
        highest = max(highest, *item.input_ids)
        if len(tokens) >= _TOKENS_AT_A_TIME:
            flush(tokens)
    count = len(table) // _ROW.size
    flush(tokens)
    flush(table)
    return {"count": count, "highest_token": highest, "fingerprint": digest.hexdigest()[:16]}


@dataclass(frozen=True, eq=False)
class TokenStore:
    """Only `[index]` reads tokens, so everything else is quick for any number of items."""

    _tokens: NDArray[np.int32]  # each item's input ids, then its labels
    _starts: NDArray[np.int64]
    lengths: NDArray[np.int32]  # [items, 2]: of the input ids and the labels; 0 for a class id
    target_counts: NDArray[np.int32]
    users: NDArray[np.uint64]
    _digests: NDArray[np.uint64]  # of each item's tokens
    highest_token: int
    fingerprint: str  # of the tokens, in their order

    @classmethod
    def of(cls, items: Iterable[TokenizedExample]) -> "TokenStore":
        memory = io.BytesIO()
        facts = write_items(items, memory.write)
        return cls.within(memory.getvalue(), facts)

    @classmethod
    def within(cls, written: bytes | memoryview, facts: dict[str, Any]) -> "TokenStore":
        """Views of what `write_items` wrote. If that is a mapped file, its tokens stay on disk."""
        whole = np.frombuffer(written, np.uint8)
        end = len(whole) - _ROW.size * facts["count"]
        tokens, table = whole[:end].view(np.int32), whole[end:].view(_TABLE)
        sizes = np.maximum(table["lengths"], 1).sum(1, dtype=np.int64)
        columns = table["lengths"], table["targets"], table["user"], table["digest"]
        arrays = tokens, np.cumsum(sizes) - sizes, *columns
        return cls(*arrays, facts["highest_token"], facts["fingerprint"])

    @property
    def repeats(self) -> NDArray[np.intp]:
        """How often each item that occurs more than once does so."""
        counts = np.unique(self._digests, return_counts=True)[1]
        return counts[counts > 1]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> TokenizedExample:
        inputs, labels = self.lengths[index].tolist()
        start = int(self._starts[index])
        tokens = self._tokens[start : start + inputs + max(labels, 1)].tolist()
        targets = tokens[inputs:] if labels else tokens[inputs]
        count, user = int(self.target_counts[index]), int(self.users[index])
        return TokenizedExample(tokens[:inputs], targets, count, user=user)

    def __iter__(self) -> Iterator[TokenizedExample]:
        return map(self.__getitem__, range(len(self)))
