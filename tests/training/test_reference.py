"""`--gradient_method reference` runs no fast path in any front end, and changes no weight."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

import truetune
from tests.distributed.crew import assert_same_weights, run
from tests.gradients.forbidding import forbid_fast_paths, on_every_rank
from tests.models.tiny import records_for
from tests.training.by_hand import assert_same_update, flat
from truetune.cli import main

FORCED = ["--gradient_method", "reference"]
STEPS = "--max_steps 2 --global_batch_size 4 --optim sgd --learning_rate 0.3 "
STEPS += "--noise_multiplier 0.005 --per_example_max_grad_norm 1 --insecure_privacy_seed 5"


@pytest.fixture
def default_weights(flags_for, tmp_path):
    def folder(name, flags):
        assert main(["train", *flags_for(name, f"{flags} --output_dir {tmp_path}/auto")]) == 0
        return tmp_path / "auto"

    return folder


@pytest.mark.parametrize(
    ("name", "option"),
    [("gpt2", "--eval_fraction 0.3"), ("llama", "--use_peft --clipping by_layer"), ("t5", "users")],
)
def test_train_gives_the_default_methods_weights(
    flags_for, default_weights, tmp_path, monkeypatch, capsys, name, option
):
    if option == "users":
        rows = [row | {"who": number % 6} for number, row in enumerate(records_for(name))]
        (path := tmp_path / "people.jsonl").write_text("\n".join(map(json.dumps, rows)))
        option = f"--data_path {path} --user_column who"
    expected = default_weights(name, f"{STEPS} {option}")
    forbid_fast_paths(monkeypatch)
    assert main(["train", *flags_for(name, f"{STEPS} {option}"), *FORCED]) == 0
    assert_same_weights(tmp_path / "out", expected)
    assert "exact but slower" not in capsys.readouterr().out


def test_sharded_ranks_give_the_default_methods_weights(flags_for, default_weights, tmp_path):
    flags = [*flags_for("mixtral", f"{STEPS} --gradient_checkpointing --fsdp"), *FORCED]
    run(["train", *flags], 3, before=on_every_rank)
    assert_same_weights(tmp_path / "out", default_weights("mixtral", STEPS))


AUDIT = "--target_epsilon 1 --canaries 50 --global_batch_size 4 --max_steps 1 "
AUDIT += "--compare_without_privacy False"


@pytest.mark.parametrize(
    ("command", "flags", "shown"),
    [
        ("check", STEPS, "method: loop (gradient_method is 'reference')"),
        ("plan", f"{STEPS} --num_processes 2 --fsdp", "sharded over 2"),
        ("audit", AUDIT, "canaries"),
        ("train", f"{STEPS} --bf16 --per_device_train_batch_size auto", "Saved"),
    ],
    ids=["check", "plan", "audit", "train_in_bf16"],
)
def test_no_command_runs_a_fast_path(flags_for, monkeypatch, capsys, command, flags, shown):
    forbid_fast_paths(monkeypatch)
    assert main([command, *flags_for("gpt2_dropout", flags), *FORCED]) == 0
    assert shown in "".join(capsys.readouterr())


def weighted(outputs, labels, num_items_in_batch):
    weights = torch.arange(1.0, 1 + outputs.logits.shape[-1])
    return F.cross_entropy(outputs.logits[:, -1], labels[:, -1], weights)


@pytest.mark.parametrize("loss", [None, weighted], ids=["stock", "class_weights"])
def test_trainer_gives_the_default_methods_weights(workshop, tmp_path, monkeypatch, loss):
    def update(method):
        model = transformers.AutoModelForCausalLM.from_pretrained(workshop.model("llama"))
        ids = [list(range(5 + row, 10 + row)) for row in range(6)]
        data = [{"input_ids": each, "attention_mask": [1] * 5, "labels": each} for each in ids]
        arguments = truetune.TrainingArguments(
            str(tmp_path / method),
            optim="sgd",
            learning_rate=1.0,
            max_steps=1,
            global_batch_size=6,
            noise_multiplier=0,
            per_example_max_grad_norm=0.5,
            use_cpu=True,
            gradient_method=method,
        )
        before, collator = flat(model), transformers.default_data_collator
        truetune.Trainer(model, arguments, collator, data, compute_loss_func=loss).train()
        return flat(model) - before

    expected = update("auto")
    forbid_fast_paths(monkeypatch)
    assert_same_update(update("reference"), expected)
