"""Sequence classification: the model chooses one class for a text."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from truetune.backend.architectures import is_classifier
from truetune.data.example import TokenizedExample
from truetune.data.reading.columns import Kind
from truetune.data.reading.examples import Examples
from truetune.data.reading.records import quoted
from truetune.data.tokenization.formats import EncoderFormat, plain_ids
from truetune.data.tokenization.tokenize import Encoding, chunks
from truetune.errors import InputError
from truetune.tasks.base import Result, Scores
from truetune.tasks.metrics.classification import (
    auc,
    class_names,
    f1_scores,
    with_known_labels,
)
from truetune.tasks.sequence_head import SequenceHeadTask

if TYPE_CHECKING:
    from truetune.evaluation.evaluator import Evaluator


class Classification(SequenceHeadTask):
    """An example's label is the number of its class."""

    name, title = "classification", "sequence classification"
    kinds, records_wanted = ("labelled",), "--text_column and --label_column"
    has_classes = True
    validation_metrics = ("loss", "accuracy")

    def encode(self, records: Examples, encoding: Encoding) -> Iterator[TokenizedExample | None]:
        encoder, labels = EncoderFormat(encoding.tokenizer, encoding.max_length), encoding.labels
        assert labels is not None
        classes = {name: index for index, name in enumerate(labels)}
        for chunk in chunks(records.items):
            texts = plain_ids(encoding.tokenizer, [record.prompt for record in chunk])
            for record, text in zip(chunk, texts, strict=True):
                if record.target not in classes:
                    raise InputError(
                        f"{record.place}: the label {quoted(record.target)} is not one of "
                        f"{', '.join(map(quoted, labels[:30]))}. Correct it, or remove the record."
                    )
                yield encoder.example(text, classes[record.target])

    def dummy_example(self, ids: list[int]) -> TokenizedExample:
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
        if labels is not None:
            config.id2label = dict(enumerate(labels))
            config.label2id = {label: index for index, label in enumerate(labels)}
            config.problem_type = "single_label_classification"

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="none")

    def example_scores(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (self.predictions(logits) == targets).float()}

    def metrics(self, kind: Kind) -> tuple[str, ...]:
        return (*self.validation_metrics, "f1", "auc")

    def evaluate(self, evaluator: "Evaluator") -> Result:
        request, log = evaluator.request, evaluator.log
        names = class_names(
            evaluator.saved.model.config,
            request.examples.items,
            request.settings.labels,
            request.settings.model_name_or_path,
            may_lack_labels=evaluator.was_trained_privately,
        )
        records = request.sample(with_known_labels(request.examples.items, names, log))
        examples, outputs = evaluator.run(records, names, keeps_logits=True)
        logits, truth = outputs.pop("logits"), [example.labels for example in examples]
        predicted = self.predictions(logits).tolist()
        means = self.means(outputs, [1] * len(records))
        scores: Scores = {"records": len(records), **request.wanted(means)}
        if request.wants("f1"):
            scores |= f1_scores(truth, predicted, names, log)
        if request.wants("auc"):
            scores["auc"] = auc(truth, logits, names, log)
        rows = [
            {
                "place": record.place,
                "text": record.prompt,
                "label": record.target,
                "prediction": names[index],
                "probabilities": partial(_probabilities, names, row),
            }
            for record, index, row in zip(records, predicted, logits, strict=True)
        ]
        return scores, rows

    def describe(self, label: Any, tokenizer: Any, labels: Sequence[str] | None) -> str:
        return (labels or ())[label]

    def answer(self, logits: Tensor, labels: Sequence[str] | None) -> str:
        """The likeliest class and its probability."""
        probability, index = logits[0].softmax(0).max(0)
        return f"{self.describe(int(index), None, labels)}\t{float(probability):.3f}"


def _probabilities(names: Sequence[str], logits: Tensor) -> dict[str, float]:
    return dict(zip(names, logits.softmax(0).tolist(), strict=True))


TASK = Classification()
