"""The stored formats' folders. Never write one again: add a migration instead.

Each holds a tiny model, ten records, and runs that were stopped after two of four steps:

- `seeded`, `classifier` and `trainer` have an insecure seed, and end at the weights in unbroken/.
  One record alone has the label "rare".
- `secret` has LoRA adapters, a finished model and a shared ledger.
- `ordinary` is a finished model that was trained without privacy.
- `preference`, since format 2, is like `seeded`, and tunes on pairs of answers.
- `tuned`, since format 2, is a finished model that was tuned on those pairs without privacy.
- `synthetic`, since format 2, is a finished private model with the rows that it wrote.
- `merged`, in format 1, is what that release's `export` made of `secret`.
- `removed_options`, in format 1, had `--noise_corrected_adam` and `--clipping automatic`.
- engine.pt is a checkpoint of PrivacyEngine.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from opacus.accountants import PRVAccountant
from safetensors.torch import load_file

from truetune.cli import main

# One step at a noise of 2 and a sample rate of 0.5, with no census.
NEW_RUN = [
    *("train", "--data_path", "records.jsonl", "--output_dir", "new", "--use_cpu"),
    *("--global_batch_size", "5", "--num_records", "10", "--max_steps", "1"),
    *("--noise_multiplier", "2"),
]


def copy_of(version, tmp_path):
    return shutil.copytree(Path(__file__).with_name(f"format_{version}"), tmp_path / "stored")


def read(path):
    return json.loads(Path(path).read_text())


def resume(name, capsys, *flags):
    assert main(["train", f"{name}.yaml", "--max_steps=4", "--resume_from_checkpoint", *flags]) == 0
    assert "Resuming after step 2" in capsys.readouterr().out


def assert_ends_as_unbroken(name):
    (weights,) = Path(name).glob("*.safetensors")
    expected = load_file(f"unbroken/{name}.safetensors")
    torch.testing.assert_close(load_file(weights), expected, rtol=0, atol=1e-5)


def epsilon_by_opacus(*phases):
    """A phase is a noise multiplier, a sample rate and a number of steps."""
    accountant = PRVAccountant()
    # It takes the logarithm of 1 less the rate.
    accountant.history = [(noise, min(rate, 1 - 1e-9), steps) for noise, rate, steps in phases]
    has_census = any(rate == 1 for _, rate, _ in phases)
    return pytest.approx(accountant.get_epsilon(1e-5 / (1.2 if has_census else 1)), abs=0.015)


def epsilon_shown(path, capsys):
    capsys.readouterr()
    assert main(["epsilon", path]) == 0
    return float(capsys.readouterr().out.split()[1])
