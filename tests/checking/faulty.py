"""Models that must not be trained privately, each with what its refusal has to say."""

import torch
from torch import nn

from tests.gradients.small import WIDTH, small


class Centred(nn.Module):
    def forward(self, h):
        return h - h.mean(0)


class Scaled(nn.Module):
    def forward(self, h):
        return h / h.abs().max().item()


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(WIDTH))

    def forward(self, h):
        self.average.lerp_(h.detach().mean((0, 1)), 0.1)
        return h


class Peak(nn.Module):
    """Keeps a running maximum as a Python number."""

    def __init__(self):
        super().__init__()
        self.peak = 1.0

    def forward(self, h):
        self.peak = max(self.peak, h.abs().max().item())
        return h / self.peak


class Carrying(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = None

    def forward(self, h):
        h = h if self.state is None else h + self.state
        self.state = h.detach().mean(0)
        return h


def around(make, use=lambda layer, h: layer(h)):
    return lambda: small(lambda m, h, b: use(m.layer, h), layer=make())


MIXING = {
    "batch mean": (around(Centred), r"layer \(Centred\), .*faulty.py:\d+: aten.mean"),
    "batch maximum": (around(Scaled), r"layer \(Scaled\), .*faulty.py:\d+"),
    "attention over the batch": (
        around(lambda: nn.MultiheadAttention(WIDTH, 2), lambda layer, h: layer(h, h, h)[0]),
        r"layer \(MultiheadAttention\).*influence one another",
    ),
}
REMEMBERING = {
    "batch norm": (
        around(lambda: nn.BatchNorm1d(WIDTH), lambda layer, h: layer(h.mT).mT),
        r"layer \(BatchNorm1d\).*GroupNorm",
    ),
    "buffer": (around(Averaging), r"layer \(Averaging\) updates `average`"),
    "number": (around(Peak), r"layer \(Peak\)"),
    "hidden state": (around(Carrying), r"layer \(Carrying\) keeps `state`"),
}
