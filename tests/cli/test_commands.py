"""The commands as a user meets them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from truetune.cli import main
from truetune.cli.reference import reference
from truetune.privacy.accounting import epsilon_of


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def table(capsys, flags):
    capsys.readouterr()
    assert main(["epsilon", *flags.split()]) == 0
    return {k: float(v) for k, v in map(str.split, capsys.readouterr().out.splitlines()[:5])}


@pytest.mark.parametrize("command", ["", "train", "generate", "epsilon"])
def test_help_imports_no_torch(command):
    arguments = ["-X", "importtime", "-m", "truetune", *command.split(), "--help"]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("usage: truetune")
    assert "truetune.cli" in imported
    assert not imported & {"torch", "transformers", "numpy"}


def test_the_flag_reference_is_current():
    page = Path(__file__).parents[2] / "docs" / "flags.md"
    assert page.read_text() == reference() + "\n", (
        "python -m truetune.cli.reference > docs/flags.md"
    )


def test_a_model_a_file_and_an_epsilon_are_enough(flags_for, tmp_path, capsys):
    assert main(["train", *flags_for("gpt2", "--target_epsilon 8 --lora_r 4")]) == 0
    out, lines = tmp_path / "out", capsys.readouterr().out.splitlines()
    for name in ("batch size", "steps", "learning rate", "clipping norm", "noise", "delta"):
        assert any(line.strip().startswith(name) and "(chosen)" in line for line in lines), name
    assert "--lora_r has no effect without --use_peft." in lines
    assert names_in(tmp_path / "out.run") == {
        "census.json",
        "ledger.json",
        "log.jsonl",
        "report.html",
        "NOT_FOR_RELEASE.txt",
    }
    stated = json.loads((out / "privacy.json").read_text())
    assert table(capsys, str(out))["epsilon"] == pytest.approx(stated["epsilon"], abs=1e-4)
    assert table(capsys, f"{out} --delta 1e-7")["epsilon"] > stated["epsilon"] + 0.5


def test_a_run_with_a_known_seed_is_never_called_private(flags_for, tmp_path, capsys):
    flags = "--noise_multiplier 1 --insecure_privacy_seed 0 --max_steps 1"
    assert main(["train", *flags_for("gpt2", flags)]) == 0
    assert "NOT PRIVATE" in capsys.readouterr().out
    assert table(capsys, str(tmp_path / "out"))["epsilon"] == float("inf")


def test_overwriting_replaces_the_model_and_keeps_other_files(flags_for, tmp_path):
    out = tmp_path / "out"

    def train(flags):
        assert main(["train", *flags_for("gpt2", f"--max_steps 1 {flags}")]) == 0
        return names_in(out)

    assert {"privacy.json", "adapter_config.json"} <= train("--noise_multiplier 1 --use_peft")
    for name in ("README.md", "model_notes.json", "../out.run/plot.txt"):
        (out / name).write_text("mine")
    stale = {"privacy.json", "adapter_config.json", "adapter_model.safetensors"}
    assert not stale & train("--overwrite_output_dir")
    assert not {"config.json", "model.safetensors"} & train("--overwrite_output_dir --use_peft")
    for name in ("README.md", "model_notes.json", "../out.run/plot.txt"):
        assert (out / name).read_text() == "mine"


def test_a_failed_run_exits_with_1_and_keeps_the_old_model(flags_for, tmp_path, capsys):
    assert main(["train", *flags_for("gpt2", "--max_steps 1")]) == 0
    weights = (tmp_path / "out" / "model.safetensors").read_bytes()
    diverge = "--overwrite_output_dir --optim sgd --learning_rate 1e30 --max_steps 3"
    assert main(["train", *flags_for("gpt2", diverge)]) == 1
    assert "Lower --learning_rate" in capsys.readouterr().err
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == weights


def test_epsilon_and_noise_are_inverses(capsys):
    found = table(capsys, "--target_epsilon 2 --records 1000 --batch_size 30 --epochs 3")
    assert (found["steps"], found["sample_rate"], found["delta"]) == (100, 0.03, 1e-5)
    noise = found["noise_multiplier"]
    again = table(capsys, f"--noise_multiplier {noise} --sample_rate 0.03 --steps 100 --delta 1e-5")
    assert again == found
    assert 1.99 < epsilon_of(noise, 0.03, 100, 1e-5) <= again["epsilon"] <= 2


@pytest.mark.parametrize(("noise", "steps", "epsilon"), [(1, 0, 0), (0, 1, float("inf"))])
def test_epsilon_at_the_edges(capsys, noise, steps, epsilon):
    flags = f"--noise_multiplier {noise} --steps {steps} --sample_rate 0.1 --delta 1e-5"
    assert table(capsys, flags)["epsilon"] == epsilon
