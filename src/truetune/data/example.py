"""One record as the model sees it."""

from dataclasses import dataclass

IGNORE_INDEX = -100  # the label of a position that is not supervised


@dataclass(frozen=True, slots=True)
class TokenizedExample:
    """One record as the model sees it.

    Causal labels are aligned with `input_ids`, unshifted; a classifier's label is a class id.
    `target_count` is the number of supervised predictions, after any shift.
    """

    input_ids: list[int]
    labels: list[int] | int
    target_count: int
    truncated: bool = False
    user: int = 0
