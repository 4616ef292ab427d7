"""Whole models on the operators that a GPU would give them: stand-ins, and bitsandbytes' own."""

import pytest
import torch
from torch import nn

from tests.gradients import zoo
from tests.gradients.on_device import (
    HALF,
    Operators,
    assert_clips_as_the_plain_loop,
    assert_exact_with_dropout,
    attention_by,
    quantised_by_transformers,
    without_a_mask,
)
from tests.gradients.tracing.raw_trace import (
    assert_equal_to_loop,
    assert_traced_exactly,
    by_raw_trace,
)
from tests.gradients.tracing.stand_ins import cuda_kernels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CPU = torch.device("cpu")


@pytest.mark.parametrize(("kind", "name"), [("efficient", "t5"), ("cudnn", "bert")])
def test_attention_under_checkpointing_gives_the_gradients_of_torchs_own(kind, name):
    case = zoo.build(name, checkpointing=True)
    expected = zoo.example_gradients(*case)
    with attention_by(kind, CPU):
        cause, gradients, norms = by_raw_trace(*case)
    assert cause is None, str(cause)
    assert_equal_to_loop(gradients, norms, expected, 1e-5)


def test_t5_runs_one_example_alone():
    model, losses_of, batch = zoo.build("t5")
    with attention_by("efficient", CPU):
        assert_traced_exactly(model, losses_of, {name: rows[:1] for name, rows in batch.items()})


@pytest.mark.parametrize(("kind", "layer"), [("lstm", nn.LSTMCell), ("gru", nn.GRUCell)])
def test_fused_recurrent_cells_are_traced(kind, layer):
    def losses_of(cell, batch):
        gates = batch["x"] @ cell.weight_ih.T, batch["x"] @ cell.weight_hh.T
        fused = getattr(torch.ops.aten, f"_thnn_fused_{kind}_cell")
        return fused(*gates, batch["x"], cell.bias_ih, cell.bias_hh)[0].sum(1)

    torch.manual_seed(0)
    with cuda_kernels():
        assert_traced_exactly(layer(3, 3), losses_of, {"x": torch.randn(4, 3)})


def test_flash_attention_with_grouped_heads_and_dropout_is_traced():
    with attention_by("flash", CPU):
        assert_exact_with_dropout(without_a_mask(zoo.build("llama")))


def test_fused_norms_are_traced():
    torch.manual_seed(0)
    frozen, instance = nn.BatchNorm1d(3).eval(), nn.InstanceNorm1d(3, affine=True)
    model = nn.Sequential(nn.Conv1d(3, 3, 1), frozen, nn.Tanh(), instance, nn.RMSNorm(5))
    batch = {"x": torch.randn(4, 3, 5)}
    with cuda_kernels("flash"), Operators() as operators:
        assert_traced_exactly(model, lambda model, rows: model(rows["x"]).exp().sum((1, 2)), batch)
    assert {"cudnn_batch_norm_backward", "_fused_rms_norm_backward"} <= operators.names


def test_adapters_on_4_bit_layers_are_traced(tmp_path):
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    case = quantised_by_transformers(tmp_path, CPU, True, **options, bnb_4bit_use_double_quant=True)
    assert_clips_as_the_plain_loop(case)


@pytest.mark.parametrize(("threshold", "method"), [(0.0, "trace"), (2.0, "loop")])
def test_8_bit_layers_are_traced_unless_they_share_outliers(tmp_path, threshold, method):
    case = quantised_by_transformers(tmp_path, CPU, load_in_8bit=True, llm_int8_threshold=threshold)
    case.model.eval()  # in training, a CPU would not use the operators that a GPU does
    result = assert_clips_as_the_plain_loop(case, HALF, method)
    assert method == "trace" or "int8_vectorwise_quant" in result.reason
