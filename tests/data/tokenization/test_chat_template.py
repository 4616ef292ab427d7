"""Only the assistant's turns, and the token that ends each, are supervised."""

import json

import pytest
import transformers

from tests.models.tiny import VOCABULARY
from tests.tasks.encoding import tokenize
from truetune.data.example import IGNORE_INDEX
from truetune.data.reading.columns import Columns
from truetune.data.reading.scan import read_examples
from truetune.data.reading.sources import Source
from truetune.errors import InputError

SPACED = (
    "{% for m in messages %}"
    "<s> {{ 'w0' if m.role == 'user' else 'w1' }} {{ m.content }} </s> {% endfor %}"
)
WORD_OF = {number: word for word, number in VOCABULARY.items()}


@pytest.fixture
def item_of(workshop, tmp_path):
    def item(contents, template=SPACED, max_length=99):
        roles = ["user", "assistant"] * len(contents)
        messages = [
            {"role": role, "content": text} for role, text in zip(roles, contents, strict=False)
        ]
        (path := tmp_path / "chats.jsonl").write_text(json.dumps({"id": 1, "messages": messages}))
        tokenizer = transformers.AutoTokenizer.from_pretrained(workshop.model("llama"))
        tokenizer.chat_template = template
        return tokenize(read_examples(Source(path), Columns()), tokenizer, "causal_lm", max_length)[
            0
        ]

    return item


def supervised(item):
    return " ".join(WORD_OF[label] for label in item.labels if label != IGNORE_INDEX)


def test_an_answer_is_found_by_its_place_and_not_by_its_words(item_of):
    item = item_of(["w1 w5", "w1", "w1", "w5 w6"])
    assert supervised(item) == "w1 </s> w5 w6 </s>"
    assert [place for place, label in enumerate(item.labels) if label != IGNORE_INDEX] == [
        7,
        8,
        15,
        16,
        17,
    ]


def test_a_model_with_no_template_gets_chatml_and_learns_to_stop(item_of):
    item = item_of([" w2 ", " w3 w4 "], template=None)
    assert supervised(item) == "w3 w4 <unk> </s>"
    assert item.input_ids.count(VOCABULARY["<s>"]) == 1


def test_tokens_do_not_depend_on_the_day(item_of):
    dated = "{{ 'w7' if strftime_now('%Y') == '2025' else 'w8' }} " + SPACED
    assert item_of(["w2", "w3"], dated).input_ids[0] == VOCABULARY["w7"]


def test_a_long_opening_gives_way_to_the_answer(item_of):
    item = item_of(["w2 " * 30, "w3 w4"], max_length=8)
    assert (supervised(item), len(item.input_ids), item.truncated) == ("w3 w4 </s>", 8, True)


def test_a_conversation_that_cannot_be_used_is_named(item_of):
    with pytest.raises(InputError, match=r"line 1.*no turn has the role"):
        item_of(["w2"])
    with pytest.raises(InputError, match=r"line 1.*template refuses it: no"):
        item_of(["w2", "w3"], template="{{ raise_exception('no') }}")
