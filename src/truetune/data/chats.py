"""Conversations, through the chat template, with loss on the assistant's turns alone."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from truetune.data.columns import Example, Turn
from truetune.data.layouts import IGNORED, Item
from truetune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# For a model with no template. Its markers may be plain text to it, so its own stop token follows.
_CHATML = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>' }}"
    "{% if turn.role == 'assistant' and eos_token != '<|im_end|>' %}{{ eos_token }}{% endif %}"
    "{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Some templates print the date, and a record's tokens must not change at midnight.
_NOW, _TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""), datetime(2025, 1, 1)
_STAND_IN = "\ue000turn\ue001"  # private-use characters


class ChatLayout:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_length: int) -> None:
        """A tokenizer with no template is given ChatML, and is saved with it."""
        if not tokenizer.chat_template:
            starts = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
            tokenizer.chat_template = "{{ bos_token }}" * starts + _CHATML
        self._tokenizer, self._max_length = tokenizer, max_length
        template = tokenizer.get_chat_template()
        self._template = _NOW.sub(lambda call: repr(_TODAY.strftime(call[2])), template)
        added = tokenizer.added_tokens_decoder.items()
        self._special = {*tokenizer.all_special_ids, *(k for k, token in added if token.special)}
        self._special.discard(tokenizer.unk_token_id)

    def prompt_ids(self, text: str) -> list[int]:
        rendered = self._rendered([Turn("user", text)], "The prompt", add_generation_prompt=True)
        return self._tokenizer(rendered, add_special_tokens=False)["input_ids"][-self._max_length :]

    def item(self, example: Example) -> Item | None:
        text = self._rendered(example.turns, example.place)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        spans = [self._span(example, number, text) for number in range(len(example.turns))]
        labels = [IGNORED] * len(ids)
        limits = [start for start, _ in spans[1:]] + [len(text)]
        for turn, (start, end), limit in zip(example.turns, spans, limits, strict=True):
            if turn.role == "assistant":
                closing = (
                    b
                    for k, (a, b) in zip(ids, offsets, strict=True)
                    if end <= a < limit and k in self._special
                )
                end = next(closing, end)  # the token that ends the turn is learnt too
                for place, (first, last) in enumerate(offsets):
                    labels[place] = ids[place] if first < end and last > start else labels[place]
        return self._fitted(ids, labels)

    def _fitted(self, ids: list[int], labels: list[int]) -> Item | None:
        """Keeps the start, unless the first answer would then get less than half of the room."""
        first = next((place for place, label in enumerate(labels) if label != IGNORED), 0)
        skipped = max(min(first - self._max_length // 2, len(ids) - self._max_length), 0)
        kept = slice(skipped, skipped + self._max_length)
        labels = [IGNORED, *labels[kept][1:]]  # nothing comes before position 0
        count = sum(label != IGNORED for label in labels)
        return Item(ids[kept], labels, count, len(ids) > self._max_length) if count else None

    def _span(self, example: Example, number: int, text: str) -> tuple[int, int]:
        """Where a turn's content lies. Searching for it could find the same words elsewhere."""
        turns = list(example.turns)
        turns[number] = turns[number]._replace(content=_STAND_IN)
        before, found, after = self._rendered(turns, example.place).partition(_STAND_IN)
        if found and text.startswith(before) and text.endswith(after):
            return len(before), len(text) - len(after)
        if turns[number].role != "assistant":
            return len(text), len(text)
        raise InputError(
            f"{example.place}: the chat template moves or drops turn {number + 1}, so the loss "
            "cannot be put on it. Give prompt and target columns instead."
        )

    def _rendered(self, turns: Sequence[Turn], place: str, **options: bool) -> str:
        messages = [turn._asdict() for turn in turns]
        given: dict[str, Any] = {"tokenize": False, "chat_template": self._template, **options}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **given))
        except Exception as error:  # a template raises what it likes
            raise InputError(f"{place}: the model's chat template refuses it: {error}") from error
