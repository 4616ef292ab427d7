"""From examples to token ids and labels. A record's tokens depend on that record alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, overload

from truetune.data.chats import ChatLayout
from truetune.data.columns import Example, Examples
from truetune.data.layouts import (
    IGNORED,
    CausalLayout,
    EncoderLayout,
    Item,
    Seq2SeqLayout,
    plain_ids,
)
from truetune.data.records import quoted
from truetune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = [
    "IGNORED",
    "Item",
    "Task",
    "Tokenized",
    "encode_prompt",
    "label_names",
    "made_up_item",
    "tokenize",
]

Task = Literal["causal_lm", "seq2seq", "classification"]

# Ends a causal model's prompt. Every pretrained model knows it as a boundary, it costs one token,
# and byte-level tokenizers do not merge it with the word that follows.
SEPARATOR = "\n"
_EXAMPLES_AT_A_TIME = 1000


@dataclass(frozen=True)
class Tokenized(Sequence[Item]):
    """The records that keep a target, with counts of those cut short and those left out."""

    items: Sequence[Item]
    truncated: int
    dropped: int

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | Sequence[Item]:
        return self.items[index]


def tokenize(
    examples: Examples,
    tokenizer: "PreTrainedTokenizerBase",
    task: str,
    max_length: int,
    labels: Sequence[str] | None = None,
) -> Tokenized:
    """Items of at most `max_length` tokens, each with at least one supervised prediction.

    `labels` gives a classifier's label names in class order; by default, `label_names(examples)`.
    """
    _check_task(examples, task)
    if task == "classification":
        labels = label_names(examples) if labels is None else labels
        made = _classification_items(examples, tokenizer, max_length, labels)
    elif examples.kind == "chat":
        made = map(ChatLayout(tokenizer, max_length).item, examples.items)
    elif task == "seq2seq":
        made = _seq2seq_items(examples, tokenizer, max_length)
    else:
        made = _causal_items(examples, tokenizer, max_length)
    items = [item for item in made if item is not None]
    if not items:
        raise InputError(
            f"{examples.source}: no record keeps a target, as this tokenizer makes no tokens of "
            "their text. Check the columns, and that the tokenizer suits the language."
        )
    truncated = sum(item.truncated for item in items)
    return Tokenized(items, truncated, dropped=len(examples.items) - len(items))


def encode_prompt(
    prompt: str,
    tokenizer: "PreTrainedTokenizerBase",
    task: str,
    max_length: int,
    *,
    plain_text: bool = False,
) -> list[int]:
    """The ids that training gives the model before the target, for a record that fits.

    With `plain_text`, the prompt is the opening of a text to continue, and gets no separator.
    """
    if task != "causal_lm":
        return EncoderLayout(tokenizer, max_length).input_ids(plain_ids(tokenizer, [prompt])[0])
    text = prompt if plain_text else _with_separator(prompt)
    return CausalLayout(tokenizer, max_length).prompt_ids(plain_ids(tokenizer, [text])[0])


def made_up_item(tokenizer: "PreTrainedTokenizerBase", task: str) -> Item:
    """A short record that owes nothing to the data."""
    ids = 2 * tokenizer("one two three")["input_ids"][-4:]
    if task == "classification":
        return Item(ids, 0, 1)
    labels = [IGNORED, *ids[1:]] if task == "causal_lm" else ids
    return Item(ids, labels, len(labels) - labels.count(IGNORED))


def label_names(examples: Examples) -> list[str]:
    """The distinct labels: in numeric order if all are numbers, else in alphabetical order.

    They are read from the data, so a private run must treat them as public, and say so.
    """
    _check_task(examples, "classification")
    spellings: dict[str, str] = {}
    for example in examples.items:
        first = spellings.setdefault(example.target.casefold(), example.target)
        if first != example.target:
            raise InputError(
                f"{example.place}: the label {quoted(example.target)} is spelled {quoted(first)} "
                "earlier. Use one spelling."
            )
    names = [spellings[folded] for folded in sorted(spellings)]
    if len(names) < 2:
        raise InputError(
            f"{examples.source}: every record has the label {quoted(names[0])}. "
            "A classifier needs at least two; check --label_column."
        )
    return sorted(names, key=float) if all(map(_is_number, names)) else names


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _check_task(examples: Examples, task: str) -> None:
    if task not in ("causal_lm", "seq2seq", "classification"):
        raise InputError(f'The task must be causal_lm, seq2seq or classification, not "{task}".')
    if task == "classification" and examples.kind != "labelled":
        raise InputError(
            f"{examples.source}: a classifier needs text and labels. "
            "Pass --text_column and --label_column."
        )
    if task == "seq2seq" and examples.kind == "text":
        raise InputError(
            f"{examples.source}: an encoder-decoder model needs prompts and targets, not plain "
            "text. Pass --prompt_column and --target_column, or use a causal language model."
        )


def _with_separator(prompt: str) -> str:
    return prompt if not prompt or prompt.endswith(SEPARATOR) else prompt + SEPARATOR


def _chunks(examples: Examples) -> Iterator[Sequence[Example]]:
    for start in range(0, len(examples.items), _EXAMPLES_AT_A_TIME):
        yield examples.items[start : start + _EXAMPLES_AT_A_TIME]


def _causal_items(
    examples: Examples, tokenizer: "PreTrainedTokenizerBase", max_length: int
) -> Iterator[Item | None]:
    layout = CausalLayout(tokenizer, max_length)
    for chunk in _chunks(examples):
        # Tokenised apart, so that no token straddles the boundary and the mask is a position.
        prompts = plain_ids(tokenizer, [_with_separator(example.prompt) for example in chunk])
        targets = plain_ids(tokenizer, [example.target for example in chunk])
        yield from map(layout.item, prompts, targets)


def _seq2seq_items(
    examples: Examples, tokenizer: "PreTrainedTokenizerBase", max_length: int
) -> Iterator[Item | None]:
    layout = Seq2SeqLayout(tokenizer, max_length)
    for chunk in _chunks(examples):
        prompts = plain_ids(tokenizer, [example.prompt for example in chunk])
        targets = plain_ids(tokenizer, [example.target for example in chunk], as_target=True)
        yield from map(layout.item, prompts, targets)


def _classification_items(
    examples: Examples, tokenizer: "PreTrainedTokenizerBase", max_length: int, labels: Sequence[str]
) -> Iterator[Item | None]:
    layout = EncoderLayout(tokenizer, max_length)
    class_ids = {name: class_id for class_id, name in enumerate(labels)}
    for chunk in _chunks(examples):
        texts = plain_ids(tokenizer, [example.prompt for example in chunk])
        for example, text in zip(chunk, texts, strict=True):
            if example.target not in class_ids:
                raise InputError(
                    f"{example.place}: the label {quoted(example.target)} is not one of "
                    f"{', '.join(map(quoted, labels[:30]))}. Correct it, or remove the record."
                )
            yield layout.item(text, class_ids[example.target])
