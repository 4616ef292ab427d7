"""Multi-label classification: the model says of each label whether a text has it."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from truetune.backend.batch import Batch
from truetune.data.example import TokenizedExample
from truetune.data.reading.examples import Example, Examples
from truetune.data.tokenization.tokenize import Encoding
from truetune.tasks.base import Prediction, Result
from truetune.tasks.class_names import ClassNumbers, name_classes, names_for, note_other_labels
from truetune.tasks.class_scores import ClassScores, scores_of
from truetune.tasks.sequence_head import SequenceHeadTask, labelled_texts

if TYPE_CHECKING:
    from truetune.evaluation.evaluator import Evaluator


class MultiLabel(SequenceHeadTask):
    """An example's labels are a 0 or a 1 for each class."""

    name, title = "multi_label", "multi-label classification"
    kinds = ("multi_labelled",)
    records_wanted = "--text_column, and --label_column or --label_columns"
    has_classes, weighs_classes, link = True, True, "sigmoid"
    validation_metrics = ("loss", "accuracy", "f1", "f1_macro", "precision", "recall")

    def encode(self, records: Examples, encoding: Encoding) -> Iterator[TokenizedExample | None]:
        numbers, classes = ClassNumbers(encoding.labels), len(encoding.labels or ())

        def indicators(record: Example) -> Any:
            row = np.zeros(classes, np.uint8)
            row[[numbers(label, record) for label in record.all_labels if label]] = 1
            return row

        return labelled_texts(records.items, encoding, indicators)

    def dummy_example(self, ids: list[int], classes: int = 0) -> TokenizedExample:
        return TokenizedExample.of(ids, np.zeros(classes, np.uint8), 1)

    def canary(
        self, prompt: list[int], target: list[int], classes: int, draw: np.random.Generator
    ) -> TokenizedExample:
        return TokenizedExample.of(prompt + target, draw.integers(2, size=classes, dtype="u1"), 1)

    def configure(self, config: PreTrainedConfig, labels: Sequence[str] | None) -> None:
        name_classes(config, labels, "multi_label_classification")

    def targets(self, batch: Batch) -> Tensor:
        return batch["labels"].float()

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.weighted_losses(logits, targets, None)

    def weighted_losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
        """A label's weight is that of having it. Not having it weighs 1."""
        each = F.binary_cross_entropy_with_logits(
            logits, targets.to(logits), reduction="none", pos_weight=weights
        )
        return each.mean(1)

    def balanced_weights(
        self, counts: Sequence[float], units: float, least: float
    ) -> tuple[float, ...]:
        """Those that have a label weigh as much in all as those that do not."""
        return tuple(max(units - count, least) / count for count in counts)

    def predictions(self, logits: Tensor) -> Tensor:
        return logits > 0

    def overall_scores(
        self, predictions: Tensor, targets: Tensor, labels: Sequence[str] | None
    ) -> dict[str, float]:
        """The macro F1 leaves out a label that is neither in the records nor predicted."""
        truth = targets.bool()
        right, found, expected = (
            x.sum(0).double() for x in (predictions & truth, predictions, truth)
        )
        occurs = found + expected > 0
        return {
            "accuracy": float((predictions == truth).all(1).double().mean()),
            "f1": float(2 * right.sum() / (found + expected).sum().clamp(min=1)),
            "f1_macro": float((2 * right / (found + expected))[occurs].mean().nan_to_num(0)),
            "precision": float(right.sum() / found.sum().clamp(min=1)),
            "recall": float(right.sum() / expected.sum().clamp(min=1)),
        }

    def class_scores(
        self, predictions: Tensor, targets: Tensor, labels: Sequence[str] | None
    ) -> ClassScores:
        groups = predictions & targets.bool(), predictions, targets.bool()
        return scores_of(zip(labels or (), *(each.sum(0).tolist() for each in groups), strict=True))

    def blank_prediction(self, labels: Sequence[str] | None) -> Prediction:
        return {"prediction": [""], "probabilities": dict.fromkeys(labels or (), 0.0)}

    def predict(
        self,
        logits: Tensor,
        record: Example,
        inputs: TokenizedExample,
        labels: Sequence[str] | None,
    ) -> Prediction:
        """The labels whose probability is above a half, and the probability of every label."""
        return {
            "prediction": list(compress(labels or (), self.predictions(logits).tolist())),
            "probabilities": dict(zip(labels or (), logits.sigmoid().tolist(), strict=True)),
        }

    def answer(self, record: Example, predicted: Prediction) -> str:
        chances = predicted["probabilities"]
        return "\t".join(f"{label}\t{chances[label]:.3f}" for label in predicted["prediction"])

    def evaluate(self, evaluator: "Evaluator") -> Result:
        """A label that the model lacks counts as missed."""
        request, names = evaluator.request, names_for(evaluator, may_lack_labels=True)
        records, known = request.records(), set(names)
        others = note_other_labels(records, known, evaluator.log)
        scored = [each.with_labels_in(known) or each for each in records]
        examples, outputs = evaluator.run(scored, names, keeps_logits=True)
        logits, every = outputs.pop("logits"), [*names, *others]
        truth = torch.zeros(len(records), len(every), dtype=torch.bool)
        numbers = ClassNumbers(every)
        for row, record in zip(truth, records, strict=True):
            row[[numbers(label, record) for label in record.all_labels]] = True
        predicted = F.pad(self.predictions(logits), (0, len(others)))
        means = self.means(outputs, [1] * len(records)) | self.overall_scores(
            predicted, truth, every
        )
        rows = [
            {"place": record.place, "text": record.prompt, "labels": record.all_labels}
            | self.predict(row, record, example, names)
            for record, example, row in zip(records, examples, logits, strict=True)
        ]
        by_label = request.wanted_classes(self.class_scores(predicted, truth, every))
        return {"records": len(records), **request.wanted(means), **by_label}, rows

    def describe(self, label: Any, tokenizer: Any, labels: Sequence[str] | None) -> str:
        return ", ".join(compress(labels or (), label))


TASK = MultiLabel()
