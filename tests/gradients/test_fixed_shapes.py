"""At a fixed shape, no example changes how another is computed."""

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

from truetune.backend import torch_private
from truetune.backend.batch import FixedShape
from truetune.gradients.api import build_engine
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.fixed_shapes import grouped_product
from truetune.gradients.kernels import TORCH_KERNELS
from truetune.gradients.reference import per_example_losses
from truetune.models.dummy_inputs import DummyInputs
from truetune.models.objectives.task_loss import TaskLosses, with_head
from truetune.tasks.registry import task_named

CLIPPING = Clipping(0.1)
SIZE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 700}
SIZE |= {"num_attention_heads": 2, "num_key_value_heads": 2}
MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SIZE)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**SIZE, num_local_experts=4)),
}


def texts(lengths):
    ids = torch.stack([torch.arange(length, length + 32) * 7 % 700 for length in lengths])
    mask = torch.arange(32) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def clipped_sum(model, losses_of, batch, shape, engine=None):
    model.zero_grad()
    clipped = (engine or build_engine()).add_clipped(model, losses_of, batch, CLIPPING, shape)
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]), clipped


@pytest.mark.parametrize("name", MODELS)
def test_no_half_precision_product_takes_its_shape_from_the_batch(name, monkeypatch):
    torch.manual_seed(0)
    model, seen = MODELS[name]().train(), []
    model.to(torch.bfloat16 if name == "mixtral" else torch.float32)
    for part, weight in model.named_parameters():
        weight.requires_grad_("experts" not in part)
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    losses_of, shape = with_head(TaskLosses(task_named("causal_lm"), "bf16"), model), FixedShape(8)
    assert losses_of.head

    def record(left, right, *_, **__):  # Every product asks this first.
        if left.dtype is torch.bfloat16:
            seen[-1].add((left.shape, right.shape))
        return False

    monkeypatch.setattr("truetune.gradients.fused.cpu_matmul._suits_onednn", record)
    engine = build_engine()
    norms = []
    for lengths in ([9, 20], [9, 20], [32, 31, 30, 9, 29, 20, 28]):  # the first is also verified
        seen.append(set())
        clipped = engine.add_clipped(model, losses_of, texts(lengths), CLIPPING, shape)
        assert clipped.method == "trace"
        norms.append(clipped.norms[[lengths.index(9), lengths.index(20)]])
    assert seen[1] == seen[2] != set()
    assert name == "llama" or any(right == (128, 512) and left[0] < 256 for left, right in seen[2])
    torch.testing.assert_close(norms[1], norms[2], rtol=1e-5, atol=0)


def test_dummy_rows_add_nothing_and_are_not_reported():
    torch.manual_seed(0)
    model, losses_of, batch = (
        MODELS["llama"](),
        TaskLosses(task_named("causal_lm")),
        texts([9, 20, 32]),
    )
    shape = FixedShape(5, DummyInputs.for_model(model))
    found, clipped = clipped_sum(model, with_head(losses_of, model), batch, shape)
    model.zero_grad()
    looped = build_engine("reference").add_clipped(model, losses_of, batch, CLIPPING)
    assert clipped.method == "trace"
    torch.testing.assert_close((clipped.norms, clipped.losses), (looped.norms, looped.losses))
    torch.testing.assert_close(found, torch.cat([w.grad.flatten() for w in model.parameters()]))


def test_grouped_products_equal_each_experts_own():
    rows, weights = torch.randn(50, 4), torch.randn(3, 4, 5)
    expected = torch.cat([rows[:41] @ weights[0], rows[41:] @ weights[2]])
    torch.testing.assert_close(
        grouped_product(TORCH_KERNELS, rows, weights, torch.tensor([41, 41, 50])), expected
    )


def signed_sums(model, batch):
    return (model(batch["points"]).sum(2) * torch.tensor([1.0, -1.0])).sum(1)


@pytest.mark.parametrize("awkward", ["cancels", "is not a number"])
def test_an_awkward_example_does_not_send_the_others_to_the_reference(awkward):
    torch.manual_seed(0)
    model, points = nn.Linear(16, 16, bias=False), torch.randn(4, 2, 16)
    shape = FixedShape(4, DummyInputs.for_model(model))
    without, _ = clipped_sum(model, signed_sums, {"points": points[1:]}, shape)
    points[0] = 1e3 * points[0, 0] + points[0] / 100 if awkward == "cancels" else torch.nan
    within, clipped = clipped_sum(model, signed_sums, {"points": points}, shape)
    assert clipped.method == "trace"
    assert (within - without).norm() <= CLIPPING.max_norm * 1.001


def test_the_trace_is_compared_with_the_reference_on_dummy_rows_alone():
    model, compared = nn.Linear(3, 1), []

    def by_position(model, batch):
        with torch_private.without_dispatch_modes(), torch_private.without_function_modes():
            compared.append(bool((batch["points"] == 7).any()))
        return model(batch["points"])[:, 0] * torch.arange(1.0, 1 + len(batch["points"]))

    batch = {"points": torch.full((2, 3), 7.0)}
    _, clipped = clipped_sum(model, by_position, batch, FixedShape(4, DummyInputs.for_model(model)))
    assert "another result in a batch than alone" in clipped.reason
    assert compared[-2:] == [True, True]  # the reference, which skips the fillers
    assert not any(compared[:-2])


def test_a_cause_at_one_shape_does_not_reach_another():
    def reads_long_ones(model, batch):
        points = batch["points"]
        return model(points * (points.max().item() if points.shape[1] > 2 else 1)).sum((1, 2))

    model, engine, methods = nn.Linear(3, 1), build_engine(), []
    for length in (3, 2):
        batch = {"points": torch.rand(2, length, 3)}
        methods.append(clipped_sum(model, reads_long_ones, batch, FixedShape(2), engine)[1].method)
    assert methods == ["loop", "trace"]


def test_rows_that_a_mask_selects_take_the_reference_whatever_their_number():
    def selected(model, batch):
        mask = batch["points"][..., 0] > 0
        return per_example_losses(lambda: F.relu(model(batch["points"][mask])).mean(), batch)

    model, batch = nn.Linear(3, 4), {"points": torch.rand(3, 2, 3) + 1}
    assert clipped_sum(model, selected, batch, None)[1].method == "trace"
    assert "rounding" in clipped_sum(model, selected, batch, FixedShape(3))[1].reason
