"""From examples to token ids and labels. A record's tokens depend on that record alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import tee
from typing import TYPE_CHECKING, Any, Literal, overload

from truetune.data.example import IGNORE_INDEX, TokenizedExample
from truetune.data.labels import label_names
from truetune.data.reading.examples import Example, Examples
from truetune.data.reading.records import BadRecordError, quoted
from truetune.data.tokenization.chat_template import ChatFormat
from truetune.data.tokenization.formats import CausalFormat, EncoderFormat, Seq2SeqFormat, plain_ids
from truetune.data.tokenization.rendered import TemplateMarkers
from truetune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


Task = Literal["causal_lm", "seq2seq", "classification"]

# Ends a causal model's prompt. Every pretrained model knows it as a boundary, it costs one token,
# and byte-level tokenizers do not merge it with the word that follows.
SEPARATOR = "\n"
_EXAMPLES_AT_A_TIME, _CHARACTERS_AT_A_TIME = 1000, 1 << 19


@dataclass
class DropCounts:
    """Counts of the records that did not become items whole."""

    truncated: int = 0
    dropped: int = 0  # for having no target
    refused: int = 0  # by the chat template, and skipped on request
    other_labels: int = 0  # left out on request, for a label that the model does not have
    rendered: int = 0  # plain texts that are a chat template's output; these stay whole


@dataclass(frozen=True)
class Tokenized(Sequence[TokenizedExample]):
    """The records that keep a target, with counts of those cut short and those left out."""

    items: Sequence[TokenizedExample]
    truncated: int
    dropped: int

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> TokenizedExample: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[TokenizedExample]: ...
    def __getitem__(self, index: int | slice) -> TokenizedExample | Sequence[TokenizedExample]:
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
    lost = DropCounts()
    items = list(item_stream(examples, tokenizer, task, max_length, labels, lost))
    return Tokenized(items, lost.truncated, lost.dropped + lost.refused)


def item_stream(
    examples: Examples,
    tokenizer: "PreTrainedTokenizerBase",
    task: str,
    max_length: int,
    labels: Sequence[str] | None,
    lost: DropCounts,
) -> Iterator[TokenizedExample]:
    """The same items one at a time. `lost` is complete once they have all been taken."""
    _check_task(examples, task)
    labels = label_names(examples) if task == "classification" and labels is None else labels
    to_tokenise, originals = tee(examples.items)
    examples = replace(examples, items=to_tokenise)
    if labels is not None and task == "classification":
        made = _classification_items(examples, tokenizer, max_length, labels)
    elif examples.kind == "chat":
        made = _chat_items(examples, tokenizer, max_length, lost)
    elif task == "seq2seq":
        made = _seq2seq_items(examples, tokenizer, max_length)
    else:
        made = _causal_items(examples, tokenizer, max_length, lost)
    is_empty = True
    for item, example in zip(made, originals, strict=True):
        if item is None:
            lost.dropped += 1
            continue
        is_empty, lost.truncated = False, lost.truncated + item.truncated
        yield replace(item, user=example.user) if example.user else item
    lost.dropped -= lost.refused
    if is_empty:
        raise InputError(
            f"{examples.source}: no record keeps a target, as this tokenizer makes no tokens of "
            "their text. Check the columns, and that the tokenizer suits the language."
        )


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
        return EncoderFormat(tokenizer, max_length).input_ids(plain_ids(tokenizer, [prompt])[0])
    text = prompt if plain_text else _with_separator(prompt, TemplateMarkers.of(tokenizer))
    return CausalFormat(tokenizer, max_length).prompt_ids(plain_ids(tokenizer, [text])[0])


def made_up_item(tokenizer: "PreTrainedTokenizerBase", task: str) -> TokenizedExample:
    """A short record that owes nothing to the data."""
    ids = 2 * tokenizer("one two three")["input_ids"][-4:]
    if task == "classification":
        return TokenizedExample(ids, 0, 1)
    labels = [IGNORE_INDEX, *ids[1:]] if task == "causal_lm" else ids
    return TokenizedExample(ids, labels, len(labels) - labels.count(IGNORE_INDEX))


def _check_task(examples: Examples, task: str) -> None:
    if task not in ("causal_lm", "seq2seq", "classification"):
        raise InputError(f'The task must be causal_lm, seq2seq or classification, not "{task}".')
    if task == "classification" and examples.kind != "labelled":
        raise InputError(
            f"{examples.source}: a classifier needs text and labels. "
            "Pass --text_column and --label_column."
        )
    if task == "seq2seq" and examples.kind in ("text", "chat"):
        raise InputError(
            f"{examples.source}: an encoder-decoder model needs prompts and targets, not plain "
            "text or conversations. Pass --prompt_column and --target_column, or use a causal "
            "language model."
        )


def _with_separator(prompt: str, markers: TemplateMarkers) -> str:
    """A prompt that a chat template has rendered ends as that template ends it."""
    if rendered := markers.as_prompt(prompt):
        return rendered
    return prompt if not prompt or prompt.endswith(SEPARATOR) else prompt + SEPARATOR


def _chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    chunk, size = [], 0
    for example in examples:
        chunk.append(example)
        size += len(example.prompt) + len(example.target)
        if len(chunk) == _EXAMPLES_AT_A_TIME or size > _CHARACTERS_AT_A_TIME:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _chat_items(
    examples: Examples, tokenizer: "PreTrainedTokenizerBase", max_length: int, lost: DropCounts
) -> Iterator[TokenizedExample | None]:
    layout, first_fault, is_empty = ChatFormat(tokenizer, max_length), None, True
    for example in examples.items:
        try:
            yield layout.item(example)
            is_empty = False
        except BadRecordError as fault:
            if not examples.skips_bad_records:
                raise InputError(f"{example.place}: {fault}, or pass --skip_bad_records.") from None
            first_fault = first_fault or f"{example.place}: {fault}."
            lost.refused += 1
            yield None
    if is_empty and first_fault:
        raise InputError(f"No record is usable. The first is {first_fault}")


def _causal_items(
    examples: Examples, tokenizer: "PreTrainedTokenizerBase", max_length: int, lost: DropCounts
) -> Iterator[TokenizedExample | None]:
    layout, markers = CausalFormat(tokenizer, max_length), TemplateMarkers.of(tokenizer)
    start, stop = tokenizer.bos_token, tokenizer.eos_token
    for chunk in _chunks(examples.items):
        lost.rendered += sum(not each.prompt and markers.are_in(each.target) for each in chunk)
        # Tokenised apart, so that no token straddles the boundary and the mask is a position.
        prompts = [_with_separator(example.prompt, markers) for example in chunk]
        targets = [_trimmed(example.target, start, stop) for example in chunk]
        yield from map(layout.item, plain_ids(tokenizer, prompts), plain_ids(tokenizer, targets))


def _trimmed(text: str, start: Any, stop: Any) -> str:
    """White space outside a text's own start or stop token would get that token doubled."""
    if start and text.lstrip().startswith(str(start)):
        text = text.lstrip()
    return text.rstrip() if stop and text.rstrip().endswith(str(stop)) else text


def _seq2seq_items(
    examples: Examples, tokenizer: "PreTrainedTokenizerBase", max_length: int
) -> Iterator[TokenizedExample | None]:
    layout = Seq2SeqFormat(tokenizer, max_length)
    for chunk in _chunks(examples.items):
        prompts = plain_ids(tokenizer, [example.prompt for example in chunk])
        targets = plain_ids(tokenizer, [example.target for example in chunk], as_target=True)
        yield from map(layout.item, prompts, targets)


def _classification_items(
    examples: Examples, tokenizer: "PreTrainedTokenizerBase", max_length: int, labels: Sequence[str]
) -> Iterator[TokenizedExample | None]:
    layout = EncoderFormat(tokenizer, max_length)
    class_ids = {name: class_id for class_id, name in enumerate(labels)}
    for chunk in _chunks(examples.items):
        texts = plain_ids(tokenizer, [example.prompt for example in chunk])
        for example, text in zip(chunk, texts, strict=True):
            if example.target not in class_ids:
                raise InputError(
                    f"{example.place}: the label {quoted(example.target)} is not one of "
                    f"{', '.join(map(quoted, labels[:30]))}. Correct it, or remove the record."
                )
            yield layout.item(text, class_ids[example.target])
