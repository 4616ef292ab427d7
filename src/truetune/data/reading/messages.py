"""Reads the usual formats of conversations into the one that chat templates take."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from truetune.data.reading.records import BadRecordError, check_nested, column_key, quoted

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_RENDERED = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z_]+\])")  # such as <|im_start|> or [INST]
_OWN_FIELDS = ("role", "from", "content", "value", "tool_calls", "function_call", "weight")


class Turn(NamedTuple):
    role: str
    content: str
    details: Mapping[str, Any] = MappingProxyType({})  # tool_calls, name, reasoning and the like
    weight: int = 1  # 0 for an assistant's turn that is only context

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.details.get("tool_calls", [])

    @property
    def is_supervised(self) -> bool:
        says_something = self.content.strip() or self.calls
        return self.role == "assistant" and bool(self.weight and says_something)

    def message(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **self.details}


def holds_turns(cell: object) -> bool:
    """Whether a cell is meant as a conversation, sound or not."""
    if isinstance(cell, str) and not cell.lstrip().startswith("["):
        return False
    try:
        messages = structured(cell, "")
    except BadRecordError:
        return False
    first = messages[0] if isinstance(messages, list) and messages else None
    return isinstance(first, dict) and any(_key(name) in ("role", "from") for name in first)


def turns_of(cell: object, column: str) -> tuple[Turn, ...]:
    if isinstance(cell, str) and _RENDERED.match(cell):
        raise BadRecordError(
            f"column {quoted(column)} holds text that a chat template has rendered, not a list of "
            "turns. Give it as --text_column"
        )
    messages = structured(cell, f"column {quoted(column)}")
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise BadRecordError(
            f'{quoted(column)} is not a list of turns with "role" and "content". Correct it'
        )
    return tuple(_turn(each, f"turn {number}") for number, each in enumerate(messages, 1))


def tools_of(cell: object) -> list[dict[str, Any]] | None:
    tools = structured(cell, 'column "tools"')
    if not tools:
        return None
    tools = [structured(each, "a tool") for each in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(each, dict) for each in tools):
        raise BadRecordError('"tools" is not a list of JSON schemas. Correct it')
    # ShareGPT leaves out the wrapper that templates look for.
    return [
        {"type": "function", "function": each} if "name" in each and "type" not in each else each
        for each in tools
    ]


def structured(cell: object, what: str) -> Any:
    """Returns a cell's list or object. A table holds it as JSON, or as a Python literal."""
    if isinstance(cell, str):
        cell = _parsed(cell.strip(), what) if cell.strip() else None
    elif isinstance(cell, float) and cell != cell:  # how pandas leaves a cell empty
        return None
    check_nested(cell, what)
    return cell


def _parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text, strict=False, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    try:
        with warnings.catch_warnings(action="error"):  # a doubtful escape
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise BadRecordError(f"{what} is not valid JSON ({cause}). Correct it") from None


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(members)) < len(members):
        raise BadRecordError("an object has two fields of one name. Remove one")
    return fields


def _key(name: object) -> str:
    return column_key(str(name))


def _turn(message: dict[str, Any], what: str) -> Turn:
    fields = {_key(name): value for name, value in message.items() if value is not None}
    speaker = str(fields.get("role", fields.get("from", ""))).strip().lower()
    if speaker not in _ROLES:
        # A template would print it as it is, and a misspelt assistant would never be learnt.
        cause = f"has the unknown role {quoted(speaker)}" if speaker else 'has no "role"'
        raise BadRecordError(f"{what} {cause}. Use system, user, assistant or tool")
    role, content = _ROLES[speaker], fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if speaker == "function_call":
        content, calls = None, content
    details = {name: value for name, value in fields.items() if name not in _OWN_FIELDS}
    if calls := structured(calls, f"the tool call of {what}"):
        listed = calls if isinstance(calls, list) else [calls]
        details["tool_calls"] = [_call(call, what) for call in listed]
    elif content is None:
        raise BadRecordError(f'{what} has no "content". Add it')
    if (weight := fields.get("weight", 1)) not in (0, 1):
        raise BadRecordError(f'{what} has a "weight" other than 0 or 1. Correct it')
    return Turn(role, _text(content, role, what), details, int(weight))


def _text(content: object, role: str, what: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        parts = [part.get("text") if _is_text_part(part) else part for part in content]
        if all(isinstance(part, str) for part in parts) and (role != "tool" or parts != content):
            return "".join(map(str, parts))
    if role == "tool" or isinstance(content, int | float):
        return json.dumps(content, ensure_ascii=False)
    raise BadRecordError(f"{what} holds something other than text, such as an image. Remove it")


def _is_text_part(part: object) -> bool:
    kinds = ("text", "input_text", "output_text")
    return isinstance(part, dict) and "text" in part and part.get("type", "text") in kinds


def _call(call: object, what: str) -> dict[str, Any]:
    """Templates write the arguments out as JSON, so text that is JSON already is parsed first."""
    call = structured(call, f"a tool call of {what}")
    function = call.get("function", call) if isinstance(call, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(name, str):
        raise BadRecordError(f'a tool call of {what} has no "name". Add it')
    given = function.get("arguments", function.get("parameters"))
    arguments = structured(given, f'"arguments" in {what}')
    if set(function) - {"name", "arguments", "parameters", "id", "type", "index"}:
        raise BadRecordError(f'a tool call of {what} has more than "name" and "arguments". Mend it')
    identity = {} if call.get("id") is None else {"id": call["id"]}
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    return {**identity, "type": "function", "function": function}
