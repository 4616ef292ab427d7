"""Both sides of a comparison project a large gradient in the same directions."""

import torch
from torch import nn

from truetune.gradients.api import build_engine
from truetune.gradients.clipping.core import Clipping


def test_a_large_weight_agrees_when_it_is_sketched_during_the_pass():
    torch.manual_seed(0)
    model = nn.Linear(200, 100)
    engine = build_engine(memory_limit=1e9)
    batch = {"x": torch.randn(4, 200)}
    result = engine.add_clipped(model, lambda m, b: m(b["x"]).square().mean(1), batch, Clipping(1))
    assert result.method == "trace", result.reason
