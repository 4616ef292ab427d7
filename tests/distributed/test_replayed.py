"""Sharded ranks may replay or trace as each sees fit, and the weights are the same to the bit."""

import pytest
import torch

from tests.distributed import faults
from tests.distributed.crew import run, saved_weights

STEPS = "--max_steps 7 --global_batch_size 8 --batch_size 2 --optim sgd --learning_rate 0.3 --bf16"
PRIVATE = "--noise_multiplier 0.005 --per_example_max_grad_norm 1 --insecure_privacy_seed 5"


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("gpt2", "--fsdp --gradient_checkpointing --clipping_memory 1e-5"),
        ("llama", "--fsdp --use_peft --lora_dropout 0.1 --load_in_4bit"),
    ],
)
def test_replay_changes_no_weight(flags_for, tmp_path, model, options):
    flags = ["train", *flags_for(model, f"{STEPS} {PRIVATE} {options}")]
    assert "A recording is in use." in run(flags, 2, before=faults.replays_on_one_rank)
    run([*flags, "--output_dir", tmp_path / "traced"], 2, before=faults.never_replays)
    assert torch.equal(saved_weights(tmp_path / "out"), saved_weights(tmp_path / "traced"))
