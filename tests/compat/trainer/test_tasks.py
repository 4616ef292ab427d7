"""Tags, several labels, numbers and images, as Hugging Face's example scripts give them."""

import copy
import dataclasses
import json
from types import SimpleNamespace

import datasets
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image

import truetune
from tests.compat.trainer.test_private import NORM, ONE_STEP, by_definition
from tests.models.tiny import LABELS, records
from tests.training.by_hand import assert_same_update, flat, trained_weights
from truetune.cli import main
from truetune.errors import InputError, PrivacyError

USERS = ["a", "b", "a", "c", "b", "d", "e", "e", "f", "f"]
NAMES = {"id2label": dict(enumerate(LABELS))}
TEXTS = [record["text"] for record in records("text")]
ORDINARY = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 1, "max_grad_norm": 0}
ORDINARY |= {"global_batch_size": 10}
BY_USER = ONE_STEP | {"user_column": "user", "max_records_per_user": 2, "global_batch_size": 6}


def _of_texts(workshop, auto, labels, cells, collator=tf.DataCollatorWithPadding, **head):
    tf.set_seed(0)
    steady = {"attention_probs_dropout_prob": 0.0}
    model = auto.from_pretrained(workshop.model("roberta"), **head, **steady)
    tokenizer = tf.AutoTokenizer.from_pretrained(workshop.model("roberta"))
    rows = [
        {**tokenizer(text), "labels": label, "user": user}
        for text, label, user in zip(TEXTS, labels, USERS, strict=True)
    ]
    return SimpleNamespace(
        model=model,
        processor=tokenizer,
        collator=collator(tokenizer),
        data=datasets.Dataset.from_list(rows),
        fields={},
        cells=cells,
        lora={"task_type": "TOKEN_CLS" if "Token" in auto.__name__ else "SEQ_CLS"},
    )


def token_classification(workshop):
    words = [text.split() for text in TEXTS]
    tags = [[int(word[1:]) % 3 for word in each] for each in words]
    cells = [
        {"tokens": each, "tags": [LABELS[tag] for tag in own]}
        for each, own in zip(words, tags, strict=True)
    ]
    auto, collator = tf.AutoModelForTokenClassification, tf.DataCollatorForTokenClassification
    return _of_texts(workshop, auto, [[-100, *own, -100] for own in tags], cells, collator, **NAMES)


def multi_label(workshop):
    hot = [[float(k >> bit & 1) for bit in range(3)] for k in range(10)]
    cells = [
        {"text": text, "labels": [name for name, on in zip(LABELS, own, strict=True) if on]}
        for text, own in zip(TEXTS, hot, strict=True)
    ]
    return _of_texts(workshop, tf.AutoModelForSequenceClassification, hot, cells, **NAMES)


def regression(workshop):
    scores = [-100.0, *(k / 4 for k in range(9))]  # Here -100 is a number like any other.
    cells = [{"text": text, "label": score} for text, score in zip(TEXTS, scores, strict=True)]
    return _of_texts(workshop, tf.AutoModelForSequenceClassification, scores, cells, num_labels=1)


def image_classification(workshop):
    tf.set_seed(0)
    folder = workshop.folder / "resnet_and_images"
    pixels = np.random.randint(256, size=(10, 9, 12, 3))
    paths = [str(folder / f"{k}.png") for k in range(10)]
    if not folder.exists():
        config = tf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
        tf.ResNetModel(config).save_pretrained(folder)
        for path, each in zip(paths, pixels, strict=True):
            Image.fromarray(each.astype(np.uint8)).save(path)
    processor = tf.ViTImageProcessorPil(size={"height": 8, "width": 8})

    def transform(rows):
        rows["pixel_values"] = list(processor(rows["image"], return_tensors="pt")["pixel_values"])
        return rows

    def collate_fn(rows):
        pixel_values = torch.stack([row["pixel_values"] for row in rows])
        return {"pixel_values": pixel_values, "labels": torch.tensor([r["label"] for r in rows])}

    table = datasets.Dataset.from_dict(
        {"image": paths, "label": [k % 3 for k in range(10)], "user": USERS}
    )
    table = table.cast_column("image", datasets.Image())
    tf.set_seed(0)
    return SimpleNamespace(
        model=tf.AutoModelForImageClassification.from_pretrained(folder, **NAMES),
        processor=processor,
        collator=collate_fn,
        data=table.cast_column("label", datasets.ClassLabel(names=LABELS)).with_transform(
            transform
        ),
        fields={"remove_unused_columns": False},
        cells=[{"image": path, "label": LABELS[k % 3]} for k, path in enumerate(paths)],
        lora={"target_modules": ["convolution"], "modules_to_save": ["classifier"]},
    )


TASKS = [token_classification, multi_label, regression, image_classification]


def trainer_of(script, arguments, fields, **more):
    given = {"train_dataset": script.data, "data_collator": script.collator}
    given |= {"processing_class": script.processor, "model": script.model}
    return truetune.Trainer(args=arguments(**fields | script.fields), **given | more)


def each_alone(script):
    rows = ({k: v for k, v in row.items() if k != "user"} for row in script.data)
    return [dict(script.collator([row])) for row in rows]


def mean_loss(model, batches, kind):
    """Over all the targets. Only tags differ in number from one record to the next."""
    is_tagger = "Token" in kind.__name__
    counts = [(b["labels"] != -100).sum() if is_tagger else 1 for b in batches]
    return sum(model(**b).loss * n for b, n in zip(batches, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize(
    ("task", "unit"),
    [*((task, "user") for task in TASKS), (token_classification, "record"), (regression, "record")],
)
def test_a_private_step_is_that_of_the_plain_loop(
    workshop, arguments, capsys, tmp_path, task, unit
):
    script = task(workshop)
    alone, owners = each_alone(script), USERS if unit == "user" else range(10)
    units = [
        {"own": [batch for batch, other in zip(alone, owners, strict=True) if other == owner]}
        for owner in set(owners)
    ]

    def loss_of(model, unit):
        return sum(model.eval()(**batch).loss for batch in unit["own"]) / len(unit["own"])

    expected, before = by_definition(script.model, loss_of, units), flat(script.model)
    buffers = copy.deepcopy(dict(script.model.named_buffers()))
    script.model.train()
    if unit == "user" and task in (multi_label, regression):
        # JSON may write a whole number as an integer, and the collator may bring the tokenizer.
        script.data, script.processor = script.data.to_list(), None
        script.data[0]["labels"] = np.array(script.data[0]["labels"], int).tolist()
    trainer_of(script, arguments, BY_USER if unit == "user" else ONE_STEP).train()
    assert_same_update(flat(script.model) - before, expected)
    torch.testing.assert_close(dict(script.model.named_buffers()), buffers, rtol=0, atol=0)
    said = capsys.readouterr().out
    assert "one example at a time" not in said
    assert "one length" not in said
    assert ("BatchNorm's statistics are frozen" in said) == (task is image_classification)
    assert json.loads((tmp_path / "out/truetune.json").read_text())["task"] == task.__name__


@pytest.mark.parametrize(
    ("task", "has_adapters"), [*((task, True) for task in TASKS), (image_classification, False)]
)
def test_an_ordinary_step_its_predictions_and_its_folder(
    workshop, arguments, capsys, tmp_path, task, has_adapters
):
    script, out, whole = task(workshop), tmp_path / "out", tmp_path / "whole"
    alone, kind = each_alone(script), type(script.model)
    lora = peft.LoraConfig(**script.lora, r=2, init_lora_weights=False) if has_adapters else None
    fields = ORDINARY | {"learning_rate": 0.1}
    metrics = {"compute_metrics": lambda found: {"rows": len(found.label_ids)}}
    trainer = trainer_of(script, arguments, fields, peft_config=lora, **metrics)
    if has_adapters:  # Else BatchNorm mixes the examples.
        twin = copy.deepcopy(trainer.model).eval()
        gradients = torch.autograd.grad(mean_loss(twin, alone, kind), trained_weights(twin))
        before = flat(trainer.model)
        trainer.train()
        expected = -0.1 * torch.cat([each.flatten() for each in gradients])
        assert_same_update(flat(trainer.model) - before, expected)
    else:
        trainer.train()

    predicted, scores = trainer.predict(script.data), trainer.evaluate(script.data)
    for row, batch in zip(predicted.predictions, alone, strict=True):
        logits = trainer.model(**batch).logits[0]
        torch.testing.assert_close(torch.tensor(row[: len(logits)]), logits, rtol=1e-4, atol=1e-4)
    loss = pytest.approx(mean_loss(trainer.model, alone, kind).item(), rel=1e-3)
    assert (scores["eval_loss"], scores["eval_rows"]) == (loss, 10)

    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, script.cells)))
    assert main(["export", str(out), "--output_dir", str(whole)]) == 0
    for folder in (out, whole):
        capsys.readouterr()
        assert main(["evaluate", str(folder), "--data_path", str(data), "--use_cpu", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["loss"] == loss
        if folder == out:  # A name stands for the same model, with its task.
            again = trainer_of(script, arguments, fields, model=str(out), processing_class=None)
            assert again.evaluate(script.data)["eval_loss"] == loss
    assert mean_loss(kind.from_pretrained(whole), alone, kind).item() == loss


def test_no_record_decides_the_problem_type(workshop, arguments):
    script = multi_label(workshop)
    rows, config = script.data.to_list(), script.model.config
    odd = [{**rows[0], "labels": 1, "user": "z"}] * 20  # These are all one user's.
    trainer = trainer_of(script, arguments, BY_USER, train_dataset=odd + rows)
    trainer.evaluate(odd)
    with pytest.raises(PrivacyError, match="Records 0 and 20 have labels of different shapes"):
        trainer.train()
    assert config.problem_type is None

    class Own(truetune.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return model(**inputs).loss

    with pytest.raises(PrivacyError, match='problem_type="multi_label_classification"'):
        Own(script.model, arguments(**ONE_STEP), script.collator, rows).train()
    assert config.problem_type is None


def test_floats_where_classes_are_needed_are_refused(workshop, arguments):
    script = regression(workshop)
    with pytest.raises(InputError, match="label_smoothing_factor needs classes"):
        trainer_of(script, arguments, {"label_smoothing_factor": 0.1}).train()
    with pytest.raises(InputError, match="load it with num_labels=1"):
        trainer_of(script, arguments, {}, model=multi_label(workshop).model).train()


@pytest.mark.parametrize(
    ("task", "fields"),
    [(token_classification, ORDINARY), (multi_label, ONE_STEP), (image_classification, BY_USER)],
)
def test_balanced_classes_are_weighted_after_clipping(workshop, arguments, capsys, task, fields):
    script = task(workshop)
    model, alone, before = script.model.eval(), each_alone(script), flat(script.model)
    owners = USERS if fields is BY_USER else range(10)
    units = [[b for b, o in zip(alone, owners, strict=True) if o == one] for one in set(owners)]
    targets = torch.cat([batch["labels"].flatten() for batch in alone])
    if task is multi_label:
        having = targets.view(10, 3).sum(0)
        weights = (10 - having) / having
    elif task is token_classification:
        weights = (targets >= 0).sum() / 3 / targets[targets >= 0].bincount()
    else:
        counts = torch.cat([torch.cat([b["labels"] for b in own]).unique() for own in units])
        weights = len(counts) / 3 / counts.bincount()

    def loss_and_heaviest(batch):
        logits, labels = model(**batch).logits, batch["labels"]
        if task is multi_label:
            loss = F.binary_cross_entropy_with_logits(logits, labels, pos_weight=weights)
            return loss, (1 - labels + labels * weights).max()
        loss = F.cross_entropy(logits.view(-1, 3), labels.view(-1), weights, reduction="sum")
        return loss, weights[labels[labels >= 0]].max()

    expected = 0
    for own in units:
        losses, heaviest = map(torch.stack, zip(*map(loss_and_heaviest, own), strict=True))
        parts = torch.autograd.grad(losses.mean(), trained_weights(model))
        gradient = torch.cat([part.flatten() for part in parts])
        if fields is ORDINARY:
            expected -= gradient / (targets >= 0).sum()
        else:
            gradient, share = gradient / heaviest.max(), heaviest.max() / weights.max()
            expected -= gradient * min(1, NORM / gradient.norm()) * share / len(units)
    trainer_of(script, arguments, fields | {"class_weights": "balanced"}).train()
    assert_same_update(flat(model) - before, expected)
    said = capsys.readouterr().out
    assert f"class weights  blue {weights[0]:.4g}, green {weights[1]:.4g}" in said
    assert "one example at a time" not in said


def test_class_weights_are_refused_where_they_cannot_act(workshop, arguments):
    @dataclasses.dataclass
    class Own(truetune.TrainingArguments):
        class_weights: str = "read by the script"

    script, weights = regression(workshop), {"class_weights": np.array([1.0, 9.0])}
    with pytest.raises(InputError, match="class_weights needs one of transformers' classifiers"):
        trainer_of(script, arguments, weights).train()
    assert trainer_of(script, arguments, {"kind": Own, "max_steps": 1}).train().global_step == 1
    script = multi_label(workshop)
    with pytest.raises(InputError, match=r"needs 3 weights, not 2.*blue, green, red"):
        trainer_of(script, arguments, {}, **weights).train()
    with pytest.raises(InputError, match="class_weights does not go with compute_loss"):
        trainer_of(script, arguments, weights, compute_loss_func=F.mse_loss).train()
