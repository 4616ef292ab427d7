"""One record as the model sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORE_INDEX = -100  # the label of a position that is not supervised
VALUES_IN_A_PATCH = 768  # 16 by 16 pixels in colour, which cost about as much as a token

_NARROWER = {np.dtype(np.int64): np.int32, np.dtype(np.float64): np.float32}


@dataclass(frozen=True, slots=True, eq=False)
class TokenizedExample:
    """Named arrays, which become one row of a batch's tensors. Numbers and lists are converted."""

    arrays: Mapping[str, Any]
    target_count: int  # of supervised predictions, after any shift
    truncated: bool = False
    user: int = 0

    def __post_init__(self) -> None:
        arrays = {name: _as_array(value) for name, value in self.arrays.items()}
        object.__setattr__(self, "arrays", arrays)

    @classmethod
    def of(
        cls, input_ids: list[int], labels: Any, target_count: int, truncated: bool = False
    ) -> "TokenizedExample":
        return cls({"input_ids": input_ids, "labels": labels}, target_count, truncated)

    @property
    def input_ids(self) -> list[Any]:
        return self.arrays["input_ids"].tolist()

    @property
    def labels(self) -> Any:
        """A number or a list."""
        return self.arrays["labels"].tolist()

    @property
    def lengths(self) -> tuple[int, int]:
        """Of the input ids and of the labels. Each is 0 where there is no such sequence."""
        labels = self.arrays["labels"]
        return np.size(self.arrays.get("input_ids", ())), labels.size if labels.ndim else 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TokenizedExample) and self._values() == other._values()

    def _values(self) -> tuple[object, ...]:
        arrays = {name: array.tolist() for name, array in self.arrays.items()}
        return arrays, self.target_count, self.truncated, self.user


def _as_array(value: Any) -> NDArray[Any]:
    array = np.asarray(value)
    return array.astype(_NARROWER.get(array.dtype, array.dtype), copy=False)
