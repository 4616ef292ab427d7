"""A second pass gives the sum that keeping every gradient gives."""

import pytest
import torch
from torch import nn

from tests.gradients.zoo import ZOO, build, flat_grad, relative_error
from truetune import backward_clipped
from truetune.gradients.api import build_engine
from truetune.gradients.clipping.core import Clipping

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


def clipped_within(budget, model, losses_of, batch, max_norm=0.1):
    passes, engine = [], build_engine(memory_limit=budget)
    for _ in range(2):  # the first call also compares with the reference
        passes.clear()
        model.zero_grad()
        torch.manual_seed(0)
        result = engine.add_clipped(
            model, lambda *call: passes.append(1) or losses_of(*call), batch, Clipping(max_norm)
        )
    assert result.method == "trace", result.reason
    return flat_grad(model), len(passes), torch.rand(())


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_under_checkpointing(name):
    case = build(name, False, True)
    (kept, once, _), (again, twice, _) = (clipped_within(b, *case) for b in (None, 20_000))
    assert (once, twice) == (1, 2)
    assert relative_error(again, kept) < 1e-5


def squares(model, batch):
    return model(batch["x"]).square().sum(1)


@pytest.mark.parametrize("examples", [1, 5])
def test_both_passes_have_one_dropout_and_a_broken_example_stays_out(examples):
    model = nn.Sequential(nn.Linear(4, 9), nn.Dropout(0.5), nn.Linear(9, 3))
    batch = {"x": torch.randn(examples, 4)}
    batch["x"][1:2] = torch.nan
    kept, again = (clipped_within(budget, model, squares, batch) for budget in (None, 0))
    torch.testing.assert_close(again[::2], kept[::2])
    assert kept[0].norm() > 0.01


def test_the_bound_holds_if_the_second_pass_differs():
    model, scales = nn.Linear(4, 3), iter([1.0, 1.0, 1.0, 50.0])  # The first two are compared.
    build_engine(memory_limit=0).add_clipped(
        model, lambda *call: squares(*call) * next(scales), {"x": torch.ones(1, 4)}, Clipping(0.1)
    )
    assert next(scales, None) is None
    assert flat_grad(model).norm() <= 0.1 * (1 + 1e-5)


def test_the_comparison_with_the_reference_never_takes_a_larger_batch():
    sizes, batch = [], {"x": torch.randn(2, 4)}
    backward_clipped(
        nn.Linear(4, 3), lambda m, b: sizes.append(len(b["x"])) or squares(m, b), batch
    )
    assert max(sizes) == 2
