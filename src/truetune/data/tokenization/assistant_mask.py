"""Finds the assistant's turns in the text that a chat template makes of a conversation.

Searching for a turn's words could find them elsewhere, and rendering each prefix is slow and fails
for templates that rewrite earlier turns. So the conversation is rendered once more with a mark
around each turn's words, and the marks count only if the text is the same without them.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from truetune.data.reading.messages import Turn
from truetune.data.reading.records import BadRecordError

Render = Callable[[Sequence[Turn], bool], str]  # the flag asks for the generation prompt

# Letters and digits, which no filter of a template escapes or trims.
_MARK = re.compile(r"q7zmark(\d+)([a-z]\d*)z7q")
_HALF_A_TAG = re.compile(r"<[^<>]*\Z")  # <think> and <tool_call> begin alike
_OPENS, _CLOSES, _CALL = "o", "e", "c"
_QUESTION, _ANSWER = Turn("user", "Question"), Turn("assistant", "Answer")
_WAY_OUT = "Use a model whose template can show it, or remove it"


class AssistantSpan(NamedTuple):
    """Counts in characters. The token that ends the turn lies between `said` and `limit`."""

    start: int
    said: int  # after the last of its own words; for a tool call, after the function's name
    closed: int  # after what the template writes when this turn is the last
    limit: int
    calls: bool


class _Mark(NamedTuple):
    position: int
    turn: int
    kind: str


@dataclass(frozen=True)
class AssistantSpanFinder:
    render: Render

    def spans(self, turns: Sequence[Turn], text: str) -> Iterator[AssistantSpan]:
        """Yields the supervised turns. Each starts where the generation prompt would end."""
        marks = self._marks(turns, text)
        places: dict[int, list[int]] = {}
        for place, mark in enumerate(marks):
            places.setdefault(mark.turn, []).append(place)
        closed = 0
        for number, turn in enumerate(turns):
            own = places.get(number, [])
            _require_shown(turn, number, {marks[place].kind for place in own})
            if turn.role != "assistant" or not own:
                continue
            if own[-1] - own[0] >= len(own):
                raise _lost(number)
            first, said = marks[own[0]], marks[own[-1]].position
            before = marks[own[0] - 1].position if own[0] else 0
            limit = marks[own[-1] + 1].position if own[-1] + 1 < len(marks) else len(text)
            start = self._start(turns, text, before, max(before, closed), first)
            closing = self._after([_QUESTION, turn], False) if turn.calls else self._closing
            closed = said + len(_shared(closing, text[said:limit]).rstrip())
            if turn.is_supervised:
                yield AssistantSpan(start, said, closed, limit, bool(turn.calls))

    def _marks(self, turns: Sequence[Turn], text: str) -> list[_Mark]:
        for opens in (True, False):  # some templates look at how a turn begins
            marked = [_marked(turn, number, opens) for number, turn in enumerate(turns)]
            rendered = self.render(marked, False)
            if _MARK.sub("", rendered) != text:
                continue
            marks: dict[str, _Mark] = {}
            removed = 0
            for found in _MARK.finditer(rendered):
                # A function's name may be printed again above its result.
                marks.setdefault(found[0], _Mark(found.start() - removed, int(found[1]), found[2]))
                removed += len(found[0])
            return list(marks.values())
        raise BadRecordError(
            "the chat template rewrites its turns, so the loss cannot be put on the assistant's. "
            "Give prompt and target columns instead"
        )

    def _start(
        self, turns: Sequence[Turn], text: str, before: int, earliest: int, first: _Mark
    ) -> int:
        prompt, header = self._generation_prompt
        if header.strip() and (found := text.find(header, earliest, first.position)) >= 0:
            shared = _shared(prompt, text[found : first.position])
            return found + len(_HALF_A_TAG.sub("", shared))
        if not prompt.strip() and first.kind == _OPENS and not turns[first.turn].details:
            return first.position  # nothing says where a header would end, and only words follow
        # With no header, as in Mistral's, the turn starts once the one before it is closed.
        opening = self._opening(turns, first.turn).rstrip() if first.turn else ""
        if opening and text.startswith(opening, before, first.position):
            start = before + len(opening)
            return first.position if text[start : first.position].isspace() else start
        if first.kind == _OPENS:
            return first.position
        raise _lost(first.turn)

    def _opening(self, turns: Sequence[Turn], number: int) -> str:
        """What lies between the last words before a turn and the model's first token."""
        if turns[number - 1].role == "user":
            return self._after_question
        earlier = (each for each in range(number - 1, -1, -1) if turns[each].role == "assistant")
        last = next(earlier, None)
        lead = turns[:number] if last is None else [_QUESTION, *turns[last:number]]
        return self._after(lead, True)

    def _after(self, turns: Sequence[Turn], prompting: bool) -> str:
        marked = [_marked(turn, number, False) for number, turn in enumerate(turns)]
        rendered, seen, end = self.render(marked, prompting), set(), 0
        for found in _MARK.finditer(rendered):
            end = end if found[0] in seen else found.end()
            seen.add(found[0])
        return _MARK.sub("", rendered[end:])

    @cached_property
    def _after_question(self) -> str:
        return self._after([_QUESTION], True)

    @cached_property
    def _closing(self) -> str:
        return self._after([_QUESTION, _ANSWER], False)

    @cached_property
    def _generation_prompt(self) -> tuple[str, str]:
        """The prompt, and the part of it that earlier turns have too: not an opened <think>."""
        question = _marked(_QUESTION, 0, False)
        longer = self.render([question, _ANSWER, _QUESTION, _ANSWER], False)
        header = _shared(self._after_question, _MARK.split(longer)[-1])
        shared = len(_shared(self._after_question, self._after([_QUESTION], False)))
        return self._after_question[shared:], header[shared:]


def _shared(one: str, other: str) -> str:
    """The start that two texts have in common."""
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differences, len(other))]


def _marked(turn: Turn, number: int, opens: bool) -> Turn:
    def mark(kind: str) -> str:
        return f"q7zmark{number}{kind}z7q"

    content, details = turn.content, dict(turn.details)
    if words := content.strip():  # inside the spaces, which a template may trim
        content = content.replace(words, mark(_OPENS) * opens + words + mark(_CLOSES), 1)
    for index, call in enumerate(calls := list(turn.calls)):
        name = call["function"]["name"] + mark(f"{_CALL}{index}")
        calls[index] = {**call, "function": {**call["function"], "name": name}}
        details["tool_calls"] = calls
    return turn._replace(content=content, details=details)


def _require_shown(turn: Turn, number: int, kinds: set[str]) -> None:
    if any(f"{_CALL}{index}" not in kinds for index in range(len(turn.calls))):
        raise BadRecordError(
            f"the chat template drops a tool call of turn {number + 1}. {_WAY_OUT}"
        )
    if turn.content.strip() and not turn.calls and _CLOSES not in kinds:
        raise BadRecordError(f"the chat template drops turn {number + 1} ({turn.role}). {_WAY_OUT}")


def _lost(number: int) -> BadRecordError:
    return BadRecordError(
        f"the chat template moves turn {number + 1}, so the loss cannot be put on it. "
        "Give prompt and target columns instead"
    )
