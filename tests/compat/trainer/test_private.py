"""Whatever gives the loss, a private step is the clipped sum of what each record gives alone."""

import copy
import json
import random
from pathlib import Path

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import truetune
from tests.training.by_hand import assert_same_update, flat, trained_weights

NORM = 0.5
ONE_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 1, "max_grad_norm": 0}
ONE_STEP |= {"noise_multiplier": 0, "per_example_max_grad_norm": NORM, "global_batch_size": 10}


def by_definition(model, loss_of, examples):
    model, total = copy.deepcopy(model).train(), 0
    for example in examples:
        gradients = torch.autograd.grad(
            loss_of(model, dict(example)), trained_weights(model), materialize_grads=True
        )
        gradient = torch.cat([each.flatten() for each in gradients])
        total += gradient * min(1, NORM / gradient.norm())
    return -total / len(examples)


def models_own(model, batch):
    return model(**batch).loss


def assert_follows_the_definition(trainer, loss_of, capsys, collator=None):
    collator = collator or trainer.data_collator
    rows = [{k: v for k, v in row.items() if k != "text"} for row in trainer.train_dataset]
    expected = by_definition(trainer.model, loss_of, [collator([row]) for row in rows])
    before = flat(trainer.model)
    trainer.train()
    assert_same_update(flat(trainer.model) - before, expected)
    assert "one example at a time" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert", "mixtral"])
@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_stock_models_with_a_collator_that_pads_on_the_left(parts, arguments, capsys, name, tuning):
    given = parts(name)
    given["processing_class"].padding_side = "left"
    twin = copy.deepcopy(given["model"].config)
    if tuning == "lora":
        given["peft_config"] = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    trainer = truetune.Trainer(args=arguments(**ONE_STEP), **given)
    routed = {"output_router_logits": True} if getattr(twin, "output_router_logits", 0) else {}
    padding = given["data_collator"] or transformers.DataCollatorWithPadding(
        trainer.processing_class
    )
    assert_follows_the_definition(
        trainer, lambda model, batch: model(**batch, **routed).loss, capsys, padding
    )


def test_a_loss_function_is_told_each_records_own_number_of_targets(parts, arguments, capsys):
    def loss_function(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return F.cross_entropy(logits * 2, targets, reduction="sum") / num_items_in_batch

    def alone(model, batch):
        labels = batch.pop("labels")
        return loss_function(model(**batch), labels, labels.shape[1] - 1)

    given = parts("llama") | {"compute_loss_func": loss_function}
    assert_follows_the_definition(
        truetune.Trainer(args=arguments(**ONE_STEP), **given), alone, capsys
    )


def test_a_subclass_with_an_older_compute_loss(parts, arguments, capsys):
    class Squared(truetune.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return model(**inputs).loss ** 2

    trainer = Squared(args=arguments(**ONE_STEP), **parts("t5"))
    assert_follows_the_definition(trainer, lambda *call: models_own(*call) ** 2, capsys)


class Regressor(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), norm(5), nn.Linear(5, 1))

    def forward(self, points, labels):
        guesses = self.layers(points.sum(1))[:, 0]
        return {"loss": F.mse_loss(guesses, labels), "guesses": guesses}


def point_sets(sizes):
    torch.manual_seed(0)
    return [{"points": torch.randn(size, 3), "labels": torch.randn(())} for size in sizes]


def test_any_module_with_records_of_several_shapes(arguments, capsys, tmp_path):
    data, collator = point_sets([1, 2] * 5), transformers.default_data_collator
    trainer = truetune.Trainer(Regressor(), arguments(**ONE_STEP), collator, data)
    assert_follows_the_definition(trainer, lambda model, batch: model(**batch)["loss"], capsys)
    assert {"model.safetensors", "privacy.json"} <= {p.name for p in (tmp_path / "out").iterdir()}


def test_a_module_that_mixes_examples_is_refused(arguments):
    class Centred(nn.LayerNorm):
        def forward(self, values):
            return values - values.mean(0) + self.bias * self.weight

    trainer = truetune.Trainer(Regressor(Centred), arguments(**ONE_STEP), None, point_sets([2] * 9))
    with pytest.raises(truetune.PrivacyError, match="Examples influence one another"):
        trainer.train()


def test_a_collator_that_makes_two_rows_of_a_record_is_refused(arguments):
    def twice(rows):
        return transformers.default_data_collator(2 * rows)

    trainer = truetune.Trainer(Regressor(), arguments(**ONE_STEP), twice, point_sets([2] * 9))
    with pytest.raises(truetune.PrivacyError, match=r'shape \(2, 2, 3\) as "points"'):
        trainer.train()


def statement_in(folder):
    return json.loads((folder / "privacy.json").read_text())


def test_epsilon_can_be_added_beside_another_librarys_arguments(parts, arguments, tmp_path):
    args = arguments(transformers.TrainingArguments)
    trainer = truetune.Trainer(args=args, target_epsilon=3, **parts("bert"))
    trainer.train()
    trainer.save_model(tmp_path / "copy")
    assert statement_in(tmp_path / "copy") == statement_in(tmp_path / "out")
    assert 2.99 < statement_in(tmp_path / "copy")["epsilon"] <= 3
    assert trainer.state.log_history[-2]["epsilon"] == statement_in(tmp_path / "out")["epsilon"]


def test_training_twice_spends_twice(parts, arguments, tmp_path):
    trainer = truetune.Trainer(args=arguments(noise_multiplier=1, max_steps=2), **parts("bert"))
    trainer.train()
    trainer.train()
    first, second = statement_in(tmp_path / "out")["history"]["runs"]
    assert [run["ledger"]["phases"][0]["steps"] for run in (first, second)] == [2, 2]
    assert len(statement_in(tmp_path / "out")["phases"]) == 4  # Each took a census too.


def test_a_run_that_stops_early_is_charged_for_its_whole_plan(parts, arguments, tmp_path):
    class Impatient(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    args = arguments(noise_multiplier=1, max_steps=9)
    assert truetune.Trainer(args=args, callbacks=[Impatient], **parts("bert")).train()[0] == 2
    assert statement_in(tmp_path / "out")["steps"] == 9
    assert "saved after step 2" in statement_in(tmp_path / "out")["notes"][-1]


def test_the_best_model_may_not_be_chosen_on_the_private_records(parts, arguments):
    given = parts("bert")
    given["eval_dataset"] = given["train_dataset"]
    args = arguments(noise_multiplier=1, eval_strategy="epoch", metric_for_best_model="loss")
    with pytest.raises(truetune.PrivacyError, match="Hold other records out"):
        truetune.Trainer(args=args, **given).train()


def test_a_data_sets_transform_sees_one_record_at_a_time(arguments, capsys):
    def scaled(batch):
        points = torch.tensor(batch["points"])
        return {"points": points / points.abs().max(), "labels": batch["labels"]}

    rows = [{k: v.tolist() for k, v in row.items()} for row in point_sets([2] * 10)]
    data = datasets.Dataset.from_list(rows).with_transform(scaled)
    trainer = truetune.Trainer(
        Regressor(), arguments(**ONE_STEP), transformers.default_data_collator, data
    )
    assert_follows_the_definition(trainer, lambda model, batch: model(**batch)["loss"], capsys)


@pytest.mark.parametrize("long_ones", [(7, 8, 9), (4,)], ids=["seen", "never seen"])
def test_rare_long_records_do_not_pad_a_model_that_feels_it(
    workshop, arguments, capsys, monkeypatch, long_ones
):
    monkeypatch.setattr("truetune.training.batching.per_record_collator._CANDIDATES", 4)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(workshop.model("bert"))
    ids = (list(range(5 + k, 9 + k + 5 * (k in long_ones))) for k in range(10))
    answer = {"start_positions": 1, "end_positions": 2}
    rows = [{"input_ids": each, "attention_mask": [1] * len(each), **answer} for each in ids]
    data = torch.utils.data.Subset(rows, range(10))  # whose lengths are not known
    trainer = truetune.Trainer(
        model, arguments(**ONE_STEP), transformers.default_data_collator, data
    )
    assert_follows_the_definition(trainer, models_own, capsys)


def test_a_loss_on_text_that_counts_padding_gets_none(parts, arguments):
    def over_all_positions(outputs, labels=None, num_items_in_batch=None):
        return outputs.logits.square().mean()

    model, ids = parts("llama")["model"], [[5 + k] * (3 if k < 8 else k) for k in range(10)]
    alone = [{"input_ids": torch.tensor([each])} for each in ids]
    expected = by_definition(model, lambda m, batch: over_all_positions(m(**batch)), alone)
    before, data = flat(model), [{"input_ids": each} for each in ids]
    args = arguments(**ONE_STEP)
    truetune.Trainer(model, args, None, data, compute_loss_func=over_all_positions).train()
    assert_same_update(flat(model) - before, expected)


def test_a_scripts_seed_does_not_decide_a_private_steps_augmentation(arguments):
    def jittered(rows):
        batch = transformers.default_data_collator(rows)
        return batch | {"points": batch["points"] + random.random()}

    def trained():
        data, model = point_sets([2] * 10), Regressor()
        transformers.set_seed(0)
        truetune.Trainer(model, arguments(**ONE_STEP), jittered, data).train()
        return flat(model)

    assert not torch.allclose(trained(), trained())


def test_the_style_of_clipping_reaches_the_run(parts, arguments):
    given = arguments(noise_multiplier=1, max_steps=1, clipping="by_layer")
    truetune.Trainer(args=given, **parts("gpt2")).train()
    statement = json.loads(Path(given.output_dir, "privacy.json").read_text())
    assert statement["clipping"] == "by_layer"


def test_a_callback_evaluates_and_saves_the_mean_of_the_weights(parts, arguments, tmp_path):
    class Saving(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.save_model(tmp_path / "midway")
            self.loss = trainer.evaluate()["eval_loss"]

    given, saving = arguments(max_steps=3, average_weights=True), Saving()
    trainer = truetune.Trainer(args=given, callbacks=[saving], **parts("gpt2"))
    trainer.train()
    saved = type(trainer.model).from_pretrained(tmp_path / "midway")
    assert torch.equal(flat(saved), flat(trainer.model))
    assert trainer.evaluate()["eval_loss"] == saving.loss
