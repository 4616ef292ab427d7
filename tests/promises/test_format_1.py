"""What format 1 stored opens whole. Never write format_1/ again: add a migration instead.

It holds a tiny model, its records, and two private runs stopped after two of four steps. `seeded`
has an insecure seed, and unbroken.safetensors is where it ends. `secret` has LoRA adapters, a
finished model and a shared ledger.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from opacus.accountants import PRVAccountant
from safetensors.torch import load_file

from truetune.cli import main

RESUME = ["--max_steps", "4", "--resume_from_checkpoint"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored"))


def epsilon_after(steps):
    accountant = PRVAccountant()
    accountant.history = [(2.0, 0.5, steps)]
    return pytest.approx(accountant.get_epsilon(1e-5), abs=0.02)


def epsilon_shown(path, capsys):
    capsys.readouterr()
    assert main(["epsilon", path]) == 0
    return float(capsys.readouterr().out.split()[1])


def test_a_checkpoint_resumes_to_the_weights_of_the_unbroken_run(capsys):
    assert main(["train", "seeded.yaml", *RESUME]) == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    found, expected = load_file("seeded/model.safetensors"), load_file("unbroken.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_the_ledgers_count_each_step_once_before_and_after_resuming(capsys):
    for path in ("secret", "shared.json"):
        assert epsilon_shown(path, capsys) == epsilon_after(2)
    assert main(["train", "secret.yaml", *RESUME]) == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    assert json.loads(Path("secret/privacy.json").read_text())["epsilon"] == epsilon_after(4)
    assert epsilon_shown("shared.json", capsys) == epsilon_after(4)


def test_a_finished_model_is_exported_with_its_statement():
    assert main(["export", "secret", "--output_dir", "whole"]) == 0
    assert Path("whole/privacy.json").read_bytes() == Path("secret/privacy.json").read_bytes()
    name = "model.layers.0.self_attn.q_proj.weight"
    assert not load_file("whole/model.safetensors")[name].equal(
        load_file("model/model.safetensors")[name]
    )
