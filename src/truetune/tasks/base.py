"""The interface of a task. No code outside a task's file asks which task it has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from truetune.backend.architectures import auto_map_of, other_task
from truetune.backend.batch import Batch
from truetune.data.batching.collate import Padding, Tensors, collate
from truetune.data.example import TokenizedExample
from truetune.data.reading.columns import LABEL_KINDS, Columns, Kind
from truetune.data.reading.examples import Example, Examples
from truetune.data.tokenization.formats import EncoderFormat, plain_ids
from truetune.data.tokenization.token_store import TokenStore
from truetune.data.tokenization.tokenize import Encoding
from truetune.errors import InputError
from truetune.tasks.class_scores import ClassScores

if TYPE_CHECKING:
    from truetune.evaluation.evaluator import Evaluator

Scores = dict[str, float | str | ClassScores | None]  # None where a score is undefined
Result = tuple[Scores, Sequence[Mapping[str, Any]]]  # with the rows of --predictions_file
Prediction = dict[str, Any]  # "prediction" and any "probabilities", as JSON could hold them

# Beside labels, all that a batch may hold for a task to compute its loss.
INPUTS = ("input_ids", "attention_mask", "token_type_ids", "decoder_input_ids")
OPEN, CLOSE = "[[", "]]"  # A preview puts these around what is learnt.

_KIND_NAMES = {
    "text": "plain text",
    "chat": "conversations",
    "pairs": "pairs",
    "labelled": "labelled text",
    "multi_labelled": "text with lists of labels",
    "scored": "text with numbers",
    "tagged": "tagged words",
    "images": "labelled images",
    "table": "a table",
    "preferences": "preferences",
    "chat_preferences": "preferences between turns",
}


class Task(ABC):
    """A task holds no state. Its defaults suit a model that gives one output for a text.

    A private run relies on two things. `encode` makes each example from its own record and from
    public values alone. `logits` and `losses` give each row of a batch what it would get alone.
    """

    name: ClassVar[str]  # as truetune.json stores it
    title: ClassVar[str]  # in words; for a head on an encoder, as `other_task` words it
    auto_class: ClassVar[str]  # of transformers, with the name of its table of configs
    model_mapping: ClassVar[str]
    peft_type: ClassVar[str | None]

    columns: tuple[str, ...] = ()  # in lower case, if it reads a kind of records of its own
    has_classes = False  # which --labels declares, or a census finds
    weighs_classes = False  # It has `weighted_losses`, and so takes --class_weights.
    reads_images = False  # Its model has an `ImageEncoder` in place of a tokenizer.
    input_name = "text"  # in a file of predictions
    # From logits to predictions, if `losses` is the usual loss for that. A private head needs it.
    link: Literal["softmax", "sigmoid", "identity"] | None = None
    pools = False  # Its head reads one summary of the text.
    generates = False  # It writes text, and so it has no new head to train.
    is_causal = False  # What it writes continues the prompt.
    needs_reference = False  # Its loss compares the model with the one that it started as.
    has_decoder = False  # which reads the labels as tokens of its own
    learning_rate, private_learning_rate = 5e-5, 5e-4  # for all the weights of a small model
    learning_rate_share = 1.0  # of every default rate but that of private LoRA
    time_on_a_cpu = 1.0  # for its default length, as a multiple of the usual
    validation_metrics: tuple[str, ...] = ("loss",)  # from `summarise` and `overall_scores`

    # Records and examples

    @property
    def kinds(self) -> tuple[Kind, ...]:
        """The kinds of records that it reads, the usual one first."""
        return (Columns(task_columns=self.columns).kind,)

    @property
    def label_kind(self) -> Kind | None:
        """How it has a text column and a label column read, if it reads such a pair."""
        return self.kinds[0] if self.kinds[0] in LABEL_KINDS else None

    @property
    def records_wanted(self) -> str:
        """Completes "Give ...", for a user whose records are of another kind."""
        return f"the columns {' and '.join(self.columns)}"

    def require_kind(self, records: Examples, model: str) -> None:
        if records.kind not in self.kinds:
            raise InputError(
                f"{records.source} holds {kind_name(records.kind)}, which does not suit {model}. "
                f"Give {self.records_wanted}."
            )

    @abstractmethod
    def encode(self, records: Examples, encoding: Encoding) -> Iterator[TokenizedExample | None]:
        """Yields an example for each record in order, or None if the record has no target."""

    def inputs_of(
        self, records: Sequence[Example], encoding: Encoding
    ) -> list[TokenizedExample | None]:
        """Examples for `predict`, with stand-ins for labels. None where a record has no tokens.

        It reads no label, and raises BadRecordError for an input that cannot be used.
        """
        encoder = EncoderFormat(encoding.tokenizer, encoding.max_length)
        texts = plain_ids(encoding.tokenizer, [record.prompt for record in records])
        return [encoder.example(text, 0) for text in texts]

    def encode_prompt(self, prompt: str, encoding: Encoding, kind: Kind) -> list[int]:
        """The ids that training on this kind of records gives the model before the target."""
        encoder = EncoderFormat(encoding.tokenizer, encoding.max_length)
        return encoder.input_ids(plain_ids(encoding.tokenizer, [prompt])[0])

    def encode_input(self, record: Example, encoding: Encoding, kind: Kind) -> list[int]:
        """`encode_prompt` for a record with no target. It may raise BadRecordError."""
        return self.encode_prompt(record.prompt, encoding, kind)

    @abstractmethod
    def dummy_example(self, ids: list[int], classes: int = 0) -> TokenizedExample:
        """A valid example that is made from these tokens and from no record."""

    def canary(
        self, prompt: list[int], target: list[int], classes: int, draw: np.random.Generator
    ) -> TokenizedExample:
        """An example of random tokens, for an audit."""
        return self.dummy_example(prompt + target, classes)

    def shortened(self, example: TokenizedExample, most: int) -> TokenizedExample:
        """A valid example of at most `most` tokens, for a quick check. The last token stays."""
        arrays = dict(example.arrays)
        for name in arrays.keys() & self.padding(0).keys():
            arrays[name] = np.concatenate([arrays[name][:-1][: most - 1], arrays[name][-1:]])
        return TokenizedExample(arrays, example.target_count)

    def padding(self, pad_token_id: int) -> Padding:
        """The arrays that run along the tokens, and the value that pads each."""
        return {"input_ids": pad_token_id, "attention_mask": 0}

    def collate(self, examples: Sequence[TokenizedExample], pad_token_id: int) -> Tensors:
        return collate(examples, self.padding(pad_token_id))

    def batch_of(self, examples: Sequence[TokenizedExample], tokenizer: Any) -> Tensors:
        """Collates examples, after reading whatever they only refer to."""
        return self.collate(examples, pad_id_of(tokenizer))

    def lengths(self, items: TokenStore, tokenizer: Any) -> NDArray[np.int32]:
        """[examples, 2]: the tokens of the inputs and of the labels, by which passes are sized."""
        return items.lengths

    # The model

    def suits(self, config: PreTrainedConfig) -> bool:
        """Whether a model with this config can be trained for the task."""
        return type(config) in self.model_classes or self.auto_class in auto_map_of(config)

    def refusal(self, config: PreTrainedConfig, model: str, kind: Kind) -> str:
        """Tells the user why the model does not suit records of this kind."""
        return f"{model} ({config.model_type}) has no {self.auto_class}. Choose another model."

    def is_saved_in(self, config: PreTrainedConfig) -> bool:
        """Whether a model that was saved with this config was built for the task."""
        return other_task(config) == self.title

    def foreign_head(self, config: PreTrainedConfig, architecture: str | None = None) -> str | None:
        """What a model's head is for, in words, if that is plainly not this task."""
        head = other_task(config, architecture)
        return None if head == self.title else head

    def is_done_by(self, model: Any) -> bool:
        """Whether `Trainer` takes a script's model for this task, and stores the task with it."""
        return False

    def is_stock(self, model: Any) -> bool:
        config_class, classes = type(getattr(model, "config", None)), self.model_classes
        return config_class in classes and classes[config_class] is type(model)

    @property
    def model_classes(self) -> Any:
        """Maps each class of config to transformers' model for the task."""
        return getattr(transformers, self.model_mapping)

    def configure(self, config: PreTrainedConfig, labels: Sequence[str] | None) -> None:
        """Sets what the head needs in a config, before a model is built from it."""
        return

    def labels_of(self, config: PreTrainedConfig) -> tuple[str, ...] | None:
        """The names of a model's classes, in its order."""
        if not self.has_classes:
            return None
        return tuple(str(label) for _, label in sorted((config.id2label or {}).items()))

    def tokenizer_options(self, tokenizer: Any) -> dict[str, Any]:
        """Options with which this tokenizer must be loaded again, to suit the task."""
        return {}

    def fit_to_tokenizer(self, model: PreTrainedModel, tokenizer: Any) -> None:
        """Tells the model its special tokens, for plain transformers to use on the saved copy.

        This comes after loading, because an embedding built with a pad id never trains that row.
        """
        return

    # The loss

    @abstractmethod
    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """The model's outputs, with a row an example. The model is never given the labels."""

    def targets(self, batch: Batch) -> Tensor:
        """The labels, each at the place of the logits that predict it."""
        return batch["labels"]

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """[examples]: each one's loss, averaged over its own targets."""

    def weighted_losses(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """`losses`, with each target's multiplied by its class's weight.

        Torch's own loss must be given the weights, or a private run's clipping would undo them.
        """
        raise NotImplementedError

    def balanced_weights(
        self, counts: Sequence[float], units: float, least: float
    ) -> tuple[float, ...]:
        """Each class weighs the same in all, as in scikit-learn. No count is below `least`."""
        total = sum(counts)
        return tuple(total / (len(counts) * count) for count in counts)

    # Predictions and scores

    def predictions(self, logits: Tensor) -> Tensor:
        """What the model predicts, in the form of the targets."""
        return logits.argmax(-1)

    def example_scores(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Scores beside the loss, each of shape [examples], that are averaged over the targets."""
        return {}

    def overall_scores(
        self, predictions: Tensor, targets: Tensor, labels: Sequence[str] | None
    ) -> dict[str, float]:
        """Scores that need all the records at once, such as F1. An undefined one is NaN."""
        return {}

    def class_scores(
        self, predictions: Tensor, targets: Tensor, labels: Sequence[str] | None
    ) -> ClassScores:
        """Precision, recall, F1 and support for each class, if it has any."""
        return {}

    def blank_prediction(self, labels: Sequence[str] | None) -> Prediction:
        """Has the fields and the types of what `predict` gives, for a file's columns."""
        return {"prediction": "" if self.generates else 0.0}

    def predict(
        self,
        logits: Tensor,
        record: Example,
        inputs: TokenizedExample,
        labels: Sequence[str] | None,
    ) -> Prediction:
        """What the model makes of one record, from its example in `inputs_of` and its logits."""
        return {"prediction": self.predictions(logits[None])[0].tolist()}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """Adds what follows from the means of the loss and of `example_scores`."""
        return means

    def metrics(self, kind: Kind) -> tuple[str, ...]:
        """The names that --metrics takes for this kind of records."""
        return self.validation_metrics

    def evaluate(self, evaluator: "Evaluator") -> Result:
        """Scores a saved model for `truetune evaluate`, if it gives one output for a record."""
        records, labels = evaluator.usable(evaluator.request.records()), evaluator.encoding.labels
        examples, outputs = evaluator.run(records, keeps_logits=True)
        logits, targets = outputs.pop("logits"), torch.tensor([each.labels for each in examples])
        means = self.means(outputs, [example.target_count for example in examples])
        means |= self.overall_scores(self.predictions(logits), targets, labels)
        wanted = evaluator.request.wanted(means).items()
        scores: Scores = {name: None if math.isnan(each) else each for name, each in wanted}
        rows = [
            {"place": record.place, self.input_name: record.prompt, "label": example.labels}
            | self.predict(row, record, example, labels)
            for record, example, row in zip(records, examples, logits, strict=True)
        ]
        return {"records": len(records), **scores}, rows

    def means(self, scores: Mapping[str, Tensor], counts: Sequence[int]) -> dict[str, float]:
        """Averages the examples' scores, each weighted by its number of targets."""
        return self.summarise({name: fmean(each.tolist(), counts) for name, each in scores.items()})

    # In words

    def prompt_of(self, example: TokenizedExample) -> list[int]:
        """The ids that come before the target."""
        return example.input_ids

    def input_in_words(self, example: TokenizedExample, tokenizer: Any) -> str:
        return str(tokenizer.decode(self.prompt_of(example), skip_special_tokens=True))

    def describe(self, label: Any, tokenizer: Any, labels: Sequence[str] | None) -> str:
        """An example's labels, or a row of `predictions`, as text."""
        return str(label)

    def answer(self, record: Example, predicted: Prediction) -> str:
        """What `truetune generate` prints for one text, if the task writes none."""
        return self.describe(predicted["prediction"], None, None)

    def preview(
        self, example: TokenizedExample, decode: Callable[[list[int]], str], labels: Any
    ) -> list[str]:
        """The lines in which `truetune plan` shows an example."""
        what, text = "class" if self.has_classes else "label", decode(example.input_ids)
        return [text, f"{what}: {OPEN}{self.describe(example.labels, None, labels)}{CLOSE}"]


def kind_name(kind: Kind) -> str:
    return _KIND_NAMES.get(kind) or f"the columns {kind.replace(',', ' and ')}"


def pad_id_of(tokenizer: Any) -> int:
    """A plan may have no tokenizer, and images are not padded."""
    return getattr(tokenizer, "pad_token_id", 0)


def model_inputs(batch: Batch) -> dict[str, Tensor]:
    return {name: batch[name] for name in INPUTS if name in batch}
