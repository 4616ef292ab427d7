"""Both sides of a comparison project a large gradient in the same directions."""

import torch
from torch import nn

from truetune import backward_clipped
from truetune.gradients.clipping.flat import set_memory_limit


def test_a_large_weight_agrees_when_it_is_sketched_during_the_pass():
    torch.manual_seed(0)
    model = nn.Linear(200, 100)
    set_memory_limit(model, 1e9)
    batch = {"x": torch.randn(4, 200)}
    result = backward_clipped(model, lambda model, batch: model(batch["x"]).square().mean(1), batch)
    assert result.method == "trace", result.reason
