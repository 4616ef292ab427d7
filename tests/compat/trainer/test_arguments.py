"""A private run chooses what the script left unset, as the command line does."""

import copy
import dataclasses
import json
import pickle

import pytest
import torch
import transformers
import trl

import truetune
from tests.compat.trainer.scripts import curve
from tests.compat.trainer.test_private import Regressor, point_sets
from tests.models.tiny import records
from truetune.cli import main

QUIET = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
THEIRS = {
    "per_device_train_batch_size": 8,
    "num_train_epochs": 3.0,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "max_grad_norm": 1.0,
}
ROWS = ("batch size", "steps", "optimizer", "learning rate", "schedule")


def rows_in(text):
    return {line[2:17].strip(): line[17:] for line in text.splitlines() if line.startswith("  ")}


@pytest.fixture
def summary_of(capsys):
    """What a run on 1,000 records says before its first step."""

    class BegunError(Exception):
        pass

    class Stopping(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            raise BegunError

    def of(args, **given):
        data, model = point_sets([2] * 1000), given.pop("model", None) or Regressor()
        with pytest.raises(BegunError):
            truetune.Trainer(model, args, None, data, callbacks=[Stopping], **given).train()
        out = capsys.readouterr().out
        return rows_in(out) | {"all": out}

    return of


@pytest.mark.parametrize("kind", [truetune.TrainingArguments, truetune.SFTConfig])
def test_a_private_run_takes_the_steps_of_the_command_line(workshop, tmp_path, capsys, kind):
    name, rows = str(workshop.model("llama")), records("text")
    plain = {"bf16": False, "gradient_checkpointing": False}
    args = kind(str(tmp_path / "out"), noise_multiplier=0, **QUIET, **plain)
    trainer = truetune.Trainer(name, args, train_dataset=rows)
    trainer.train()
    ours = rows_in(capsys.readouterr().out)
    flags = f"--model_name {name} --data_path {workshop.data('text')} --output_dir {tmp_path}/cli"
    assert main(["train", *flags.split(), "--noise_multiplier=0", "--logging_steps=1"]) == 0
    theirs = rows_in(capsys.readouterr().out)
    assert [ours[row] for row in ROWS] == [theirs[row] for row in ROWS]
    log = map(json.loads, (tmp_path / "cli.run/log.jsonl").read_text().splitlines())
    assert curve(trainer.state.log_history, "loss") == pytest.approx(curve(log, "loss"), rel=1e-4)


def _parsed(parser):
    def parse(**fields):
        words = [word for name, value in fields.items() for word in (f"--{name}", str(value))]
        return parser(truetune.TrainingArguments).parse_args_into_dataclasses(words)[0]

    return parse


def _from_yaml(output_dir, **fields):
    with open(path := f"{output_dir}.yaml", "w") as file:
        file.write("\n".join(f"{name}: {json.dumps(value)}" for name, value in fields.items()))
    words = ["--config", path, "--output_dir", output_dir]
    return trl.TrlParser(truetune.TrainingArguments).parse_args_and_config(words)[0]


def _set_later(output_dir, **fields):
    args = truetune.TrainingArguments(output_dir, use_cpu=True)
    for name, value in fields.items():
        setattr(args, name, value)
    return args


def _copied(**fields):
    args = dataclasses.replace(truetune.TrainingArguments(**fields), max_length=64)
    return pickle.loads(pickle.dumps(copy.deepcopy(dataclasses.replace(args, seed=1))))


@pytest.mark.parametrize(
    "make",
    [
        truetune.TrainingArguments,
        _parsed(transformers.HfArgumentParser),
        _from_yaml,
        _set_later,
        _copied,
    ],
    ids=["constructor", "flags", "yaml", "set later", "copied"],
)
def test_a_given_value_is_kept_even_if_it_is_the_default(summary_of, tmp_path, make):
    usual = {"output_dir": str(tmp_path / "out"), "noise_multiplier": 0, **QUIET}
    chosen, kept = summary_of(make(**usual)), summary_of(make(**usual, **THEIRS))
    assert chosen["batch size"].startswith("128 on average (chosen)")
    assert chosen["learning rate"] == "0.0005 (chosen)"
    assert chosen["schedule"] == "constant (chosen)"
    assert chosen["steps"].endswith("epochs (chosen)")
    assert "clipped" not in chosen["optimizer"]
    assert [kept[row] for row in ROWS] == [
        "8 on average, up to 8 in a forward pass",
        "375, or 3 epochs",
        "adamw, weight decay 0, step clipped to 1",
        "5e-05",
        "linear",
    ]


@pytest.mark.parametrize(
    ("kind", "rate"), [(truetune.TrainingArguments, "5e-05"), (truetune.SFTConfig, "2e-05")]
)
def test_an_ordinary_run_has_its_librarys_defaults(summary_of, tmp_path, kind, rate):
    found = summary_of(kind(str(tmp_path / "out"), gradient_checkpointing=False, **QUIET))
    assert (found["learning rate"], found["schedule"]) == (rate, "linear")
    assert found["steps"] == "375, or 3 epochs"


@pytest.mark.parametrize(("given", "is_lowered"), [({}, True), ({"adam_beta1": 0.9}, False)])
def test_a_short_private_run_lowers_beta1_unless_it_is_given(parts, tmp_path, given, is_lowered):
    args = truetune.TrainingArguments(
        str(tmp_path / "out"), target_epsilon=8, max_steps=1, **QUIET, **given
    )
    trainer = truetune.Trainer(args=args, **parts("gpt2"))
    trainer.train()
    assert trainer.optimizer.param_groups[0]["betas"][0] == (0.5 if is_lowered else 0.9)


def test_another_librarys_defaults_are_named_as_not_given(summary_of, tmp_path):
    args = transformers.TrainingArguments(str(tmp_path / "out"), learning_rate=1e-4, **QUIET)
    found = summary_of(args, noise_multiplier=0)
    assert found["learning rate"] == "0.0001"
    assert found["batch size"].startswith("128 on average (chosen)")
    assert "not given: per_device_train_batch_size" in found["all"]


def test_a_subclasss_own_default_counts_as_given(summary_of, tmp_path):
    @dataclasses.dataclass
    class Own(truetune.TrainingArguments):
        learning_rate: float = 5e-5

    found = summary_of(Own(str(tmp_path / "out"), noise_multiplier=0, **QUIET))
    assert found["learning rate"] == "5e-05"


def test_nothing_is_said_to_be_chosen_that_the_script_replaces(summary_of, tmp_path):
    model = Regressor()
    schedule = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 0}}
    args = truetune.TrainingArguments(str(tmp_path / "out"), noise_multiplier=0, **schedule)
    found = summary_of(args, model=model, optimizers=(torch.optim.SGD(model.parameters()), None))
    assert (found["optimizer"], found["schedule"]) == ("the script's SGD", "cosine_with_min_lr")
    assert found["learning rate"] == "the optimizer's own"


def test_an_optimizer_made_from_an_unset_rate_is_resumed(tmp_path):
    def trained(folder, resume=None):
        fields = QUIET | {"save_strategy": "steps", "save_steps": 2, "max_steps": 3}
        args = truetune.TrainingArguments(str(tmp_path / folder), **fields)
        data, model = point_sets([2] * 12), Regressor()
        optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
        truetune.Trainer(model, args, None, data, optimizers=(optimizer, None)).train(resume)
        return model.state_dict()

    whole = trained("whole")
    torch.testing.assert_close(trained("rest", tmp_path / "whole" / "checkpoint-2"), whole)


def test_tf32_is_on_while_the_trainer_computes_and_only_then(arguments, capsys):
    matmul, seen = torch.backends.cuda.matmul, set()
    data, model, before = point_sets([2] * 4), Regressor(), matmul.fp32_precision
    model.register_forward_hook(lambda *_: seen.add(matmul.fp32_precision))
    trainer = truetune.Trainer(model, arguments(tf32=True, max_steps=1), None, data, data)
    trainer.train()
    trainer.evaluate()
    assert seen == {"tf32"}
    assert matmul.fp32_precision == before != "tf32"
    assert "tf32 has no effect on a CPU." in capsys.readouterr().out
