"""Holds many examples in one block of bytes, which may be a mapped file."""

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

# Checkpoints store a hash of the arrays and of these rows, so neither may change its bytes.
_ROW = struct.Struct("=iiiQ8s")
_TABLE = np.dtype([("lengths", "i4", 2), ("targets", "i4"), ("user", "u8"), ("digest", "u8")])


def write_examples(
    examples: Iterable[TokenizedExample], write: Callable[[bytes], object]
) -> dict[str, Any]:
    """Writes the arrays, a row an example, and the shapes. Returns what `within` needs besides."""
    digest, table, shapes, highest = hashlib.sha256(), bytearray(), array("i"), 0
    schema: list[tuple[str, str, int]] = []
    for example in examples:
        arrays = example.arrays
        own = [(name, each.dtype.str, each.ndim) for name, each in arrays.items()]
        if own != (schema := schema or own):
            raise ValueError(f"one example has the arrays {own}, and an earlier one {schema}")
        data = b"".join(each.tobytes() for each in arrays.values())
        write(data)
        if "digest" in arrays:  # It stands for a file, wherever that is kept.
            data = arrays["digest"].tobytes() + arrays["labels"].tobytes()
        digest.update(data)
        own_digest = hashlib.blake2b(data, digest_size=8).digest()
        table += _ROW.pack(*example.lengths, example.target_count, example.user, own_digest)
        shapes.extend(size for each in arrays.values() for size in each.shape)
        if "input_ids" in arrays:
            highest = max(highest, int(arrays["input_ids"].max()))
    digest.update(table)
    write(bytes(table))
    write(shapes.tobytes())
    count, fingerprint = len(table) // _ROW.size, digest.hexdigest()[:16]
    return {"count": count, "schema": schema, "highest_token": highest, "fingerprint": fingerprint}


@dataclass(frozen=True, eq=False)
class TokenStore:
    """Only `[index]` reads an example's arrays, so all else is quick for any number of them."""

    _data: NDArray[np.uint8]
    _starts: NDArray[np.int64]  # of each example in the data
    _columns: list[tuple[str, str, NDArray[np.int32]]]  # each array's name, dtype and shapes
    _table: NDArray[Any]
    highest_token: int
    fingerprint: str  # of the examples, in their order

    @classmethod
    def of(cls, examples: Iterable[TokenizedExample]) -> "TokenStore":
        memory = io.BytesIO()
        facts = write_examples(examples, memory.write)
        return cls.within(memory.getvalue(), facts)

    @classmethod
    def within(cls, written: bytes | memoryview, facts: dict[str, Any]) -> "TokenStore":
        """Views what `write_examples` wrote. If that is a mapped file, the arrays stay on disk."""
        count, axes = facts["count"], sum(ndim for _, _, ndim in facts["schema"])
        end = len(written) - 4 * count * axes
        whole = np.frombuffer(written, np.uint8)
        table = whole[end - count * _ROW.size : end].view(_TABLE)
        shapes = whole[end:].view(np.int32).reshape(count, axes)
        columns, sizes = [], np.zeros(count, np.int64)
        for name, dtype, ndim in facts["schema"]:
            own, shapes = shapes[:, :ndim], shapes[:, ndim:]
            columns.append((name, dtype, own))
            sizes += own.prod(1, dtype=np.int64) * np.dtype(dtype).itemsize
        starts = np.cumsum(sizes) - sizes
        return cls(whole, starts, columns, table, facts["highest_token"], facts["fingerprint"])

    @property
    def lengths(self) -> NDArray[np.int32]:
        """[examples, 2]: each one's `TokenizedExample.lengths`."""
        return self._table["lengths"]

    @property
    def target_counts(self) -> NDArray[np.int32]:
        return self._table["targets"]

    @property
    def users(self) -> NDArray[np.uint64]:
        return self._table["user"]

    @property
    def repeats(self) -> NDArray[np.intp]:
        """How often each example that occurs more than once does so."""
        counts = np.unique(self._table["digest"], return_counts=True)[1]
        return counts[counts > 1]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> TokenizedExample:
        arrays, start = {}, int(self._starts[index])
        for name, dtype, shapes in self._columns:
            arrays[name] = np.ndarray(shapes[index].tolist(), dtype, self._data, start).copy()
            start += arrays[name].nbytes
        return TokenizedExample(arrays, int(self.target_counts[index]), user=int(self.users[index]))

    def __iter__(self) -> Iterator[TokenizedExample]:
        return map(self.__getitem__, range(len(self)))
