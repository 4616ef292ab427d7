"""Weights that are held in half precision, and a mask that is left out, change no result."""

from dataclasses import replace

import pytest
import torch

from tests.distributed.crew import run, saved_weights
from truetune.cli import main
from truetune.errors import InputError
from truetune.models import for_training, fsdp
from truetune.models.objectives.task_loss import TaskLosses
from truetune.models.padding import without_needless_mask

STEPS = "--max_steps 2 --global_batch_size 4 --optim sgd --learning_rate 0.3 --bf16"
PRIVATE = "--noise_multiplier 0.005 --per_example_max_grad_norm 1 --insecure_privacy_seed 5"
REFERENCE = f"{PRIVATE} --gradient_method reference"


def dtypes_of(model, trained):
    weights = model.named_parameters()
    return {n: w.dtype for n, w in weights if w.requires_grad == trained and w.ndim > 1}


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_the_frozen_products_of_a_lora_run_are_bf16(prepared, name):
    model = prepared(name, "--use_peft --lora_target_modules q_proj --bf16").model
    assert set(dtypes_of(model, trained=True).values()) == {torch.float32}
    in_fp32 = [n for n, dtype in dtypes_of(model, trained=False).items() if dtype is torch.float32]
    assert in_fp32
    assert all("embed_tokens" in each or ".gate." in each for each in in_fp32)


def test_frozen_weights_that_will_be_saved_keep_their_digits(prepared):
    model = prepared("gpt2", "--bias_only --bf16").model
    assert set(dtypes_of(model, trained=False).values()) == {torch.float32}


@pytest.mark.parametrize("privacy", ["", PRIVATE], ids=["ordinary", "private"])
def test_rounding_them_early_changes_no_adapter(flags_for, tmp_path, monkeypatch, privacy):
    flags = ["train", *flags_for("llama", f"{STEPS} {privacy} --use_peft")]
    assert main(flags) == 0
    monkeypatch.setattr(for_training, "round_frozen_weights", lambda *_: None)
    assert main([*flags, "--output_dir", str(tmp_path / "late")]) == 0
    found, expected = (saved_weights(tmp_path / name) for name in ("out", "late"))
    # The fused output layer reads the targets' rows of an fp32 weight unrounded.
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-4)


def gather_in_fp32(rank):
    fsdp.multiplied_weights = lambda model: ()


@pytest.mark.parametrize("privacy", ["", PRIVATE], ids=["ordinary", "private"])
def test_gathering_in_bf16_changes_no_weight(flags_for, tmp_path, privacy):
    flags = ["train", *flags_for("gpt2_unused", f"{STEPS} {privacy} --disable_dropout --fsdp")]
    run(flags, 2)
    run([*flags, "--output_dir", tmp_path / "fp32"], 2, before=gather_in_fp32)
    found, expected = (saved_weights(tmp_path / name) for name in ("out", "fp32"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("privacy", ["", REFERENCE], ids=["ordinary", "private"])
def test_sharding_changes_no_weight_in_bf16(flags_for, tmp_path, privacy):
    """A second step would round the sums of the first, and a traced pass would add a dummy row."""
    step = f"{STEPS} {privacy} --max_steps 1 --batch_size 1 --disable_dropout"
    flags = ["train", *flags_for("gpt2_unused", step)]
    assert "one length" not in run([*flags, "--fsdp"], 2)  # Unused weights do not forbid padding.
    assert main([*flags, "--output_dir", str(tmp_path / "plain")]) == 0
    found, expected = (saved_weights(tmp_path / name) for name in ("out", "plain"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_a_causal_model_gets_no_mask(prepared, monkeypatch):
    ready, masks = prepared("llama"), []
    batch = next(ready.train.source.batches(range(6), False, 0)).tensors
    assert not batch["attention_mask"].all()
    expected = TaskLosses(ready.losses_of.task)(ready.model, batch)
    usual = torch.nn.functional.scaled_dot_product_attention

    def attention(*given, attn_mask=None, **options):
        masks.append(attn_mask)
        return usual(*given, attn_mask=attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    torch.testing.assert_close(ready.losses_of(ready.model, batch), expected)
    assert set(masks) == {None}


def test_a_model_that_looks_ahead_keeps_its_mask(prepared):
    ready = prepared("llama")
    for layer in ready.model.model.layers:
        layer.self_attn.is_causal = False
    asked = replace(ready.losses_of, needs_mask=True)
    assert without_needless_mask(asked, ready.model, ready.mesh.ranks).needs_mask


def test_a_model_that_is_spread_over_devices_is_brought_to_one(prepared):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    ready, said = prepared("llama"), []
    add_hook_to_module(ready.model.model.layers[0], AlignDevicesHook("cpu"))
    ready.model.hf_device_map = {"model": 0, "lm_head": 1}
    for_training.make_ready(ready.model, ready.settings, ready.mesh, said.append)
    assert not hasattr(ready.model.model.layers[0], "_hf_hook")
    assert "device_map has no effect" in said[-1]

    ready.model.hf_device_map = {"model": 0, "lm_head": "disk"}
    ready.model.lm_head.to("meta")
    with pytest.raises(InputError, match="offloaded"):
        for_training.make_ready(ready.model, ready.settings, ready.mesh, said.append)
