"""`--report_to` sends the log's figures, and none of them reaches a release."""

import json

import pytest
from transformers import TrainerCallback
from transformers.integrations import integration_utils

from truetune.cli import main

PRIVATE = "--noise_multiplier 1 --num_records 10 --global_batch_size 5 --logging_steps 1"


def scalars(folder):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reader.EventAccumulator(str(folder)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags}


def test_tensorboard_gets_the_log_of_a_resumed_run(flags_for, workshop, tmp_path, capsys):
    pytest.importorskip("tensorboard")
    flags = f"{PRIVATE} --report_to tensorboard --eval_data_path {workshop.data('text')}"
    resumed = f"{flags} --save_steps 2 --resume_from_checkpoint --max_steps"
    for steps in (2, 3):
        assert main(["train", *flags_for("llama", f"{resumed} {steps}")]) == 0
    assert "Epsilon does not cover what is sent to tensorboard" in capsys.readouterr().out
    log = [json.loads(line) for line in (tmp_path / "out.run/log.jsonl").open()]
    found = scalars(tmp_path / "out.run/tensorboard")
    for tag, key in {"train/loss": "loss", "eval/loss": "eval_loss"}.items():
        logged = [(line["step"], line[key]) for line in log if line[key] is not None]
        assert found[tag] == [(step, pytest.approx(value)) for step, value in logged]
    assert found["train/epsilon"][-1] == (3, pytest.approx(log[-1]["epsilon"]))
    released = json.loads((tmp_path / "out/privacy.json").read_text())["sha256"]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*released, "privacy.json"}

    anew = f"{flags} --max_steps 1 --overwrite_output_dir"
    assert main(["train", *flags_for("llama", anew)]) == 0
    assert [step for step, _ in scalars(tmp_path / "out.run/tensorboard")["eval/loss"]] == [0, 1]


@pytest.fixture
def events(monkeypatch):
    """What a stand-in for wandb's callback is told. It fails at the second step."""
    told = []

    class Flaky(TrainerCallback):
        def on_train_begin(self, args, state, control, model=None, **_):
            told.append((args.run_name, args.to_dict(), model))

        def on_log(self, args, state, control, logs=None, **_):
            told.append(state.global_step)
            if state.global_step == 2:
                raise ConnectionError("no route")

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "wandb", Flaky)
    return told


def test_training_outlasts_an_integration_that_fails(flags_for, events, capsys):
    flags = f"{PRIVATE} --max_steps 3 --report_to wandb --run_name trial"
    assert main(["train", *flags_for("llama", f"{flags} --insecure_privacy_seed 987654")]) == 0
    (name, settings, model), *steps = events
    assert (name, settings["max_steps"], model, steps) == ("trial", 3, None, [1, 2])
    assert "987654" not in str(settings)
    assert capsys.readouterr().out.count("Nothing more is reported to wandb") == 1


@pytest.mark.parametrize(
    ("flags", "variable", "expected"),
    [
        ("wandb", "WANDB_DIR={out}", "WANDB_DIR would put"),
        ("wandb", "MLFLOW_TRACKING_URI=sqlite:///{out}/a.db", "MLFLOW_TRACKING_URI would put"),
        ("wandb --logging_dir {out}/logs", "", "--logging_dir would put"),
        ("wandb --output_dir .", "", "The current folder would put"),
        ("tensorbord", "", "Choose from: azure_ml"),
        ("swanlab", "", "pip install swanlab"),
    ],
)
def test_a_report_that_cannot_or_may_not_be_written_is_refused(
    flags_for, events, tmp_path, capsys, monkeypatch, flags, variable, expected
):
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out if flags.endswith(".") else tmp_path)
    monkeypatch.setattr(integration_utils, "is_swanlab_available", lambda: False)
    if variable:
        monkeypatch.setenv(*variable.format(out=out).split("="))
    flags = f"{PRIVATE} --report_to {flags.format(out=out)}"
    assert main(["train", *flags_for("llama", flags)]) == 2
    assert expected in capsys.readouterr().err
    assert not events
