"""The masks that truetune draws on a CPU are dropout's, and repeat when torch's would."""

import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.checkpoint import checkpoint

from truetune import backward_clipped
from truetune.gradients.fused.dropout import DROPOUT_LAYERS, draw_mask
from truetune.gradients.fused.forward_override import override_forwards


@pytest.mark.parametrize("chance", [0.03, 0.5, 0.9])
def test_each_element_is_kept_on_its_own_with_the_chance(chance):
    torch.manual_seed(0)
    first, second = (draw_mask(torch.empty(301, 333).T, chance) for _ in range(2))
    for both in (first * second, first[:-1:2] * first[1::2], first[:, :-1:2] * first[:, 1::2]):
        assert stats.binomtest(int(both.sum()), both.numel(), chance**2).pvalue > 1e-3
    assert stats.binomtest(int(first.sum()), first.numel(), chance).pvalue > 1e-3


def test_a_checkpointed_pass_meets_the_same_masks_and_stays_on_the_trace():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4096), nn.Dropout(0.5), nn.Linear(4096, 1))
    batch = {"x": torch.randn(6, 4)}

    def gradient(seed, through):
        model.zero_grad()
        torch.manual_seed(seed)
        clipped = backward_clipped(model, lambda m, b: through(m, b["x"])[:, 0], batch, 1e9)
        assert clipped.method == "trace"
        return model[0].weight.grad

    def checkpointed(module, inputs):
        return checkpoint(module, inputs, use_reentrant=False)

    for through in (
        nn.Module.__call__,
        checkpointed,
    ):  # the comparisons with the reference come first
        gradient(0, through)
    plain = gradient(1, nn.Module.__call__)
    torch.testing.assert_close(gradient(1, checkpointed), plain)
    assert not torch.allclose(gradient(2, checkpointed), plain)


def test_an_ordinary_pass_drops_and_rescales_and_repeats_under_checkpointing():
    layer, ones = nn.Dropout(0.25), torch.ones(64, 1024, requires_grad=True)
    with override_forwards(layer, DROPOUT_LAYERS):
        dropped = checkpoint(layer, ones, use_reentrant=False)
        dropped.sum().backward()
        assert layer.eval()(ones) is ones
    torch.testing.assert_close(dropped.unique(), torch.tensor([0, 4 / 3]))
    assert abs(float((dropped == 0).float().mean()) - 0.25) < 0.02
    assert torch.equal(ones.grad, dropped)
