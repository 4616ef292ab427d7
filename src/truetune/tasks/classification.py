"""Sequence classification: the model chooses one class for a text."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from truetune.backend.architectures import is_classifier
from truetune.data.example import TokenizedExample
from truetune.data.reading.columns import Kind
from truetune.data.reading.examples import Example, Examples
from truetune.data.reading.records import quoted
from truetune.data.tokenization.formats import EncoderFormat, plain_ids
from truetune.data.tokenization.tokenize import Encoding, chunks
from truetune.errors import InputError
from truetune.tasks.base import Result, Scores
from truetune.tasks.sequence_head import SequenceHeadTask

if TYPE_CHECKING:
    from truetune.evaluation.evaluator import Evaluator

Log = Callable[[str], None]

_MOST_NAMED = 20
_LOGITS_AT_ONCE = 1 << 20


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
            request.examples.label_places,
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


def class_names(
    config: PreTrainedConfig,
    places: Mapping[str, str],
    given: Sequence[str] | None,
    model: str,
    may_lack_labels: bool,
) -> list[str]:
    """What the records call each class, in the model's order. An order is never guessed.

    `places` says where each of the records' labels is first seen.
    """
    own = [str(name) for _, name in sorted((config.id2label or {}).items())]
    if len(own) < 2 or config.problem_type not in (None, "single_label_classification"):
        raise InputError(
            f"{model} predicts a number or several labels at once. Give a model that chooses "
            "one class."
        )
    names = _checked(given, own) if given else _spelled(own, places)
    known = set(names)
    if len(known) < len(names):
        raise InputError(f"{model} gives two classes one name. Name each with --labels.")
    if may_lack_labels and not known.isdisjoint(places):
        return names
    for label, place in places.items():
        if label in known:
            continue
        if given:
            raise InputError(f'{place}: the label "{label}" is not among --labels. Correct either.')
        numbers = [str(index) for index in range(len(own))]
        example = f' (--labels {" ".join(numbers)}, if 0 means "{own[0]}")'
        is_numbered = places.keys() <= set(numbers) and len(own) <= _MOST_NAMED
        raise InputError(
            f'{place}: the label "{label}" is not one of the model\'s classes: {_listed(own)}. '
            "Say what the records call each class, in that order, with --labels"
            f"{example if is_numbered else ''}."
        )
    return names


def with_known_labels(records: Iterable[Example], names: Sequence[str], log: Log) -> list[Example]:
    known, kept, others = set(names), [], Counter[str]()
    for record in records:
        if record.target in known:
            kept.append(record)
        else:
            others[record.target] += 1
    if others:
        log(
            f"{others.total():,} of {len(kept) + others.total():,} records are left out for a "
            f"label that the model does not have: {_listed(list(others))}. A private run drops "
            "rare labels, unless it is trained with --labels."
        )
    return kept


def _spelled(own: Sequence[str], labels: Iterable[str]) -> list[str]:
    """The records' spellings, where they differ only by case or by transformers' `LABEL_`."""
    spellings = defaultdict(set)
    for label in labels:
        spellings[label.casefold()].add(label)
    names, taken = [], set(own)
    for name in own:
        matches = spellings[name.casefold()] | spellings[name.removeprefix("LABEL_")]
        names.append(matches.pop() if len(matches) == 1 and taken.isdisjoint(matches) else name)
    return names


def _checked(given: Sequence[str], own: Sequence[str]) -> list[str]:
    if len(given) != len(own):
        raise InputError(
            f"--labels names {len(given)} classes, and the model has {len(own)}: {_listed(own)}. "
            "Give a name for each, even if no record has it."
        )
    folded = {name.casefold() for name in own}
    for name, theirs in zip(given, own, strict=True):
        if name.casefold() != theirs.casefold() and name.casefold() in folded:
            raise InputError(
                f'--labels gives the name "{name}" to another class than the model does. '
                f"Keep the model's order: {_listed(own)}."
            )
    return list(given)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(shlex.quote, names[:_MOST_NAMED])) + more


def f1_scores(
    truth: Sequence[int], predicted: Sequence[int], names: Sequence[str], log: Log
) -> dict[str, float | str | None]:
    """A class that is neither in the records nor predicted has no F1, and is not averaged."""
    from sklearn.metrics import f1_score  # type: ignore[import-untyped]

    seen = sorted({*truth, *predicted})
    each = dict(
        zip(seen, f1_score(truth, predicted, labels=seen, average=None).tolist(), strict=True)
    )
    if unseen := [name for index, name in enumerate(names) if index not in each]:
        log(f"F1 leaves out what is neither in the records nor predicted: {_listed(unseen)}.")
    macro = {"f1_macro": sum(each.values()) / len(each)}
    return (
        {"f1": each.get(1), "positive_class": names[1], **macro} if len(names) == 2 else {**macro}
    )


def auc(truth: Sequence[int], logits: Tensor, names: Sequence[str], log: Log) -> float | None:
    """Each class against the rest, averaged over the classes that the records have."""
    from sklearn.metrics import roc_auc_score

    present = set(truth)
    if len(present) < 2:
        log(f"AUC is undefined, as every record has the label {_listed([names[truth[0]]])}.")
        return None
    if absent := [name for index, name in enumerate(names) if index not in present]:
        log(f"AUC leaves out what no record has: {_listed(absent)}.")
    labels, log_odds = torch.tensor(truth), _LogOdds(logits)
    areas = [
        roc_auc_score((labels == index).numpy(), log_odds.of_class(index).numpy())
        for index in sorted(present)
    ]
    return float(sum(areas) / len(areas))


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
