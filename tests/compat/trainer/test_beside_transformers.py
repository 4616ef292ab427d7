"""Scripts give the results that they gave before their import was changed."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
import trl
from datasets import Dataset

import truetune
from tests.compat.trainer.scripts import WRITTEN_FOR, curve, log_of
from tests.models.tiny import LABELS, records

TEMPLATE = (
    "{% for turn in messages %}{% if turn.role == 'user' %}<s> {{ turn.content }} {% else %}w0 "
    "{% generation %}{{ turn.content }} </s>{% endgeneration %} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}w0 {% endif %}"
)
PAIRS = 4 * records("pairs")
CHATS = [
    [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["completion"]}]
    for r in PAIRS
]


@pytest.fixture
def chat_model(workshop, tmp_path):
    folder = shutil.copytree(workshop.model("llama"), tmp_path / "chat_model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def assert_same_curves(ours, theirs, names=("loss", "learning_rate", "grad_norm", "step")):
    assert len(curve(theirs, "loss")) > 2
    for name in names:
        assert curve(ours, name) == pytest.approx(curve(theirs, name), abs=1e-4, rel=1e-4), name


@pytest.mark.parametrize("script", WRITTEN_FOR)
def test_the_example_scripts_give_the_same_curves(script, workshop, chat_model, tmp_path):
    labelled = [f"{r['text']},{LABELS.index(r['label']) % 2}" for r in 4 * records("labelled")]
    model, lines = {
        "classify": (workshop.model("bert"), ["sentence,label", *labelled]),
        "describe": (workshop.model("t5"), ["mr,ref", *(",".join(r.values()) for r in PAIRS)]),
        "chat": (chat_model, [json.dumps({"messages": 2 * turns}) for turns in CHATS]),
    }[script]
    (data := tmp_path / "data.txt").write_text("\n".join(lines))
    ours, theirs = (
        log_of(script, library, model, data, data, tmp_path / library)
        for library in ("truetune", WRITTEN_FOR[script])
    )
    assert_same_curves(ours, theirs)
    assert_same_curves(ours, theirs, ("eval_accuracy", "eval_bleu"))


def _weighted(outputs, labels, num_items_in_batch=None):
    weight = torch.tensor([1.0, 2.0, 5.0])
    return torch.nn.functional.cross_entropy(outputs.logits, labels, weight)


@pytest.mark.parametrize(
    ("name", "fields", "given"),
    [
        ("llama", {"gradient_accumulation_steps": 2, "logging_steps": 2}, {}),
        ("mixtral", {"per_device_train_batch_size": 1, "max_steps": 4}, {}),
        ("llama", {"label_smoothing_factor": 0.1, "dataloader_drop_last": True}, {}),
        ("t5", {"optim": "adafactor", "train_sampling_strategy": "sequential"}, {}),
        ("bert", {"data_seed": 3, "logging_strategy": "epoch"}, {"compute_loss_func": _weighted}),
        (
            "bert",
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-3}},
            {"optimizer_cls_and_kwargs": (torch.optim.RMSprop, {"lr": 1e-2, "eps": 1e-3})},
        ),
    ],
)
def test_transformers_own_arguments_mean_the_same(parts, arguments, name, fields, given):
    logs = []
    for library in (truetune, transformers):
        args = arguments(transformers.TrainingArguments, library.__name__, **fields)
        trainer = library.Trainer(args=args, **parts(name), **given)
        trainer.train()
        logs.append(trainer.state.log_history)
    assert_same_curves(*logs, names=("loss", "learning_rate", "step", "train_loss"))


@pytest.mark.parametrize(
    ("rows", "fields", "given"),
    [
        ([{"body": r["prompt"]} for r in PAIRS], {"dataset_text_field": "body"}, {}),
        ([{**r, "completion": " " + r["completion"]} for r in PAIRS], {"max_length": 7}, {}),
        (
            [{"a": r["prompt"]} for r in PAIRS],
            {},
            {"formatting_func": lambda row: f"w1 {row['a']}"},
        ),
        ([{"messages": 2 * turns} for turns in CHATS], {"assistant_only_loss": True}, {}),
        ([{"prompt": turns[:1], "completion": turns[1:]} for turns in CHATS], {}, {}),
        (
            [{"input_ids": [5, 6, k], "completion_mask": [0, 0, 1]} for k in range(5, 25)],
            {"completion_only_loss": True},
            {},
        ),
    ],
    ids=["text", "pairs", "formatted", "assistant", "chat pairs", "tokens"],
)
def test_records_are_tokenised_as_by_trl(chat_model, arguments, rows, fields, given):
    logs = []
    for library in (truetune, trl):
        args = arguments(trl.SFTConfig, library.__name__, bf16=False, max_steps=3, **fields)
        data = Dataset.from_list(rows)
        trainer = library.SFTTrainer(str(chat_model), args, train_dataset=data, **given)
        trainer.train()
        logs.append(trainer.state.log_history)
    assert_same_curves(*logs)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_predictions_come_in_the_order_of_the_data(parts, arguments, name):
    found, expected = (
        library.Trainer(args=arguments(library.TrainingArguments), **given).predict(data)
        for library in (truetune, transformers)
        for given in [parts(name)]
        for data in [given["train_dataset"]]
    )
    assert np.array_equal(found.label_ids, expected.label_ids)
    real = expected.label_ids != -100
    assert np.allclose(found.predictions[real], expected.predictions[real], atol=1e-5)


def test_callbacks_are_told_the_same_events_in_the_same_order(parts, arguments):
    class Listener(transformers.TrainerCallback):
        def __init__(self):
            self.heard = []

        def __getattribute__(self, name):
            if not name.startswith("on_") or name == "on_prediction_step":
                return super().__getattribute__(name)
            return lambda args, state, *_, **__: self.heard.append((name, state.global_step))

    listeners = Listener(), Listener()
    for library, listener in zip((truetune, transformers), listeners, strict=True):
        cadence = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_steps": 4}
        args = arguments(library.TrainingArguments, library.__name__, num_train_epochs=2, **cadence)
        library.Trainer(args=args, callbacks=[listener], **parts("bert")).train()
    assert listeners[0].heard == listeners[1].heard
