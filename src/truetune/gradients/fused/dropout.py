"""Draws dropout's masks on a CPU, where torch takes a tenth of a T5 step to draw them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truetune.backend.views import has_strides
from truetune.gradients.fused.cpu_matmul import no_dispatch_mode_active
from truetune.gradients.fused.forward_override import Overrides, is_written_in
from truetune.gradients.opaque import opaque

_LEAST_ELEMENTS = 1 << 13  # below this, seeding costs more than it saves


def draw_mask(mask: Tensor, chance: float = 0.5) -> Tensor:
    """Does `mask.bernoulli_(chance)`, with `chance` rounded down to 32 bits.

    The seed comes from torch's generator, so restoring that repeats the mask.
    """
    is_plain = type(mask) is Tensor and mask.is_cpu and mask.layout is torch.strided
    if not (is_plain and mask.numel() >= _LEAST_ELEMENTS and 0 < chance < 1):
        return mask.bernoulli_(chance)
    return opaque(_draw_with_numpy, mask, chance)


def _draw_with_numpy(mask: Tensor, chance: float) -> Tensor:
    # Another mode may be waiting for this operator, as the one that turns dropout off is.
    if not no_dispatch_mode_active():
        return mask.bernoulli_(chance)
    generator = np.random.SFC64(int(torch.randint(1 << 62, (), device="cpu")))
    words = generator.random_raw((mask.numel() + 1) // 2).view(np.uint32)[: mask.numel()]
    kept = words < np.uint32(chance * (1 << 32))
    return mask.copy_(torch.from_numpy(kept.view(np.uint8)).view(mask.shape))


def _dropout(layer: nn.Dropout, values: Tensor) -> Tensor | None:
    is_plain = type(values) is Tensor and values.is_cpu and has_strides(values)
    is_on = layer.training and 0 < layer.p < 1 and not layer.inplace
    if not (is_plain and is_on and is_written_in(F.dropout, F.__name__)):
        return None
    return values * draw_mask(torch.empty_like(values), 1 - layer.p).div_(1 - layer.p)


# For passes outside the trace.
DROPOUT_LAYERS: Overrides = {("torch.nn.modules.dropout", "Dropout"): _dropout}
