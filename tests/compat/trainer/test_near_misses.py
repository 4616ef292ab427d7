"""An argument that is nearly right does what the user meant, or the message names the cause."""

from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import transformers

import truetune
from tests.compat.trainer.test_beside_transformers import CHATS, TEMPLATE
from tests.models.tiny import records
from truetune.errors import InputError

TEXTS = records("text")


@pytest.fixture
def chatting(parts, arguments):
    def trainer_on(data, **fields):
        given = parts("llama") | {"train_dataset": data, "data_collator": None}
        given["processing_class"].chat_template = TEMPLATE
        return truetune.SFTTrainer(args=arguments(max_steps=1, **fields), **given)

    return trainer_on


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("notes.jsonl", 'train_dataset is the name "notes.jsonl", not its records'),
        (Path("notes"), 'train_dataset is the name "notes"'),
        (pd.DataFrame(TEXTS), "from_pandas"),
        (torch.utils.data.DataLoader(TEXTS), "is a DataLoader. Pass its dataset"),
        ({"text": ["w1", "w2"]}, "dict of columns: text"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(TEXTS)), "several splits: train"),
        (["w1 w2"], r"train_dataset\[0\] is a str. Give each record as a dict"),
        ([{"messages": "<s> w1 w0 w2 </s>"}], 'rendered it, make it the column "text"'),
        ([{"messages": ["w1", "w2"]}], "each message must be a dict"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_not_a_data_set_is_named(chatting, data, message):
    with pytest.raises(InputError, match=message):
        chatting(data).train()


def test_a_path_to_evaluate_on_is_named(chatting):
    with pytest.raises(InputError, match=r'eval_dataset is the name "dev\.csv"'):
        chatting(TEXTS).evaluate("dev.csv")


def test_a_path_for_eval_dataset_is_named_before_training(parts, arguments):
    given = parts("bert") | {"eval_dataset": "dev.csv"}
    with pytest.raises(InputError, match=r'eval_dataset is the name "dev\.csv"'):
        truetune.Trainer(args=arguments(eval_strategy="epoch"), **given).train()
    assert not hasattr(given["model"], "_truetune_history")


def test_rendered_text_has_the_tokens_of_its_conversation(chatting):
    trainer = chatting(None)
    render = trainer.processing_class.apply_chat_template
    texts = [{"text": render(turns, tokenize=False)} for turns in CHATS[:4]]
    chats = [{"messages": turns} for turns in CHATS[:4]]
    assert trainer.evaluate(texts)["eval_loss"] == trainer.evaluate(chats)["eval_loss"]
    with pytest.raises(InputError, match='pass the "messages" instead'):
        chatting(texts, assistant_only_loss=True).train()


def test_a_message_that_is_rendered_already_is_named(chatting):
    trainer = chatting(None)
    tokenizer, (question, answer) = trainer.processing_class, CHATS[0]
    tokenizer.chat_template = "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
    rendered = question | {"content": tokenizer.apply_chat_template([question], tokenize=False)}
    mention = question | {"content": "w1 [INST] w2"}
    trainer.train_dataset = [{"messages": [turn, answer]} for turn in (mention, rendered)]
    with pytest.raises(InputError, match=r"train_dataset\[1\]: a message is already rendered"):
        trainer.train()


def test_a_plain_answer_to_a_conversation_is_the_assistants(chatting):
    trainer = chatting(None)
    plain = [{"prompt": turns[:1], "completion": turns[1]["content"]} for turns in CHATS[:4]]
    chats = [{"prompt": turns[:1], "completion": turns[1:]} for turns in CHATS[:4]]
    assert trainer.evaluate(plain)["eval_loss"] == trainer.evaluate(chats)["eval_loss"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"processing_class": "gpt2"}, r'from_pretrained\("gpt2"\)'),
        ({"data_collator": transformers.DataCollatorWithPadding}, "data_collator is a class"),
        ({"peft_config": {"r": 4}}, "peft_config is a dict"),
    ],
)
def test_other_arguments_of_the_wrong_kind_are_named(parts, arguments, given, message):
    with pytest.raises(InputError, match=message):
        truetune.Trainer(args=arguments(), **parts("bert") | given)
