"""Dropout's masks on a CPU, where torch takes a tenth of a T5 step to draw them one by one."""

import numpy as np
import torch
from torch import Tensor, nn

from truetune.gradients import internals
from truetune.gradients.ownership import has_strides

_LEAST_ELEMENTS = 1 << 13  # below this, seeding costs more than it saves


def draw_mask(mask: Tensor, chance: float = 0.5) -> Tensor:
    """`mask.bernoulli_(chance)`, with `chance` rounded down to 32 bits.

    The seed comes from torch's generator, so restoring that repeats the mask.
    """
    is_plain = type(mask) is Tensor and mask.is_cpu and mask.layout is torch.strided
    is_large = is_plain and mask.numel() >= _LEAST_ELEMENTS
    # Another mode may be waiting for this operator, as the one that turns dropout off is.
    if not is_large or not 0 < chance < 1 or internals.dispatch_modes():
        return mask.bernoulli_(chance)
    generator = np.random.SFC64(int(torch.randint(1 << 62, (), device="cpu")))
    words = generator.random_raw((mask.numel() + 1) // 2).view(np.uint32)[: mask.numel()]
    kept = words < np.uint32(chance * (1 << 32))
    return mask.copy_(torch.from_numpy(kept.view(np.uint8)).view(mask.shape))


def _dropout(layer: nn.Dropout, input: Tensor) -> Tensor:
    is_plain = type(input) is Tensor and input.is_cpu and has_strides(input)
    is_on = layer.training and 0 < layer.p < 1 and not layer.inplace
    if not (is_plain and is_on) or internals.is_transforming():
        return nn.Dropout.forward(layer, input)
    return input * draw_mask(torch.empty_like(input), 1 - layer.p).div_(1 - layer.p)


# For `running_with`, in passes outside the trace.
DROPOUT_LAYERS = {("torch.nn.modules.dropout", "Dropout"): _dropout}
