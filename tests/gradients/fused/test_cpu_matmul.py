"""oneDNN's products are the fp32 products, in every layout that a model may pass."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from truetune.backend import torch_private
from truetune.gradients.fused import cpu_matmul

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
    monkeypatch.setattr(cpu_matmul, "_onednn_is_much_quicker", lambda: True)
    monkeypatch.setattr(cpu_matmul, "_LEAST_WORK", 1)
    monkeypatch.setattr(cpu_matmul, "_BLOCK_ELEMENTS", 100)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("shape", [(9, 70, 33), (1, 7, 1), (6, 1, 5)])
def test_products_equal_those_in_fp64(left, right, shape):
    torch.manual_seed(0)
    left, right = LAYOUTS[left](torch.randn(shape[:2])), LAYOUTS[right](torch.randn(shape[1:]))
    bias, total = torch.randn(shape[2]), torch.ones(shape[2], shape[0]).T
    expected = (left.double() @ right.double()).float()
    torch.testing.assert_close(cpu_matmul.product(left, right, bias), expected + bias)
    cpu_matmul.add_product(total, left, right)
    torch.testing.assert_close(total, expected + 1)


def test_a_plain_pass_gives_the_same_gradients():
    model, inputs = nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 3)), torch.randn(5, 8)
    expected = torch.autograd.grad(model(inputs).square().sum(), [*model.parameters()])
    with cpu_matmul.QuickProducts():
        found = torch.autograd.grad(model(inputs).square().sum(), [*model.parameters()])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("work", "takes_onednn"),
    [
        (lambda square: cpu_matmul.product(square, square.T), True),
        (lambda square: cpu_matmul.product(square, square), True),
        (lambda square: cpu_matmul.product(square.T, square), False),
        (lambda square: cpu_matmul.product(square, square[:16].T), False),
        (lambda square: cpu_matmul.add_product(square.clone(), square, square), False),
        (lambda square: cpu_matmul.products(square[None], square[None]), False),
    ],
)
def test_a_small_gain_is_not_spent_on_copies_or_thin_matrices(work, takes_onednn, monkeypatch):
    spy = Mock(wraps=torch_private.onednn_linear)
    monkeypatch.setattr(torch_private, "onednn_linear", spy)
    monkeypatch.setattr(cpu_matmul, "_onednn_is_quicker", lambda: True)
    monkeypatch.setattr(cpu_matmul, "_onednn_is_much_quicker", lambda: False)
    work(torch.randn(64, 64))
    assert spy.called == takes_onednn
