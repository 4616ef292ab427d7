"""Token classification: the model chooses a tag for each word."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch.nn.functional as F
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor, nn
from transformers import PreTrainedConfig

from truetune.backend.architectures import unwrapped
from truetune.backend.batch import Batch
from truetune.data.batching.collate import Padding
from truetune.data.example import IGNORE_INDEX, TokenizedExample
from truetune.data.reading.examples import Example, Examples
from truetune.data.tokenization.tokenize import Encoding, chunks
from truetune.data.tokenization.words import WordFormat, WordTokens
from truetune.tasks.base import CLOSE, OPEN, Prediction, Result, Scores, Task, model_inputs
from truetune.tasks.class_names import ClassNumbers, name_classes, names_for, note_other_labels
from truetune.tasks.class_scores import ClassScores
from truetune.tasks.entities import Tags, entity_scores, has_prefix, scores_by_type
from truetune.tasks.text_generation import mean_over_targets

if TYPE_CHECKING:
    from truetune.evaluation.evaluator import Evaluator


class TokenClassification(Task):
    """An example's labels run along its tokens. Only a word's first token has its tag."""

    name, title = "token_classification", "token classification"
    auto_class = "AutoModelForTokenClassification"
    model_mapping = "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING"
    peft_type = "TOKEN_CLS"
    kinds, records_wanted = ("tagged",), "lists of words and tags, in the columns tokens and tags"
    has_classes, weighs_classes, link = True, True, "softmax"
    validation_metrics = ("loss", "accuracy", "f1", "precision", "recall")

    def encode(self, records: Examples, encoding: Encoding) -> Iterator[TokenizedExample | None]:
        words = WordFormat(encoding.tokenizer, encoding.max_length)
        numbers = ClassNumbers(encoding.labels)
        for chunk in chunks(records.items):
            for record, tokens in zip(chunk, words.tokens([r.words for r in chunk]), strict=True):
                tags = [numbers(tag, record) if tag else IGNORE_INDEX for tag in record.all_labels]
                yield _example(tokens, tags)

    def inputs_of(
        self, records: Sequence[Example], encoding: Encoding
    ) -> list[TokenizedExample | None]:
        """The labels mark where each word starts."""
        words = WordFormat(encoding.tokenizer, encoding.max_length)
        sentences = words.tokens([record.words for record in records])
        return [_example(tokens, [0] * len(tokens.starts)) for tokens in sentences]

    def dummy_example(self, ids: list[int], classes: int = 0) -> TokenizedExample:
        return TokenizedExample.of(ids, [0] * len(ids), len(ids))

    def canary(
        self, prompt: list[int], target: list[int], classes: int, draw: np.random.Generator
    ) -> TokenizedExample:
        ids = prompt + target
        return TokenizedExample.of(ids, draw.integers(classes, size=len(ids)), len(ids))

    def padding(self, pad_token_id: int) -> Padding:
        return {**super().padding(pad_token_id), "labels": IGNORE_INDEX}

    def tokenizer_options(self, tokenizer: Any) -> dict[str, Any]:
        """The saved tokenizer then gives training's tokens for a text and for a list of words."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        splitter = getattr(backend, "pre_tokenizer", None)
        lacks_space = isinstance(splitter, ByteLevel) and not splitter.add_prefix_space
        return {"add_prefix_space": True} if lacks_space else {}

    def configure(self, config: PreTrainedConfig, labels: Sequence[str] | None) -> None:
        name_classes(config, labels, problem_type=None)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """[examples, positions, tags]."""
        takes_cache = "use_cache" in inspect.signature(unwrapped(model).forward).parameters
        return model(**model_inputs(batch), **({"use_cache": False} if takes_cache else {})).logits

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.weighted_losses(logits, targets, None)

    def weighted_losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
        each = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), weights, reduction="none")
        return mean_over_targets(each.view(targets.shape), targets)

    def example_scores(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        is_right = (self.predictions(logits) == targets).float()
        return {"accuracy": mean_over_targets(is_right, targets)}

    def overall_scores(
        self, predictions: Tensor, targets: Tensor, labels: Sequence[str] | None
    ) -> dict[str, float]:
        """These cover only the words that have a target. `evaluate` covers every word."""
        return entity_scores(*_named_tags(predictions, targets, labels))

    def class_scores(
        self, predictions: Tensor, targets: Tensor, labels: Sequence[str] | None
    ) -> ClassScores:
        return scores_by_type(*_named_tags(predictions, targets, labels))

    def blank_prediction(self, labels: Sequence[str] | None) -> Prediction:
        return {"prediction": [""], "probabilities": [0.0]}

    def predict(
        self,
        logits: Tensor,
        record: Example,
        inputs: TokenizedExample,
        labels: Sequence[str] | None,
    ) -> Prediction:
        """Each word's tag and the probability of that tag. A word that was cut off has None."""
        starts = np.flatnonzero(inputs.arrays["labels"] != IGNORE_INDEX)
        chances, tags = logits[starts.tolist()].softmax(-1).max(-1)
        lost = [None] * (len(record.words) - len(starts))
        return {
            "prediction": [*((labels or ())[tag] for tag in tags.tolist()), *lost],
            "probabilities": [*chances.tolist(), *lost],
        }

    def answer(self, record: Example, predicted: Prediction) -> str:
        pairs = zip(record.words, predicted["prediction"], strict=True)
        return " ".join(f"{word}/{tag}" for word, tag in pairs if tag is not None)

    def evaluate(self, evaluator: "Evaluator") -> Result:
        """A word that was cut off, or whose tag the model lacks, counts as missed."""
        request, names = evaluator.request, names_for(evaluator, may_lack_labels=True)
        records, known = request.records(), set(names)
        note_other_labels(records, known, evaluator.log)
        if not any(map(has_prefix, names)):
            evaluator.log("No tag has a prefix such as B-, so each word but O is one entity.")
        scored = [each.with_labels_in(known) or each for each in records]
        examples, outputs = evaluator.run(scored, names, keeps_logits=True)
        inputs, rows = self.inputs_of(records, replace(evaluator.encoding, labels=names)), []
        for record, own, logits in zip(records, inputs, outputs["logits"], strict=True):
            assert own is not None
            given = {"place": record.place, "words": record.words, "tags": record.all_labels}
            rows.append(
                given | {"prediction": self.predict(logits, record, own, names)["prediction"]}
            )
        truth: list[Any] = [row["tags"] for row in rows]
        predicted: list[Any] = [row["prediction"] for row in rows]
        are_right = [
            a == b
            for pair in zip(truth, predicted, strict=True)
            for a, b in zip(*pair, strict=True)
        ]
        counts = np.array([example.target_count for example in examples])
        means = {
            "loss": float(outputs["loss"].numpy() @ counts / max(counts.sum(), 1)),
            "accuracy": sum(are_right) / len(are_right),
            **entity_scores(truth, predicted),
        }
        scores: Scores = {"records": len(records), "words": len(are_right)}
        by_type = request.wanted_classes(scores_by_type(truth, predicted))
        return {**scores, **request.wanted(means), **by_type}, rows

    def describe(self, label: Any, tokenizer: Any, labels: Sequence[str] | None) -> str:
        return " ".join((labels or ())[tag] for tag in label if tag != IGNORE_INDEX)

    def preview(
        self, example: TokenizedExample, decode: Callable[[list[int]], str], labels: Any
    ) -> list[str]:
        tags = self.describe(example.labels, None, labels)
        return [decode(example.input_ids), f"tags: {OPEN}{tags}{CLOSE}"]


def _named_tags(
    predictions: Tensor, targets: Tensor, labels: Sequence[str] | None
) -> tuple[list[Tags], list[Tags]]:
    """The true and the predicted tags of the words that have a target."""
    names, are_words = np.array(labels), targets != IGNORE_INDEX
    truth, predicted = (
        [names[row[kept].numpy()].tolist() for row, kept in zip(tags, are_words, strict=True)]
        for tags in (targets, predictions)
    )
    return truth, predicted


def _example(tokens: WordTokens, tags: Sequence[int]) -> TokenizedExample:
    labels = np.full(len(tokens.input_ids), IGNORE_INDEX)
    labels[tokens.starts] = tags[: len(tokens.starts)]
    count = int((labels != IGNORE_INDEX).sum())
    return TokenizedExample.of(tokens.input_ids, labels, count, tokens.truncated)


TASK = TokenClassification()
