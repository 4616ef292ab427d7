"""Precision, recall and F1 of each class. A share of nothing is None."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

ClassScores = dict[str, dict[str, float | None]]


def scores_of(counts: Iterable[tuple[str, int, int, int]]) -> ClassScores:
    """Takes each class's name, and how often it was predicted rightly, predicted, and true."""
    return {
        name: {
            "precision": right / found if found else None,
            "recall": right / expected if expected else None,
            "f1": 2 * right / (found + expected) if found + expected else None,
            "support": expected,
        }
        for name, right, found, expected in counts
    }


def scores_of_choices(predicted: Tensor, truth: Tensor, names: Sequence[str]) -> ClassScores:
    """Both hold the number of one class for each record."""
    groups = truth[predicted == truth], predicted, truth
    counts = (torch.bincount(each, minlength=len(names)).tolist() for each in groups)
    return scores_of(zip(names, *counts, strict=True))


def macro_f1(scores: ClassScores) -> float:
    """The mean over the classes that occur or are predicted."""
    defined = [f1 for each in scores.values() if (f1 := each["f1"]) is not None]
    return sum(defined) / max(len(defined), 1)
