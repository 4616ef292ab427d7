"""A sample of the architectures in docs/models.md, and transformers' interchangeable back ends."""

import peft
import pytest
import torch

from tests.gradients.catalogue import ARCHITECTURES
from tests.gradients.measuring import (
    TOLERANCE,
    by_truetune,
    plain_loop,
    prepared,
    with_checkpointing,
)
from tests.gradients.tracing.raw_trace import assert_traced_exactly

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SAMPLE = "qwen3 opt deberta-v2 bart gpt_oss deepseek_v3 swin resnet llava wav2vec2 whisper mamba2"


def ours(name, lora):
    architecture = ARCHITECTURES[name]
    model = prepared(architecture.model(), lora)
    losses_of, batch = architecture.task.losses_of, architecture.task.batch()
    expected = plain_loop(model, losses_of, batch)
    return by_truetune(with_checkpointing(model), losses_of, batch, expected)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", SAMPLE.split())
def test_the_clipped_sum_is_traced_and_equals_the_reference(name, lora):
    result = ours(name, lora)
    assert (result.method, result.reason) == ("trace", None)
    assert result.error <= TOLERANCE


def test_a_model_that_branches_on_the_data_runs_in_the_reference_and_is_told_where():
    result = ours("longformer", lora=False)
    assert result.method == "loop"
    assert "LongformerEncoder" in result.reason
    assert result.error <= TOLERANCE


def tiny(name, **options):
    task = ARCHITECTURES[name].task
    return prepared(ARCHITECTURES[name].model(**options), lora=False), task.losses_of, task.batch()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["mistral", "bert"])
def test_each_attention_implementation_is_traced(name, attention):
    assert_traced_exactly(*tiny(name, attn_implementation=attention))


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_each_fused_experts_implementation_is_traced(name, experts):
    assert_traced_exactly(*tiny(name, experts_implementation=experts))


def test_the_portable_kernel_for_experts_is_traced(monkeypatch):
    monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    assert_traced_exactly(*tiny("mixtral", experts_implementation="grouped_mm"))


def test_experts_run_one_by_one_in_python_are_left_to_the_reference():
    model, losses_of, batch = tiny("mixtral", experts_implementation="eager")
    result = by_truetune(model, losses_of, batch, plain_loop(model, losses_of, batch))
    assert result.method == "loop"
    assert "MixtralExperts" in result.reason
    assert result.error <= TOLERANCE


def test_lora_on_the_experts_is_traced():
    model, losses_of, batch = tiny("mixtral")
    config = peft.LoraConfig(
        r=2,
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    assert_traced_exactly(peft.get_peft_model(model, config), losses_of, batch)


@pytest.mark.parametrize("name", ["llama", "t5", "vit"])
def test_under_bf16_autocast_the_trace_differs_by_bf16_rounding_only(name):
    model, losses_of, batch = tiny(name)
    assert_traced_exactly(model, torch.autocast("cpu", torch.bfloat16)(losses_of), batch, 2e-2)
