"""`DPOTrainer` beside TRL's, and beside the command line's reference loop."""

import json
import shutil

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset

import truetune
from tests.compat.trainer.scripts import curve
from tests.compat.trainer.test_beside_transformers import TEMPLATE
from tests.distributed.crew import assert_same_weights, run
from tests.tasks.test_preference import assistant, pairs, user
from truetune.errors import InputError

TEXTS = [row | {name: f" {row[name]} " for name in ("chosen", "rejected")} for row in pairs()]
TURNS = [
    {"prompt": [user(row["prompt"])]} | {n: [assistant(row[n])] for n in ("chosen", "rejected")}
    for row in pairs()[:-1]
]
WHOLE = [{name: row["prompt"] + row[name] for name in ("chosen", "rejected")} for row in TURNS]
USUAL = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
USUAL |= {"logging_steps": 1, "learning_rate": 3e-3, "adam_epsilon": 1e-4, "beta": 0.3}
USUAL |= {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 8}
LORA = {"peft_config": peft.LoraConfig(r=2, target_modules="all-linear")}


@pytest.fixture
def folder(workshop, tmp_path):
    copied = shutil.copytree(workshop.model("llama"), tmp_path / "model")
    (copied / "chat_template.jinja").write_text(TEMPLATE)
    return copied


def trainer_of(library, folder, rows, out, fields=None, **given):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if config := given.pop("peft_config", None):
        model = peft.get_peft_model(model, config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    arguments = library.DPOConfig(str(out), **USUAL | {"max_steps": 2} | (fields or {}))
    data = Dataset.from_list(rows)
    return library.DPOTrainer(
        model, args=arguments, train_dataset=data, processing_class=tokenizer, **given
    )


@pytest.mark.parametrize(
    ("rows", "fields", "given"),
    [(TEXTS, {}, {}), (TURNS, {"max_length": 9}, LORA), (WHOLE, {"warmup_steps": 3}, {})],
    ids=["texts", "turns", "whole"],
)
def test_twenty_steps_give_trls_losses(folder, tmp_path, rows, fields, given):
    results = []
    for library in (truetune, trl):
        out, held_out = tmp_path / library.__name__, Dataset.from_list(rows[:5])
        trainer = trainer_of(
            library, folder, rows, out, fields | {"max_steps": 20}, eval_dataset=held_out, **given
        )
        trainer.train()
        scores = trainer.evaluate()
        losses = curve(trainer.state.log_history, "loss")
        results.append([*losses, scores["eval_loss"], scores["eval_rewards/margins"]])
    assert len(results[1]) == 22
    assert results[1][19] < 0.68
    assert results[0] == pytest.approx(results[1], abs=1e-4)


PRIVATE = {"noise_multiplier": 1.0, "insecure_privacy_seed": 1, "global_batch_size": 4}
PRIVATE |= {"optim": "sgd", "learning_rate": 0.5, "per_device_train_batch_size": 2}


def train_on_ranks(_):
    def train(arguments):
        fields = PRIVATE | {"fsdp": "full_shard", "user_column": "who"}
        trainer = trainer_of(truetune, arguments[0], TEXTS, arguments[1], fields, **LORA)
        trainer.train()
        print(
            "margin", round(trainer.evaluate(Dataset.from_list(TEXTS))["eval_rewards/margins"], 4)
        )

    return train


def test_a_private_sharded_run_equals_the_reference_loop(folder, tmp_path):
    fields = PRIVATE | {"gradient_method": "reference", "user_column": "who"}
    trainer = trainer_of(truetune, folder, TEXTS, tmp_path / "loop", fields, **LORA)
    trainer.train()
    margin = round(trainer.evaluate(Dataset.from_list(TEXTS))["eval_rewards/margins"], 4)
    said = run([folder, tmp_path / "ranks"], 2, before=train_on_ranks)
    assert_same_weights(tmp_path / "ranks", tmp_path / "loop")
    assert margin
    assert f"margin {margin}" in said


def test_a_given_reference_is_used(folder, workshop, tmp_path):
    results = []
    for library in (truetune, trl):
        torch.manual_seed(1)
        config = transformers.AutoConfig.from_pretrained(folder)
        other = transformers.AutoModelForCausalLM.from_config(config)
        trainer = trainer_of(library, folder, TEXTS, tmp_path / library.__name__, ref_model=other)
        trainer.train()
        results.append(curve(trainer.state.log_history, "loss"))
    assert results[0] == pytest.approx(results[1], abs=1e-4)


def test_a_trained_model_is_never_taken_for_its_own_reference(folder, tmp_path):
    out, fields = tmp_path / "out", {"save_strategy": "steps", "save_steps": 1}
    trainer = trainer_of(truetune, folder, TEXTS, out, fields)
    trainer.train()
    assert json.loads((out / "truetune.json").read_text())["reference"]["model"] is None
    with pytest.raises(InputError, match="no longer its own reference"):
        trainer.evaluate(Dataset.from_list(TEXTS))
    again = truetune.DPOTrainer(trainer.model, None, trainer.args, None, trainer.train_dataset)
    with pytest.raises(InputError, match="another reference model"):
        again.train(str(tmp_path / "out.run/checkpoint-1"))


def test_adapters_that_are_off_are_no_reference_if_other_weights_were_trained(folder, tmp_path):
    start = trainer_of(truetune, folder, TEXTS, tmp_path / "out", **LORA)
    start.model.base_model.model.model.norm.requires_grad_(True)
    trainer = truetune.DPOTrainer(start.model, None, start.args, None, start.train_dataset)
    trainer.train()
    with pytest.raises(InputError, match="no longer its own reference"):
        trainer.evaluate(Dataset.from_list(TEXTS))


def test_a_reference_that_epsilon_would_not_cover_is_refused(folder, tmp_path):
    earlier = trainer_of(truetune, folder, TEXTS, tmp_path / "earlier")
    earlier.train()
    trainer = trainer_of(
        truetune, folder, TEXTS, tmp_path / "out", PRIVATE, ref_model=earlier.model
    )
    with pytest.raises(truetune.PrivacyError, match="ref_model was"):
        trainer.train()


@pytest.mark.parametrize(
    ("rows", "fields", "given", "message"),
    [
        (TEXTS, {"loss_type": "ipo"}, {}, "only the sigmoid loss"),
        (TEXTS, {"sync_ref_model": True}, {}, "fixed reference"),
        (TEXTS, {"assistant_only_loss": True}, {}, "is for SFTTrainer"),
        (TEXTS, {}, {"data_collator": list}, "Remove data_collator"),
        ([{"text": "w1"}], {}, {}, r'train_dataset\[0\] is not a dict with "chosen"'),
        ([TURNS[0] | {"prompt": "w1"}], {}, {}, "the same form as the answers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(folder, tmp_path, rows, fields, given, message):
    with pytest.raises(InputError, match=message):
        trainer_of(truetune, folder, rows, tmp_path / "out", fields, **given).train()


def test_another_trainer_refuses_a_dpo_config(folder):
    with pytest.raises(InputError, match="Give it to DPOTrainer"):
        truetune.SFTTrainer(str(folder), truetune.DPOConfig())
