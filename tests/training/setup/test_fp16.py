"""fp16 gives the steps of fp32 but for rounding, or says that it cannot."""

import pytest
import torch

from tests.training.by_hand import log_of, update_of
from truetune.errors import InputError
from truetune.training import train
from truetune.training.optim.loss_scale import LossScale

STEPS = "--max_steps 3 --global_batch_size 4 --optim sgd --overwrite_output_dir --logging_steps 1"


def assert_close(found, expected):
    assert 0 < (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("privacy", ["", "--noise_multiplier 0.005 --insecure_privacy_seed 1"])
def test_the_update_is_that_of_fp32_but_for_rounding(privacy, prepared):
    flags = f"{STEPS} {privacy}"
    assert_close(
        update_of(prepared("llama", f"{flags} --fp16")), update_of(prepared("llama", flags))
    )


def test_a_step_that_overflows_is_taken_again_and_none_is_skipped(prepared, monkeypatch):
    expected, scale = update_of(prepared("llama", STEPS)), LossScale(2.0**24, adapts=True)
    monkeypatch.setattr(train, "loss_scale_for", lambda run: scale)
    run = prepared("llama", f"{STEPS} --fp16")
    assert_close(update_of(run), expected)
    assert scale.value < 2**16
    assert [entry["step"] for entry in log_of(run)] == [1, 2, 3]


@pytest.mark.parametrize("privacy", ["", "--noise_multiplier 1"])
def test_a_model_that_overflows_is_told_to_use_bf16(privacy, prepared):
    run = prepared("t5", f"{STEPS} --fp16 {privacy}")
    with torch.no_grad():
        run.model.encoder.block[0].layer[1].DenseReluDense.wo.weight *= 1e6
    with pytest.raises(InputError, match=r"overflows in fp16.*--bf16"):
        update_of(run)
    assert not run.folder.exists()
