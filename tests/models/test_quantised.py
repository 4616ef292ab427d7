"""4-bit weights act as plain ones that bitsandbytes has rounded, and are never kept in full."""

import gc

import peft
import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from tests.training.by_hand import batch_of, update_of
from truetune.cli import main
from truetune.models import lazy_weights, quantised
from truetune.models.from_pretrained import load_config, load_model
from truetune.models.source import ModelSource
from truetune.tasks.registry import task_named

QLORA = "--use_peft --load_in_4bit --max_steps 3 --learning_rate 0.05"


def rounded(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            # bitsandbytes' AVX-512 kernel is wrong for rows that are not whole blocks.
            blocks = quantize_4bit(weight.data.view(-1, 64), quant_type="nf4")
            weight.data = dequantize_4bit(*blocks).view_as(weight)
    return model


@pytest.mark.parametrize(
    "targets", ["", "--target_modules q_proj --lora_target_parameters experts.down_proj"]
)
def test_adapters_on_4_bit_experts_act_as_on_rounded_ones(targets, prepared, workshop, tmp_path):
    run, batch = prepared("mixtral", f"{QLORA} {targets}"), batch_of("mixtral", range(4))
    assert update_of(run).norm() > 0.1
    total, in_4_bits = quantised.count_weights(run.model)
    assert in_4_bits == 4 * 3 * 16 * 24 + 4 * 16 * 16 < total
    adapted = peft.PeftModel.from_pretrained(rounded(workshop.model("mixtral")), run.folder)
    expected = adapted(batch["input_ids"], batch["attention_mask"]).logits
    found, is_real = run.losses_of.logits(run.model, batch), batch["attention_mask"].bool()
    torch.testing.assert_close(found[is_real], expected[is_real], rtol=0, atol=1e-4)

    assert main(["export", str(run.folder), "--output_dir", str(tmp_path / "whole")]) == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    found = merged(batch["input_ids"], batch["attention_mask"]).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert not (tmp_path / "whole" / "run").exists()


def test_no_dequantised_weight_is_kept_for_the_backward_pass(prepared):
    run = prepared("llama", QLORA)
    losses = run.losses_of(run.model, batch_of("llama", range(4)))
    storages = (each for each in gc.get_objects() if type(each) is torch.UntypedStorage)
    assert not any(hasattr(storage, quantised._DEQUANTISE) for storage in storages)
    losses.sum().backward()


def test_any_run_of_blocks_is_quantised_as_in_the_whole():
    weight = torch.randn(7, 45)
    blocks = quantised._blocks_of(weight, None)
    parts = [lazy_weights.rows_of(blocks, slice(start, start + 2)) for start in (0, 2, 4, 6)]
    expected = dequantize_4bit(*quantize_4bit(weight.flatten()[:314], quant_type="nf4"))
    found = quantised._Nf4(weight.shape)(torch.cat(parts)).flatten()
    torch.testing.assert_close(found[:256], expected.flatten()[:256])
    assert (found - weight.flatten()).abs().max() < 0.2 * weight.abs().max()


def test_a_shard_of_fused_experts_reads_only_those_experts(workshop, monkeypatch):
    source, read, usual = ModelSource(str(workshop.model("mixtral"))), [], lazy_weights._file_rows
    monkeypatch.setattr(
        lazy_weights, "_file_rows", lambda *given: read.append(given[1]) or usual(*given)
    )
    config = load_config(source)
    model = load_model(
        source, config, task_named("causal_lm"), state_dict=lazy_weights.lazy_state_dict(source)
    ).model
    assert read == []
    key = "model.layers.0.mlp.experts.gate_up_proj"
    shard = lazy_weights.rows_of(model.get_parameter(key), slice(2, 3))
    assert len(read) == 2
    assert all(".experts.2." in entry for entry in read)
    assert torch.equal(
        shard, load_model(source, config, task_named("causal_lm")).model.get_parameter(key)[2:3]
    )


def test_the_routers_loss_is_what_transformers_gives_for_each_example_alone(prepared, workshop):
    run = prepared("mixtral", "--router_aux_loss_coef 0.5")
    model = transformers.AutoModelForCausalLM.from_pretrained(workshop.model("mixtral"))
    model.router_aux_loss_coef = 0.5
    alone = [model(**batch_of("mixtral", [k])) for k in range(4)]
    assert all(output.aux_loss > 1 for output in alone)
    found = run.losses_of(run.model, batch_of("mixtral", range(4)))
    torch.testing.assert_close(found, torch.stack([output.loss for output in alone]))
