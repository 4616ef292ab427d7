"""Sequence classification: the model chooses one class for a text."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.stats import rankdata
from torch import Tensor
from transformers import PreTrainedConfig

from truetune.backend.architectures import is_classifier
from truetune.data.example import TokenizedExample
from truetune.data.reading.columns import Kind
from truetune.data.reading.examples import Example, Examples
from truetune.data.tokenization.tokenize import Encoding
from truetune.tasks.base import Prediction, Result, Scores
from truetune.tasks.class_names import (
    ClassNumbers,
    Log,
    listed_names,
    name_classes,
    names_for,
    with_known_labels,
)
from truetune.tasks.class_scores import ClassScores, macro_f1, scores_of_choices
from truetune.tasks.sequence_head import SequenceHeadTask, labelled_texts

if TYPE_CHECKING:
    from truetune.evaluation.evaluator import Evaluator

_LOGITS_AT_ONCE = 1 << 20


class Classification(SequenceHeadTask):
    """An example's label is the number of its class."""

    name, title = "classification", "sequence classification"
    kinds, records_wanted = ("labelled",), "--text_column and --label_column"
    has_classes, weighs_classes, link = True, True, "softmax"
    validation_metrics = ("loss", "accuracy", "f1")

    def encode(self, records: Examples, encoding: Encoding) -> Iterator[TokenizedExample | None]:
        numbers = ClassNumbers(encoding.labels)
        return labelled_texts(records.items, encoding, lambda each: numbers(each.target, each))

    def dummy_example(self, ids: list[int], classes: int = 0) -> TokenizedExample:
        return TokenizedExample.of(ids, 0, 1)

    def canary(
        self, prompt: list[int], target: list[int], classes: int, draw: np.random.Generator
    ) -> TokenizedExample:
        return TokenizedExample.of(prompt + target, int(draw.integers(classes)), 1)

    def refusal(self, config: PreTrainedConfig, model: str, kind: Kind) -> str:
        return (
            f"{model} ({config.model_type}) has no classification head in transformers. Choose "
            "another model, or have it write the label: --prompt_column and --target_column."
        )

    def is_saved_in(self, config: PreTrainedConfig) -> bool:
        return is_classifier(config)

    def is_done_by(self, model: Any) -> bool:
        if not self.is_stock(model):
            return False
        config = model.config
        return len(config.id2label) > 1 and config.problem_type != "multi_label_classification"

    def configure(self, config: PreTrainedConfig, labels: Sequence[str] | None) -> None:
        name_classes(config, labels, "single_label_classification")

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="none")

    def weighted_losses(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, weights, reduction="none")

    def example_scores(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (self.predictions(logits) == targets).float()}

    def overall_scores(
        self, predictions: Tensor, targets: Tensor, labels: Sequence[str] | None
    ) -> dict[str, float]:
        return {"f1": _f1(self.class_scores(predictions, targets, labels))}

    def class_scores(
        self, predictions: Tensor, targets: Tensor, labels: Sequence[str] | None
    ) -> ClassScores:
        return scores_of_choices(predictions, targets, labels or ())

    def metrics(self, kind: Kind) -> tuple[str, ...]:
        return (*self.validation_metrics, "auc")

    def evaluate(self, evaluator: "Evaluator") -> Result:
        request, log, names = evaluator.request, evaluator.log, names_for(evaluator)
        records = request.sample(with_known_labels(request.examples.items, names, log))
        records = evaluator.usable(records, names)
        examples, outputs = evaluator.run(records, names, keeps_logits=True)
        logits, truth = outputs.pop("logits"), [example.labels for example in examples]
        predicted = self.predictions(logits).tolist()
        means = self.means(outputs, [1] * len(records))
        scores: Scores = {"records": len(records), **request.wanted(means)}
        by_class = self.class_scores(torch.tensor(predicted), torch.tensor(truth), names)
        if request.wants("f1"):
            scores |= f1_scores(by_class, log)
        if request.wants("auc"):
            scores["auc"] = auc(truth, logits, names, log)
        rows = [
            {
                "place": record.place,
                self.input_name: record.prompt,
                "label": record.target,
                "prediction": names[index],
                "probabilities": partial(_probabilities, names, row),
            }
            for record, index, row in zip(records, predicted, logits, strict=True)
        ]
        return scores | request.wanted_classes(by_class), rows

    def describe(self, label: Any, tokenizer: Any, labels: Sequence[str] | None) -> str:
        return (labels or ())[label]

    def blank_prediction(self, labels: Sequence[str] | None) -> Prediction:
        return {"prediction": "", "probabilities": dict.fromkeys(labels or (), 0.0)}

    def predict(
        self,
        logits: Tensor,
        record: Example,
        inputs: TokenizedExample,
        labels: Sequence[str] | None,
    ) -> Prediction:
        return {
            "prediction": self.describe(int(self.predictions(logits)), None, labels),
            "probabilities": _probabilities(labels or (), logits),
        }

    def answer(self, record: Example, predicted: Prediction) -> str:
        """The likeliest class and its probability."""
        return f"{predicted['prediction']}\t{max(predicted['probabilities'].values()):.3f}"


def _probabilities(names: Sequence[str], logits: Tensor) -> dict[str, float]:
    return dict(zip(names, logits.softmax(0).tolist(), strict=True))


def f1_scores(by_class: ClassScores, log: Log) -> Scores:
    """A class that is neither in the records nor predicted has no F1, and is not averaged."""
    if unseen := [name for name, scores in by_class.items() if scores["f1"] is None]:
        log(f"F1 leaves out what is neither in the records nor predicted: {listed_names(unseen)}.")
    positive = {"positive_class": list(by_class)[1]} if len(by_class) == 2 else {}
    return {"f1": _f1(by_class), **positive, "f1_macro": macro_f1(by_class)}


def _f1(by_class: ClassScores) -> float:
    """That of the second of two classes, and otherwise the macro average."""
    if len(by_class) == 2:
        return list(by_class.values())[1]["f1"] or 0.0
    return macro_f1(by_class)


def auc(truth: Sequence[int], logits: Tensor, names: Sequence[str], log: Log) -> float | None:
    """Each class against the rest, averaged over the classes that the records have."""
    present = set(truth)
    if len(present) < 2:
        log(f"AUC is undefined, as every record has the label {listed_names([names[truth[0]]])}.")
        return None
    if absent := [name for index, name in enumerate(names) if index not in present]:
        log(f"AUC leaves out what no record has: {listed_names(absent)}.")
    labels, log_odds = torch.tensor(truth), _LogOdds(logits)
    areas = [
        _area((labels == index).numpy(), log_odds.of_class(index).numpy())
        for index in sorted(present)
    ]
    return float(sum(areas) / len(areas))


def _area(is_positive: NDArray[np.bool_], scores: NDArray[np.float64]) -> float:
    """The Mann-Whitney statistic: how often a positive outranks a negative, with ties as halves."""
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    wins = rankdata(scores)[is_positive].sum() - positives * (positives + 1) / 2
    return float(wins / (positives * negatives))


class _LogOdds:
    """Log odds rank as probabilities do, but confident ones do not all round to 1 and tie.

    Each row is summed once. Its largest logit is kept out of the sum, which it would swamp.
    """

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self._largest = logits.amax(1).double()
        self._log_rest = torch.empty_like(self._largest)
        rows = max(1, _LOGITS_AT_ONCE // logits.size(1))
        for start in range(0, len(logits), rows):
            part = slice(start, start + rows)
            shifted = logits[part].double() - self._largest[part, None]
            shifted.scatter_(1, shifted.argmax(1, keepdim=True), -torch.inf)
            self._log_rest[part] = shifted.logsumexp(1)

    def of_class(self, index: int) -> Tensor:
        shifted = self._logits[:, index].double() - self._largest
        beaten = shifted - (self._log_rest.exp() - shifted.exp()).log1p()
        return torch.where(shifted == 0, -self._log_rest, beaten)


TASK = Classification()
