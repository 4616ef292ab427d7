"""Whatever happens between a weight and its use, each example's share goes through it alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from tests.gradients.small import (
    WIDTH,
    assert_left_to_the_loop,
    assert_traced_exactly,
    small,
)

WEIGHTS = {
    "base_plus_delta": lambda m: m.inner.weight + m.first.weight,
    "scaled_difference": lambda m: torch.sub(m.inner.weight, m.first.weight, alpha=0.3),
    "shared_then_transposed": lambda m: (lambda w: w + w.T)(m.inner.weight + m.first.weight),
    "product": lambda m: m.inner.weight @ m.first.weight,
    "broadcast": lambda m: m.inner.weight * m.inner.bias[:, None],
    "joined_halves": lambda m: torch.cat([m.inner.weight[:3], m.first.weight[3:]]),
    "softmax": lambda m: m.inner.weight.softmax(0),
    "cast": lambda m: m.inner.weight.double().float(),
    "reshaped": lambda m: m.inner.weight.view(2, 3, WIDTH).permute(1, 0, 2).reshape(WIDTH, WIDTH),
}


@pytest.mark.parametrize("steps", [1, 5], ids=["factors", "written_out"])
@pytest.mark.parametrize("name", WEIGHTS)
def test_a_computed_weight_is_traced_exactly(name, steps):
    assert_traced_exactly(small(lambda m, h, b: F.linear(h[:, :steps], WEIGHTS[name](m))))


def test_a_parametrisation_is_traced_exactly():
    layer = parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
    assert_traced_exactly(small(lambda m, h, b: m.layer(h), layer=layer))


def with_weight_gradient(formula):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, weight):
            ctx.save_for_backward(rows, weight)
            return rows @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            rows, weight = ctx.saved_tensors
            return gradient @ weight, formula(gradient.clone(), rows, weight)

    return small(lambda m, h, b: Product.apply(h[:, 0], m.inner.weight)[:, None])


SHARE_BY_SHARE = {
    "alpha": lambda g, x, w: torch.add(g.T @ x, g.T @ x.sign(), alpha=0.1),
    "decay": lambda g, x, w: g.T @ x + 0.1 * w,
    "constant": lambda g, x, w: g.T @ x + 1,
    "sign": lambda g, x, w: (g.T @ x).sign(),
    "squared": lambda g, x, w: (g.T @ x) * (g.T @ x),
    "added_to_itself": lambda g, x, w: (lambda d: d + d.T + d)(g.T @ x),
    "broadcast_bias": lambda g, x, w: g.T @ x + g.sum(0),
}
UNPROVED = {
    "in_place": lambda g, x, w: (g.T @ x).mul_(2),
    "into_a_plain_tensor": lambda g, x, w: torch.zeros_like(w).add_(g.T @ x),
    "factor_overwritten": lambda g, x, w: (g.T @ x, g.zero_())[0],
    "scaled_by_the_batch": lambda g, x, w: g.T @ x / x.abs().max(),
    "one_example_for_all": lambda g, x, w: g.T @ x[:1].expand_as(x),
    "no_examples_gradient": lambda g, x, w: w.clone(),
}


@pytest.mark.parametrize("name", SHARE_BY_SHARE)
def test_a_hand_written_weight_gradient_is_traced_exactly(name):
    assert_traced_exactly(with_weight_gradient(SHARE_BY_SHARE[name]))


@pytest.mark.parametrize("name", UNPROVED)
def test_a_weight_gradient_that_cannot_be_split_is_left_to_the_reference(name):
    assert_left_to_the_loop(with_weight_gradient(UNPROVED[name]))
