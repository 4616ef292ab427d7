"""Puts conversations through the chat template, and supervises the assistant's turns alone."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from truetune.data.example import IGNORE_INDEX, TokenizedExample
from truetune.data.reading.examples import Example
from truetune.data.reading.messages import Turn, tools_of, turns_of
from truetune.data.reading.records import BadRecordError
from truetune.data.tokenization.assistant_mask import AssistantSpan, AssistantSpanFinder
from truetune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# For a model with no template. Its markers may be plain text to it, so its own stop token follows.
_CHATML = (
    "{% if tools %}{{ '<|im_start|>system\\n<tools>\\n' }}"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}"
    "{{ '</tools><|im_end|>\\n' }}{% endif %}"
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn.role + '\\n' + (turn.content or '') }}"
    "{% for call in turn.tool_calls or [] %}"
    "{% if turn.content or not loop.first %}{{ '\\n' }}{% endif %}"
    "{{ '<tool_call>\\n' }}{{ call.function | tojson }}{{ '\\n</tool_call>' }}{% endfor %}"
    "{{ '<|im_end|>' }}"
    "{% if turn.role == 'assistant' and eos_token != '<|im_end|>' %}{{ eos_token }}{% endif %}"
    "{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Some templates print the date, and a record's tokens must not change at midnight.
_NOW, _TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""), datetime(2025, 1, 1)
# Arguments of apply_chat_template that are not variables of the template.
_NOT_FOR_TEMPLATES = frozenset(
    {"add_generation_prompt", "continue_final_message", "tokenize", "tools", "max_length"}
    | {"padding", "truncation", "tokenizer_kwargs", "sanitize_control_tokens"}
)

_PROBE = "truetuneprobe"
# Such as <|im_start|> or [INST]. A plain "User:" is too common in real text to go by.
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def rendered_chat(
    tokenizer: "PreTrainedTokenizerBase",
    messages: list[dict[str, Any]],
    place: str,
    tools: Any = None,
    **template_options: Any,
) -> tuple[list[int], list[bool]]:
    """The chat template's ids, uncut, and which of them the assistant writes.

    Those are its words, its tool calls and the token that ends each turn; a message with a
    `weight` of 0 has none. A tokenizer with no template is given ChatML. Errors start with `place`.
    """
    try:
        turns = turns_of(messages, "messages")
        if not (isinstance(tools, list) and any(map(callable, tools))):
            tools = tools_of(tools)
        return _Template(tokenizer, tools, template_options).encoded(turns)
    except BadRecordError as fault:
        raise InputError(f"{place}: {fault}.") from None


def give_template(tokenizer: "PreTrainedTokenizerBase") -> None:
    """A tokenizer with no template is given ChatML, and is saved with it."""
    if not tokenizer.chat_template:
        starts = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        tokenizer.chat_template = "{{ bos_token }}" + _CHATML if starts else _CHATML


class ChatFormat:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._plain = _Template(tokenizer, None, {})
        self._markers = TemplateMarkers.of(tokenizer)

    def prompt_ids(self, text: str) -> list[int]:
        """A prompt that is already rendered is not put through the template again."""
        if self._markers.are_in(text):
            start, rendered = self._markers.start, self._markers.as_prompt(text) or text.lstrip()
            rendered = start + rendered.removeprefix(start)
        else:
            try:
                rendered = self._plain.render([Turn("user", text)], True)
            except BadRecordError as fault:
                raise InputError(f"The prompt: {fault}.") from None
        return self._tokenizer(rendered, add_special_tokens=False)["input_ids"][-self._max_length :]

    def ids_before_answer(self, record: Example) -> list[int]:
        """The end of a conversation that the model is to answer."""
        template, turns = self._prepared(record)
        rendered = template.render(turns, True)
        return self._tokenizer(rendered, add_special_tokens=False)["input_ids"][-self._max_length :]

    def _prepared(self, record: Example) -> tuple["_Template", list[Turn]]:
        template = self._plain
        if record.tools or record.template_options:
            template = _Template(self._tokenizer, record.tools, record.template_options or {})
        return template, [self._bare(turn, number) for number, turn in enumerate(record.turns, 1)]

    def example(self, record: Example) -> TokenizedExample | None:
        """Raises BadRecordError for a conversation that the template cannot show."""
        template, turns = self._prepared(record)
        ids, supervised = template.encoded(turns)
        labels = [
            each if wanted else IGNORE_INDEX for each, wanted in zip(ids, supervised, strict=True)
        ]
        return self._fitted(ids, labels)

    def _bare(self, turn: Turn, number: int) -> Turn:
        """The turn without a start or stop token that the template would write a second time."""
        if turn.role in ("user", "system") and self._markers.are_in(turn.content):
            raise BadRecordError(
                f"turn {number} is already rendered by the chat template, which would be applied "
                "twice. Keep only what was said, or give the rendered text as --text_column"
            )
        content, stop = turn.content, str(self._tokenizer.eos_token or "")
        if number == 1:
            content = content.removeprefix(self._markers.start)
        if turn.role == "assistant" and stop and content.rstrip().endswith(stop):
            content = content.rstrip().removesuffix(stop)
        return turn._replace(content=content) if content.strip() else turn

    def _fitted(self, ids: list[int], labels: list[int]) -> TokenizedExample | None:
        """Keeps the start, but drops tokens from it until the first answer has half the length."""
        first = next((place for place, label in enumerate(labels) if label != IGNORE_INDEX), 0)
        skipped = max(min(first - self._max_length // 2, len(ids) - self._max_length), 0)
        kept = slice(skipped, skipped + self._max_length)
        labels = [IGNORE_INDEX, *labels[kept][1:]]  # nothing comes before position 0
        count = len(labels) - labels.count(IGNORE_INDEX)
        if not count:
            return None
        return TokenizedExample.of(ids[kept], labels, count, len(ids) > self._max_length)


class _Template:
    """A tokenizer's chat template, with one choice of tools and options."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", tools: Any, options: Mapping[str, Any]
    ) -> None:
        give_template(tokenizer)
        if refused := _NOT_FOR_TEMPLATES.intersection(options):
            raise BadRecordError(f"{min(refused)} cannot be set for a chat template. Remove it")
        template = _dateless(tokenizer.get_chat_template(options.get("chat_template"), tools))
        if tools and not re.search(r"\btools\b", template):
            raise BadRecordError(
                "the chat template has no place for tools. Use a model whose template has, or "
                "remove them"
            )
        self._tokenizer, self._finder = tokenizer, AssistantSpanFinder(self.render)
        self._options = {**options, "tools": tools, "chat_template": template}
        self._ends_turn: dict[int, bool] = {}

    def render(self, turns: Sequence[Turn], prompting: bool) -> str:
        return str(self._applied(turns, tokenize=False, add_generation_prompt=prompting))

    def encoded(self, turns: Sequence[Turn]) -> tuple[list[int], list[bool]]:
        text = self.render(turns, False)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        if "offset_mapping" not in encoded:
            raise InputError(
                f"The tokenizer of {self._tokenizer.name_or_path} cannot say where its tokens lie "
                "in a text, which conversations need. Give prompt and target columns instead."
            )
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        escapes = getattr(self._tokenizer, "sanitize_control_tokens", False)
        if escapes and ids != self._applied(turns, tokenize=True, return_dict=False):
            raise BadRecordError("a turn spells out one of the model's control tokens. Remove it")
        starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
        supervised = [False] * len(ids)
        for span in self._finder.spans(turns, text):
            first, stop = bisect_right(ends, span.start), self._stop(span, ids, starts, ends)
            supervised[first:stop] = [True] * (stop - first)
        return ids, supervised

    def _stop(self, span: AssistantSpan, ids: list[int], starts: list[int], ends: list[int]) -> int:
        """The place after the token that ends a turn."""
        said = bisect_left(starts, span.said)
        if span.calls:  # which may have special tokens of their own, before the turn's
            closed = bisect_left(starts, span.closed)
            cut_short = starts[closed - 1] < span.closed < ends[closed - 1]
            if cut_short and closed > said + 1 and self._is_special(ids[closed - 2]):
                return closed - 1
            # Some models end a call by opening its result.
            is_open = not any(map(self._is_special, ids[said:closed]))
            return closed + (is_open and any(map(self._is_special, ids[closed : closed + 1])))
        for place in range(said, bisect_right(ends, span.limit)):
            if self._is_special(ids[place]):
                return place + 1
        return bisect_left(starts, span.closed)

    def _is_special(self, token: int) -> bool:
        """Whether the token could end a turn. Not all such tokens are in `all_special_ids`."""
        if token not in self._ends_turn:
            tokenizer = self._tokenizer
            hidden = tokenizer.decode([token]) != tokenizer.decode(
                [token], skip_special_tokens=True
            )
            other = token in (tokenizer.unk_token_id, tokenizer.bos_token_id)
            self._ends_turn[token] = token == tokenizer.eos_token_id or (hidden and not other)
        return self._ends_turn[token]

    def _applied(self, turns: Sequence[Turn], **how: Any) -> Any:
        messages = [turn.message() for turn in turns]
        try:
            return self._tokenizer.apply_chat_template(messages, **self._options, **how)
        except Exception as error:  # a template raises what it likes
            cause = " ".join(str(error).split()).rstrip(".!")
            raise BadRecordError(
                f"the model's chat template refuses it: {cause}. Correct it"
            ) from error


@lru_cache(maxsize=8)
def _dateless(template: str) -> str:
    return _NOW.sub(lambda call: repr(_TODAY.strftime(call[2])), template)


@dataclass(frozen=True)
class TemplateMarkers:
    """Recognises text that has already been through the chat template, by the tokenizer alone."""

    start: str = ""  # the start token, if the template writes it
    opening: str = ""  # the marker that comes first, after any start token
    closing: str = ""  # all that lies between a user's words and the answer

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "TemplateMarkers":
        text, turn = "", {"role": "user", "content": _PROBE}
        with suppress(Exception):  # There is no template, or it raises what it likes.
            rendered = tokenizer.apply_chat_template(
                [turn], tokenize=False, add_generation_prompt=True
            )
            text = str(rendered)
        before, _, after = text.partition(_PROBE)
        bos = str(tokenizer.bos_token or "")
        start = bos if before.startswith(bos) else ""
        opening = _MARKER.match(before.removeprefix(start).lstrip())
        if opening is None or not _MARKER.search(after):
            return cls()
        return cls(start, opening[0], after)

    def are_in(self, text: str) -> bool:
        """Whether the text is a rendered conversation, and does not merely mention a marker."""
        opens = text.lstrip().removeprefix(self.start).lstrip().startswith(self.opening)
        marker = _MARKER.search(self.closing)
        return bool(marker and opens and marker[0] in text)

    def as_prompt(self, text: str) -> str | None:
        """A rendered prompt with the template's own ending, which a table's cell often loses."""
        ending = self.closing.rstrip()
        if not (self.are_in(text) and text.rstrip().endswith(ending.lstrip())):
            return None
        return text.strip() + self.closing[len(ending) :]
