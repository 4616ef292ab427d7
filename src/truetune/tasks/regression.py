"""Regression: the model predicts a number for a text."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.stats import rankdata
from torch import Tensor
from transformers import PreTrainedConfig

from truetune.data.example import TokenizedExample
from truetune.data.reading.examples import Examples
from truetune.data.tokenization.tokenize import Encoding
from truetune.tasks.base import Result
from truetune.tasks.sequence_head import SequenceHeadTask, labelled_texts

if TYPE_CHECKING:
    from truetune.evaluation.evaluator import Evaluator


class Regression(SequenceHeadTask):
    """An example's label is its record's number, which no statistic of the others may scale."""

    name, title = "regression", "regression"
    kinds, records_wanted = ("scored",), "--text_column, and a --label_column of numbers"
    link = "identity"
    validation_metrics = ("loss", "mse", "mae", "r2", "pearson", "spearman")

    def encode(self, records: Examples, encoding: Encoding) -> Iterator[TokenizedExample | None]:
        return labelled_texts(records.items, encoding, lambda record: float(record.target))

    def dummy_example(self, ids: list[int], classes: int = 0) -> TokenizedExample:
        return TokenizedExample.of(ids, 0.0, 1)

    def canary(
        self, prompt: list[int], target: list[int], classes: int, draw: np.random.Generator
    ) -> TokenizedExample:
        return TokenizedExample.of(prompt + target, draw.normal(), 1)

    def is_saved_in(self, config: PreTrainedConfig) -> bool:
        return super().is_saved_in(config) and config.num_labels == 1

    def configure(self, config: PreTrainedConfig, labels: Sequence[str] | None) -> None:
        config.num_labels, config.problem_type = 1, "regression"

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (self.predictions(logits) - targets).square()

    def predictions(self, logits: Tensor) -> Tensor:
        return logits[..., 0]

    def overall_scores(
        self, predictions: Tensor, targets: Tensor, labels: Sequence[str] | None
    ) -> dict[str, float]:
        ours, truth = predictions.double().numpy(), targets.double().numpy()
        mse = float(np.square(ours - truth).mean())
        return {
            "mse": mse,
            "mae": float(np.abs(ours - truth).mean()),
            "r2": 1 - mse / float(truth.var()) if np.ptp(truth) else math.nan,
            "pearson": _correlation(ours, truth),
            "spearman": _correlation(rankdata(ours), rankdata(truth)),
        }

    def evaluate(self, evaluator: "Evaluator") -> Result:
        """The rows give each label without the digits that fp32 adds to it."""
        scores, rows = super().evaluate(evaluator)
        return scores, [{**row, "label": float(f"{row['label']:.7g}")} for row in rows]

    def describe(self, label: Any, tokenizer: Any, labels: Sequence[str] | None) -> str:
        return f"{label:.7g}"


def _correlation(first: Any, second: Any) -> float:
    varies = 0 < np.ptp(first) < math.inf and np.ptp(second) > 0
    return float(np.corrcoef(first, second)[0, 1]) if varies else math.nan


TASK = Regression()
