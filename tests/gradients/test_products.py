"""oneDNN's products are the fp32 products, in every layout that a model may pass."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from truetune.gradients import internals, products

LAYOUTS = {
    "plain": lambda matrix: matrix,
    "transposed": lambda matrix: matrix.T.contiguous().T,
    "sliced": lambda matrix: torch.cat([matrix, matrix], 1)[:, 1 : 1 + matrix.shape[1]],
    "offset": lambda matrix: torch.cat([matrix, matrix])[1 : 1 + len(matrix)],
    "expanded": lambda matrix: matrix[:1].expand_as(matrix),
}


@pytest.fixture(autouse=True)
def always_onednn(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(products, "_onednn_is_much_quicker", lambda: True)
    monkeypatch.setattr(products, "_LEAST_WORK", 1)
    monkeypatch.setattr(products, "_BLOCK_ELEMENTS", 100)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("shape", [(9, 70, 33), (1, 7, 1), (6, 1, 5)])
def test_products_equal_those_in_fp64(left, right, shape):
    torch.manual_seed(0)
    left, right = LAYOUTS[left](torch.randn(shape[:2])), LAYOUTS[right](torch.randn(shape[1:]))
    bias, total = torch.randn(shape[2]), torch.ones(shape[2], shape[0]).T
    expected = (left.double() @ right.double()).float()
    torch.testing.assert_close(products.product(left, right, bias), expected + bias)
    products.add_product(total, left, right)
    torch.testing.assert_close(total, expected + 1)


def test_a_plain_pass_gives_the_same_gradients():
    model, inputs = nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 3)), torch.randn(5, 8)
    expected = torch.autograd.grad(model(inputs).square().sum(), [*model.parameters()])
    with products.QuickProducts():
        found = torch.autograd.grad(model(inputs).square().sum(), [*model.parameters()])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("work", "takes_onednn"),
    [
        (lambda square: products.product(square, square.T), True),
        (lambda square: products.product(square, square), True),
        (lambda square: products.product(square.T, square), False),
        (lambda square: products.product(square, square[:16].T), False),
        (lambda square: products.add_product(square.clone(), square, square), False),
        (lambda square: products.products(square[None], square[None]), False),
    ],
)
def test_a_small_gain_is_not_spent_on_copies_or_thin_matrices(work, takes_onednn, monkeypatch):
    spy = Mock(wraps=internals.onednn_linear)
    monkeypatch.setattr(internals, "onednn_linear", spy)
    monkeypatch.setattr(products, "_onednn_is_quicker", lambda: True)
    monkeypatch.setattr(products, "_onednn_is_much_quicker", lambda: False)
    work(torch.randn(64, 64))
    assert spy.called == takes_onednn
