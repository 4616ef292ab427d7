"""On the device, a private step takes the trace and gives what the plain loop gives."""

import pytest
import torch
from torch import nn

from tests.gradients import zoo
from tests.gradients.catalogue import ARCHITECTURES
from tests.gradients.measuring import prepared, with_checkpointing
from tests.gradients.on_device import (
    FULL,
    HALF,
    assert_clips_as_the_plain_loop,
    assert_exact_with_dropout,
    attention_by,
    in_bf16,
    moved,
    quantised_by_transformers,
    without_a_mask,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Flash attention takes no mask, and only the efficient kernel gives T5's bias a gradient.
KERNELS = [
    *((kind, name) for kind in ("flash", "efficient", "cudnn") for name in ("gpt2", "bert")),
    *((kind, "llama") for kind in ("flash", "efficient", "cudnn", "math")),
    *((kind, "t5") for kind in ("efficient", "math")),
]


def for_kernel(kind, name, device, **options):
    case = in_bf16(moved(zoo.build(name, **options), device), device)
    return without_a_mask(case) if kind == "flash" else case


def architecture(name, device):
    model, task = prepared(ARCHITECTURES[name].model(), lora=False), ARCHITECTURES[name].task
    return moved((with_checkpointing(model), task.losses_of, task.batch()), device)


@pytest.mark.parametrize("lean", [False, True], ids=["full", "lora, checkpointed"])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_zoo(device, name, lean):
    case = moved(zoo.build(name, lora=lean, checkpointing=lean), device)

    def losses_of(model, batch):
        with device:  # one model makes its positions and its mask without naming a device
            return case.losses_of(model, batch)

    assert_clips_as_the_plain_loop(
        case._replace(losses_of=losses_of) if name == "sequence_first" else case
    )


@pytest.mark.parametrize("name", ["qwen3", "bart", "gpt_oss", "swin", "resnet", "whisper"])
def test_other_architectures(device, name):
    assert_clips_as_the_plain_loop(architecture(name, device))


@pytest.mark.parametrize(("kind", "name"), KERNELS)
def test_each_attention_kernel_in_bf16_under_checkpointing(device, kind, name):
    case = for_kernel(kind, name, device, checkpointing=True)
    gradients = zoo.example_gradients(*case)
    with attention_by(kind, device):
        assert_clips_as_the_plain_loop(case, HALF, gradients=gradients)


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn", "math"])
def test_dropout_with_each_attention_kernel(device, kind):
    with attention_by(kind, device):
        assert_exact_with_dropout(for_kernel(kind, "gpt2", device, checkpointing=True), HALF)


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_dropout_in_fp32(device, name):
    assert_exact_with_dropout(moved(zoo.build(name), device))


@pytest.mark.parametrize("name", ["mixtral", "vit"])
def test_lora_in_bf16(device, name):
    assert_clips_as_the_plain_loop(in_bf16(moved(zoo.build(name, True), device), device), HALF)


def test_convolutions_in_tf32_stay_on_the_trace(device, torch_defaults):
    assert_clips_as_the_plain_loop(architecture("resnet", device), HALF)


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
def test_fused_norms(device, bf16):
    torch.manual_seed(0)
    frozen, instance = nn.BatchNorm2d(3).eval(), nn.InstanceNorm2d(3, affine=True)
    model = nn.Sequential(nn.Conv2d(3, 3, 1), frozen, nn.Tanh(), instance, nn.RMSNorm(5))
    batch = {"images": torch.randn(4, 3, 5, 5)}
    case = moved(
        (model, lambda model, batch: model(batch["images"]).exp().sum((1, 2, 3)), batch), device
    )
    assert_clips_as_the_plain_loop(in_bf16(case, device) if bf16 else case, HALF if bf16 else FULL)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(device, layer):
    torch.manual_seed(0)
    model, batch = layer(3, 5, 2, batch_first=True), {"steps": torch.randn(4, 6, 3)}
    case = model, lambda model, batch: model(batch["steps"])[0].sum((1, 2)), batch
    assert_clips_as_the_plain_loop(moved(case, device))


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 10 * FULL), ("bfloat16", HALF)])
def test_adapters_on_4_bit_layers(device, tmp_path, dtype, tolerance, checkpointing):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    case = quantised_by_transformers(tmp_path, device, checkpointing, load_in_4bit=True, **options)
    assert_clips_as_the_plain_loop(case, tolerance)


def test_adapters_on_8_bit_layers(device, tmp_path):
    case = quantised_by_transformers(tmp_path, device, load_in_8bit=True, llm_int8_threshold=0.0)
    assert_clips_as_the_plain_loop(case, HALF)
