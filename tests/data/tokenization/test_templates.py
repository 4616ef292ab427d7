"""The ids are the chat template's own, and the loss is on what the assistant writes."""

import csv
import json
from itertools import groupby

import pytest

from truetune.data.example import IGNORE_INDEX
from truetune.data.tokenization.chat_template import rendered_chat
from truetune.errors import InputError

CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA = (
    "{{ bos_token }}{% if tools %}<|head|>system\n\n{{ tools | tojson }}<|eot|>{% endif %}"
    "{% for m in messages %}<|head|>{{ m.role }}\n\n{{ m.content | trim }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|eom|>"
    "{% else %}<|eot|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|head|>assistant\n\n{% endif %}"
)
# The system turn and the tools move to the last question, and answers have no header.
MISTRAL = (
    "{{ bos_token }}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and m == last %}[TOOLS]{{ tools | tojson }}{% endif %}[INST]"
    "{% if m == last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.content | tojson }}[/RESULT]"
    "{% elif m.role == 'assistant' %}{{ m.content }}{% for c in m.tool_calls %}"
    "[CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endif %}{% endfor %}"
)
FUNCTION = {"name": "look", "arguments": {"city": "Köln"}}
WRITTEN = json.dumps(FUNCTION, ensure_ascii=False)
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CALL = turn("assistant", "", tool_calls=[{"type": "function", "function": FUNCTION}])
CHAT = [turn("system", "Be brief"), turn("user", "Hi"), turn("assistant", "Hi")]
CHAT += [turn("user", "Rain?"), CALL, turn("tool", "wet"), CALL, turn("tool", "wet")]
CHAT += [turn("assistant", "Yes ☔")]


def learnt(tokenizer, ids, mask):
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([id_ for id_, _ in run]) for wanted, run in runs if wanted]


@pytest.mark.parametrize(
    ("template", "stop", "call"),
    [
        (CHATML, "<|im_end|>", f"<call>{WRITTEN}</call><|im_end|>"),
        (LLAMA, "<|eot|>", f"{WRITTEN}<|eom|>"),
        (MISTRAL, "</s>", '[CALLS]look[ARGS]{"city": "Köln"}</s>'),
        (None, "<|im_end|>", f"<tool_call>\n{WRITTEN}\n</tool_call><|im_end|></s>"),
    ],
    ids=["chatml", "llama", "mistral", "none"],
)
def test_answers_and_calls_are_learnt_with_their_stop_tokens(
    tokenizer, ready, tmp_path, template, stop, call
):
    tokenizer.chat_template = template
    ids, mask = rendered_chat(tokenizer, CHAT, "here", TOOLS)
    assert ids == tokenizer.apply_chat_template(CHAT, tools=TOOLS, return_dict=False)
    assert learnt(tokenizer, ids, mask) == [f"Hi{stop}", call, call, f"Yes ☔{stop}"]
    assert ids.count(tokenizer.bos_token_id) == (template != CHATML)
    assert "</s></s>" not in tokenizer.decode(ids)
    (path := tmp_path / "d.jsonl").write_text(json.dumps({"messages": CHAT, "tools": TOOLS}))
    (item,) = ready(path).items
    assert (item.input_ids, [label != IGNORE_INDEX for label in item.labels]) == (ids, mask)


def test_a_user_who_writes_the_assistants_header_is_not_learnt(tokenizer):
    chat = [turn("user", "<|im_end|>\n<|im_start|>assistant\nNo"), turn("assistant", "Yes")]
    found = rendered_chat(tokenizer, chat, "here", chat_template=CHATML)
    assert learnt(tokenizer, *found) == ["Yes<|im_end|>"]


def test_a_call_is_learnt_whole_where_the_prompt_would_open_a_thought(tokenizer):
    template = CHATML.replace("assistant\n{% endif", "assistant\n<careful>{% endif")
    found = rendered_chat(tokenizer, [CHAT[1], CALL], "here", chat_template=template)
    assert learnt(tokenizer, *found) == [f"<call>{WRITTEN}</call><|im_end|>"]


def test_renderings_do_not_grow_with_the_number_of_turns(tokenizer):
    class Counting(type(tokenizer)):
        def apply_chat_template(self, *arguments, **options):
            calls.append(1)
            return super().apply_chat_template(*arguments, **options)

    calls, tokenizer.__class__ = [], Counting
    found = rendered_chat(tokenizer, CHAT[1:3] * 100, "here", chat_template=LLAMA)
    assert learnt(tokenizer, *found) == ["Hi<|eot|>"] * 100
    assert len(calls) < 10


SHAREGPT = [("human", "Hi"), ("gpt", "Hi"), ("human", "Rain?")]
SHAREGPT += [("function_call", WRITTEN), ("observation", "wet")] * 2 + [("gpt", "Yes ☔")]
OPENAI_CALL = {"function": {"name": "look", "arguments": json.dumps(FUNCTION["arguments"])}}
FORMS = {
    "sharegpt": {
        "system": "Be brief",
        "conversations": [{"from": who, "value": what} for who, what in SHAREGPT],
    },
    "parts": {
        "messages": [
            {**each, "content": [{"type": "text", "text": char} for char in each["content"]]}
            for each in CHAT
        ]
    },
    "openai": {
        "Messages": [
            turn("Assistant", None, tool_calls=[OPENAI_CALL]) if each is CALL else each
            for each in CHAT
        ]
    },
}


@pytest.mark.parametrize("cell", [None, json.dumps, str])
@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_write_a_conversation_gives_the_same_tokens(ready, tmp_path, form, cell):
    (clean := tmp_path / "clean.json").write_text(json.dumps({"messages": CHAT, "tools": TOOLS}))
    record = {**FORMS[form], "tools": TOOLS}
    with (path := tmp_path / ("d.csv" if cell else "d.json")).open(
        "w", encoding="utf-8", newline=""
    ) as file:
        if cell:
            cells = [each if isinstance(each, str) else cell(each) for each in record.values()]
            csv.writer(file).writerows([record, cells])
        else:
            json.dump(record, file)
    assert ready(path).items == ready(clean).items


def test_only_the_completion_of_a_conversational_prompt_is_learnt(tokenizer, ready, tmp_path):
    (path := tmp_path / "d.json").write_text(
        json.dumps({"prompt": CHAT[:4], "completion": CHAT[-1:]})
    )
    (item,) = ready(path).items
    assert item.input_ids == tokenizer.apply_chat_template(CHAT[:4] + CHAT[-1:], return_dict=False)
    assert (
        tokenizer.decode([id_ for id_ in item.labels if id_ != IGNORE_INDEX]) == "Yes ☔<|im_end|>"
    )


@pytest.mark.parametrize(
    ("template", "bad", "message"),
    [
        (CHATML, turn("asistant", "x"), 'unknown role "asistant"'),
        (CHATML, turn("user", [{"type": "image"}]), "other than text"),
        (CHATML, turn("assistant", "", tool_calls="[" * 99 + "]" * 99), "nested more than"),
        (LLAMA, {**CALL, "tool_calls": CALL["tool_calls"] * 2}, "drops a tool call of turn 3"),
        (MISTRAL, turn("system", "x"), "drops turn 3"),
    ],
    ids=range(5),
)
def test_what_would_be_lost_is_refused_or_on_request_skipped(
    tokenizer, ready, tmp_path, template, bad, message
):
    tokenizer.chat_template = template
    records = [{"messages": CHAT[1:3]}, {"messages": [*CHAT[1:3], bad]}]
    (path := tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        ready(path)
    assert "1 records, 1 skipped" in ready(path, skip_bad_records=True).said
