"""In Trainer, no record changes how another is read, drawn or rounded."""

import json
import random

import datasets
import numpy as np
import pytest
import torch
import transformers

import truetune
from tests.compat.trainer.test_private import NORM, ONE_STEP, Regressor, by_definition, point_sets
from tests.models.tiny import WORDS
from tests.training.by_hand import assert_same_update, flat
from truetune.compat.trainer.dataset_view import DatasetView
from truetune.errors import InputError, PrivacyError

SEEDED = ONE_STEP | {"insecure_privacy_seed": 1}


def noiseless_sum(arguments, given, data, **fields):
    """Every record is drawn."""
    args = arguments(**SEEDED | {"global_batch_size": len(data)} | fields)
    trainer = truetune.Trainer(args=args, **given | {"train_dataset": data, "eval_dataset": None})
    before = flat(trainer.model)
    trainer.train()
    return (before - flat(trainer.model)) * len(data)


def tokens_of(arguments, given, data, **fields):
    args = arguments(**ONE_STEP | fields)
    trainer = truetune.Trainer(args=args, **given | {"train_dataset": data, "data_collator": None})
    return (
        trainer._data_builder().for_training(DatasetView.of(data, "train_dataset"))[1].source.items
    )


def test_a_model_that_feels_padding_is_never_padded_in_half_precision(workshop, arguments, capsys):
    def moved(lengths):
        transformers.set_seed(0)
        model = transformers.AutoModelForQuestionAnswering.from_pretrained(workshop.model("bert"))
        answer = {"start_positions": 1, "end_positions": 2}
        rows = [{"input_ids": [7] * n, "attention_mask": [1] * n, **answer} for n in lengths]
        given = {"model": model, "data_collator": transformers.default_data_collator}
        return noiseless_sum(arguments, given, rows, bf16=True)

    lengths = [20, 21, 22] * 7
    assert (moved([*lengths, 32]) - moved(lengths)).norm() <= NORM * 1.001
    assert capsys.readouterr().out.count("Padding changes this model's answers") == 2


def test_a_record_with_other_inputs_is_named(parts, arguments):
    rows = parts("llama")["train_dataset"].to_list()
    rows[3]["position_ids"] = list(range(len(rows[3]["input_ids"])))
    given = parts("llama") | {"data_collator": transformers.default_data_collator}
    with pytest.raises(PrivacyError, match=r"Record 3 gives the model .*position_ids"):
        noiseless_sum(arguments, given, rows)


def test_a_new_record_changes_no_other_records_augmentation(arguments):
    def jittered(rows):
        batch = transformers.default_data_collator(rows)
        noise = random.random() + np.random.rand() + torch.rand(3)
        return batch | {"points": batch["points"] + 5 * noise}

    def moved(count):
        data = point_sets([2] * 12)
        data[-1]["input_ids"] = [5]  # as the longest, it is collated before the others
        data = data[:count]
        return noiseless_sum(arguments, {"model": Regressor(), "data_collator": jittered}, data)

    assert NORM / 10 < (moved(12) - moved(11)).norm() <= NORM * 1.001


def test_the_stock_masking_collator_is_refused_only_with_a_seed_of_its_own(workshop, arguments):
    def train(seed):
        tokenizer = transformers.AutoTokenizer.from_pretrained(workshop.model("bert"))
        tokenizer.mask_token = "<unk>"
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, seed=seed)
        model = transformers.AutoModelForMaskedLM.from_pretrained(workshop.model("bert"))
        data = [dict(tokenizer(" ".join(WORDS[k : k + 18]))) for k in range(6)]
        return noiseless_sum(arguments, {"model": model, "data_collator": collator}, data)

    assert train(None).norm() > NORM / 10
    with pytest.raises(PrivacyError, match=r"data_collator.* keeps state.*`seed=`"):
        train(42)


def test_a_random_template_is_drawn_for_each_record_in_secret(parts, arguments):
    given = parts("llama") | {"formatting_func": lambda row: f"{random.choice(WORDS)} {row['a']}"}
    rows = [{"a": word} for word in WORDS]

    def tokens(data, **fields):
        transformers.set_seed(0)
        return tokens_of(arguments, given, data, **fields)

    seeded = {"insecure_privacy_seed": 1}
    assert list(tokens([*rows, {"a": "w1"}], **seeded))[:-1] == list(tokens(rows, **seeded))
    first, second = tokens(rows), tokens(rows)
    assert list(first) != list(second)
    assert first.fingerprint == second.fingerprint  # so that the run can be resumed
    own = random.Random(42)
    given["formatting_func"] = lambda row: own.choice(WORDS)
    with pytest.raises(PrivacyError, match=r"formatting_func.* keeps state"):
        tokens(rows)


def chat(arguments, **more):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    turns = [{"role": "user", "content": "w1"}, {"role": "assistant", "tool_calls": [call]}]
    tools = [{"name": "f", "parameters": {"properties": {key: {"type": "x"} for key in arguments}}}]
    return {"messages": turns, "tools": tools, "chat_template_kwargs": {"tone": "dry"}} | more


def test_a_table_lends_no_record_anothers_keys_order_or_types(parts, arguments, monkeypatch):
    given, rendered = parts("llama"), []
    tokenizer = given["processing_class"]
    tokenizer.chat_template = "{{ messages | tojson }} {{ tools | tojson }} {{ ward is defined }}"
    render = tokenizer.apply_chat_template

    def recording(turns, **options):
        rendered.append(render(turns, tokenize=False, **options))
        return render(turns, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", recording)
    usual = chat({"city": "Oslo", "days": 2})
    odd = chat({"days": 1.5, "diagnosis": {"code": "B20"}}, chat_template_kwargs={"ward": 3})
    texts = []
    for rows in ([usual], [odd, usual]):
        tokens_of(arguments, given, datasets.Dataset.from_list(rows))
        texts.append(rendered[-1])
    assert texts[0] == texts[1]
    assert '"arguments": {"city": "Oslo", "days": 2}' in texts[1]


@pytest.mark.parametrize("place", [0, 2])
def test_one_records_extra_columns_change_no_other_record(parts, arguments, place):
    def table(rows):
        names = dict.fromkeys(name for row in rows for name in row)
        return datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in names})

    given, rows = parts("llama"), [{"text": word} for word in WORDS[:3]]
    expected = list(tokens_of(arguments, given, table(rows)))
    rows.insert(place, {"prompt": "w5 ", "completion": "w6"})
    found = list(tokens_of(arguments, given, table(rows)))
    assert found[:place] + found[place + 1 :] == expected
    rows[place] = {"messages": [{"role": "user", "content": "w1"}]}
    with pytest.raises(InputError, match=rf"train_dataset\[{place}\] holds a conversation"):
        tokens_of(arguments, given, table(rows))


def test_formatting_func_sees_only_a_records_own_fields(parts, arguments):
    given = parts("llama")
    given["formatting_func"] = lambda row: f"{WORDS[len(row)]} {row['note'] or 'w9'}"
    data = datasets.Dataset.from_dict({"text": ["w1", "w2"], "note": [None, "w3"]})
    found = [item.input_ids[1:3] for item in tokens_of(arguments, given, data)]
    words = given["processing_class"].convert_tokens_to_ids
    assert found == [words(["w1", "w9"]), words(["w2", "w3"])]


WHO = ["ann", "ann", "bo", "cy", "ann", "cy", "di", "bo", "ed", "fi"]
USERS = [[0, 1, 4], [2, 7], [3, 5], [6], [8], [9]]


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert", "texts", "points"])
def test_each_users_mean_gradient_is_clipped_once(parts, arguments, capsys, tmp_path, name):
    if name == "points":
        collator, rows = transformers.default_data_collator, point_sets([2] * 10)
        given = {"model": Regressor(), "data_collator": collator}
        data = [row | {"who": who} for row, who in zip(rows, WHO, strict=True)]
    else:
        given = parts("llama" if name == "texts" else name)
        tokenizer, data = given["processing_class"], given["train_dataset"].add_column("who", WHO)
        collator = given["data_collator"] or transformers.DataCollatorWithPadding(tokenizer)
        rows = [{k: v for k, v in row.items() if k not in ("text", "who")} for row in data]
    if name == "texts":
        texts = [" ".join(WORDS[k : 2 * k + 2]) for k in range(10)]
        data, given["data_collator"] = datasets.Dataset.from_dict({"text": texts, "who": WHO}), None
        ids = [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in texts]
        rows = [{"input_ids": each, "labels": each} for each in ids]

    def mean_loss(model, user):
        losses = [model(**collator([rows[record]]))["loss"] for record in user["records"]]
        return sum(losses) / len(losses)

    expected = by_definition(given["model"], mean_loss, [{"records": own} for own in USERS])
    args = arguments(**ONE_STEP | {"global_batch_size": 6}, user_column="who")
    trainer = truetune.Trainer(args=args, **given | {"train_dataset": data, "eval_dataset": None})
    before = flat(trainer.model)
    trainer.train()
    assert_same_update(flat(trainer.model) - before, expected)
    assert "one example at a time" not in capsys.readouterr().out
    assert json.loads((tmp_path / "out" / "privacy.json").read_text())["unit"] == "user"


def test_a_new_user_moves_a_half_precision_step_by_one_clipping_norm(parts, arguments):
    def moved(who):
        given = parts("bert")
        data = given["train_dataset"].select(range(len(who))).add_column("who", who)
        fields = {"user_column": "who", "max_records_per_user": 2, "bf16": True}
        users = len(set(who))
        step = noiseless_sum(arguments, given, data, global_batch_size=users, **fields)
        return step * users / len(who)

    assert NORM / 10 < (moved([*WHO[:8], "zed", "zed"]) - moved(WHO[:8])).norm() <= NORM * 1.001


@pytest.mark.parametrize(
    ("sizes", "who", "message"),
    [
        ([2] * 4, {}, r'user_column is "who", but train_dataset\[0\] has only points, labels'),
        ([2] * 4, {"who": ""}, r"train_dataset\[0\]: the user's name is empty"),
        ([2, 2, 2, 3], {"who": "ann"}, "have one user, so they must share a batch"),
    ],
)
def test_users_that_cannot_be_protected_are_refused(arguments, sizes, who, message):
    given = {"model": Regressor(), "data_collator": transformers.default_data_collator}
    data = [row | who for row in point_sets(sizes)]
    with pytest.raises((InputError, PrivacyError), match=message):
        noiseless_sum(arguments, given, data, user_column="who", global_batch_size=1)
