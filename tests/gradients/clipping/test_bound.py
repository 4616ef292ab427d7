"""No example moves the sum by more than the bound: not by rounding, and not by being NaN."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.gradients.small import looped, small, unchanged
from tests.gradients.tracing.raw_trace import raw_pass
from tests.gradients.zoo import Case, build, clipped_sum, flat_grad
from truetune import backward_clipped
from truetune.backend.precision import full_precision
from truetune.gradients.clipping.clippers import FlatClipper, add_weighted
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.factored.forms import Dense, Outer


def near_equal_pairs(gap, width=256):
    """Each example's loss is the difference between its scores for two sequences."""
    torch.manual_seed(0)
    first = 100 * torch.randn(4, 1, 8, width)
    pairs = torch.cat([first, first + 100 * gap * torch.randn_like(first)], 1)
    direction = torch.randn(width)

    def losses_of(model, batch):
        scores = (model(batch["pairs"]) * direction).sum((2, 3))
        return scores[:, 0] - scores[:, 1]

    return Case(nn.Linear(width, width, bias=False), losses_of, {"pairs": pairs})


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 1])
def test_gram_terms_that_cancel_never_exceed_the_bound(gap):
    case = near_equal_pairs(gap)
    finished = raw_pass(case)
    assert isinstance(finished.gradients["weight"][0], Outer)
    clipped = FlatClipper(finished, Clipping(1.0)).clipped()
    for only in torch.eye(4):
        total = torch.zeros_like(case.model.weight)
        add_weighted(total, clipped.forms["weight"], only / clipped.norms)
        assert total.double().norm() <= 1 + 1e-5


def test_a_norm_blurred_by_cancellation_is_left_to_the_reference():
    blurred = near_equal_pairs(1e-3)
    result = backward_clipped(*blurred)
    assert result.method == "loop"
    assert_close(result.norms, looped(blurred).norm(dim=1), rtol=1e-3, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("method", ["trace", "loop"])
def test_an_example_that_is_not_finite_counts_as_zero(method, value):
    def middle(m, h, b):
        h = m.narrow(m.wide(h[:, :1] + m.table(b["y"])[:, None]))  # every kind of term
        return h if method == "trace" else unchanged(m, h, b["y"].tolist())

    case = small(middle, table=nn.Embedding(9, 6), wide=nn.Linear(6, 32), narrow=nn.Linear(32, 6))
    expected = clipped_sum(looped(case)[[0, 1, 3]], 0.5)
    case.batch["x"][2, 0, 0] = value
    result = backward_clipped(*case, 0.5)
    assert result.method == method
    assert result.norms.isfinite().tolist() == [True, True, False, True]
    assert_close(flat_grad(case.model), expected)


def test_reduced_precision_products_are_off_inside_and_back_on_after():
    switch = torch.backends.mkldnn.matmul
    before, switch.fp32_precision = switch.fp32_precision, "bf16"
    try:
        with torch.autocast("cpu"), full_precision(torch.device("cpu")):
            assert switch.fp32_precision == "ieee"
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
        assert switch.fp32_precision == "bf16"
    finally:
        switch.fp32_precision = before


def test_lora_under_checkpointing_keeps_no_activations():
    finished = raw_pass(build("llama", lora=True, checkpointing=True))
    assert finished.gradients.keys() == finished.parameters.keys()
    for name, (form,) in finished.gradients.items():
        assert isinstance(form, Dense)
        held = form.gradients.untyped_storage().nbytes()
        assert held == finished.examples * finished.parameters[name].nbytes
