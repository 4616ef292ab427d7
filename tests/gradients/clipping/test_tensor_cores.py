"""With bf16 factors on tensor cores, the sum stays accurate and each example within the bound."""

import pytest
import torch

from tests.gradients import zoo
from tests.gradients.as_on_a_gpu import as_on_a_gpu
from tests.gradients.fused.test_cross_entropy import FORMS, Writer, fused, materialize
from tests.gradients.on_device import HALF, assert_clips_as_the_plain_loop, in_bf16
from truetune.gradients.factored import ghost_norm
from truetune.gradients.factored.forms import Outer
from truetune.gradients.factored.ghost_norm import squared_norms, total_squared_norms

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def gpu():
    with as_on_a_gpu():
        yield


def cancelling(gap, height, width):
    """Each example's second row nearly undoes its first, with another rounding when scaled."""
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(16, 1, size, generator=generator) for size in (height, width))
    other = right + gap * torch.randn(right.shape, generator=generator)
    left, right = left.bfloat16(), torch.cat([right, other], 1).bfloat16()
    return Outer(torch.cat([left, -left], 1), right)


def longest_clipped(form):
    factors, found = squared_norms((form,))[0].rsqrt(), []
    for only in torch.eye(len(factors)):
        total = torch.zeros(form.left.shape[2], form.right.shape[2])
        form.add_to(total, only * factors)
        found.append(float(total.double().norm()))
    return max(found)


@pytest.mark.parametrize("sizes", [(24, 2048), (2048, 24)], ids=str)
@pytest.mark.parametrize("gap", [0, 1e-3, 1e-2, 1e-1, 1])
def test_rows_that_cancel_never_exceed_the_bound(gap, sizes):
    assert longest_clipped(cancelling(gap, *sizes)) <= 1 + 1e-6


def test_a_wide_row_exceeds_the_bound_only_without_their_own_slack(monkeypatch):
    wide = Outer(torch.randn(2, 1, 8).bfloat16(), torch.randn(2, 1, 16384).bfloat16())
    assert longest_clipped(wide) <= 1
    monkeypatch.setattr(ghost_norm, "slack_share", lambda *_: 0.0)
    assert longest_clipped(wide) > 1 + 1e-6


def test_the_weighted_sum_has_far_more_digits_than_bf16():
    form, weights = cancelling(1, 24, 40), torch.rand(16)
    total = torch.zeros(24, 40)
    form.add_to(total, weights)
    expected = torch.einsum(
        "erh,erw,e->hw", form.left.double(), form.right.double(), weights.double()
    )
    assert zoo.relative_error(total.double(), expected) < 2e-5


def test_like_products_have_the_same_norms_together_as_apart():
    gradients = [(cancelling(gap, 24, 40),) for gap in (0.1, 1, 3)]
    (together,) = total_squared_norms(gradients)
    torch.testing.assert_close(together, sum(map(squared_norms, gradients)))


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_whole_models(name):
    assert_clips_as_the_plain_loop(in_bf16(zoo.build(name), CPU), HALF)


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_output_layer_at_every_position(form, bf16):
    torch.manual_seed(0)
    ids, labels = torch.randint(20, (2, 5, 7))
    labels[torch.rand(5, 7) < 0.4] = -100
    case = zoo.Case(Writer(**form), fused, {"ids": ids, "labels": labels, "scale": torch.ones(5)})
    gradients = zoo.example_gradients(case.model, materialize, case.batch)
    case = in_bf16(case, CPU) if bf16 else case
    assert_clips_as_the_plain_loop(case, HALF if bf16 else 1e-4, gradients=gradients)
