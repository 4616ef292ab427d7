"""Computes cross-entropy through a linear output layer, a span of the vocabulary at a time.

Logits of all tokens for the whole vocabulary never exist at once. Autograd sees none of this.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from truetune.backend.precision import at_least_fp32
from truetune.gradients.fixed_shapes import block_height, product_in_blocks
from truetune.gradients.fused.cpu_matmul import product
from truetune.gradients.fused.kernels import FUSED_KERNELS

_ELEMENTS_AT_A_TIME = {"cpu": 1 << 21, "other": 1 << 25}
_MOST_KEPT_ELEMENTS = 1 << 25  # further spans are computed again when they are needed
_NARROWEST_SPAN = 512
_MOST_BLOCKS = 4


class OutputLayer:
    """Takes `hidden` [rows, width] and `targets`. With a `cap`, logits pass through a tanh.

    Given `most_rows`, that number sets the shape of every product, and the rows' own does not.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        cap: float | None,
        most_rows: int | None = None,
    ) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self._targets, self._cap = targets[:, None], cap
        at_a_time = _ELEMENTS_AT_A_TIME["cpu" if hidden.is_cpu else "other"]
        self._height = block_height(most_rows, _MOST_BLOCKS) if most_rows else None
        rows = most_rows or max(len(hidden), 1)
        width = max(at_a_time // rows // _NARROWEST_SPAN, 1) * _NARROWEST_SPAN
        self._spans = [slice(start, start + width) for start in range(0, len(weight), width)]
        self._kept: list[Tensor] = []

    @property
    def recomputes(self) -> bool:
        return len(self._kept) < len(self._spans)

    def losses(self, trains_hidden: bool, trains_layer: bool) -> tuple[Tensor, Tensor | None]:
        """Returns each row's loss and its gradient for `hidden`, in one sweep of the spans."""
        hidden, kept, elements = at_least_fp32(self.hidden), [], 0
        largest = hidden.new_full((len(hidden), 1), torch.finfo(hidden.dtype).min)
        total, chosen = torch.zeros_like(largest), torch.zeros_like(largest)
        grad_hidden = (
            torch.zeros_like(hidden) if trains_hidden else None
        )  # of all tokens but the target
        for span in self._spans:
            logits = self._logits(span)
            places, is_here = self._targets_in(span, logits)
            chosen = torch.where(is_here, logits.gather(1, places), chosen)
            earlier, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
            slopes, shrink = self._slopes(logits), (earlier - largest).exp()
            odds = logits.sub_(largest).exp_()
            total = total * shrink + odds.sum(1, keepdim=True)
            odds = odds if slopes is None else odds.mul_(slopes)
            odds.scatter_(1, places, odds.gather(1, places).masked_fill(is_here, 0))
            if grad_hidden is not None:
                grad_hidden.mul_(shrink).add_(self._product(self._cast(odds), self.weight[span]))
            if trains_layer and (elements := elements + odds.numel()) <= _MOST_KEPT_ELEMENTS:
                kept.append((span, odds, largest))
        self._log_total = largest + total.log()
        losses, slopes = self._log_total - chosen, self._slopes(chosen)
        self._at_targets = (-losses).expm1() * (1 if slopes is None else slopes)
        for span, odds, top in kept:
            self._kept.append(self._with_targets(odds.mul_((top - self._log_total).exp()), span))
        if grad_hidden is not None:
            grad_hidden = grad_hidden.div_(total).addcmul_(
                self._at_targets, self.weight[self._targets[:, 0]]
            )
        return losses[:, 0], grad_hidden

    def gradients(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields the losses' gradients for the logits, [rows, span]. They are read-only."""
        yield from zip(self._spans, self._kept, strict=False)
        for span in self._spans[len(self._kept) :]:
            logits = self._logits(span)
            slopes, chances = self._slopes(logits), logits.sub_(self._log_total).exp_()
            yield span, self._with_targets(chances if slopes is None else chances * slopes, span)

    def _logits(self, span: slice) -> Tensor:
        bias = None if self.bias is None else self._cast(self.bias[span])
        logits = at_least_fp32(self._product(self.hidden, self.weight[span].T, bias))
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits

    def _product(self, left: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._height is None:
            return product(left, self._cast(weight), bias)
        return product_in_blocks(FUSED_KERNELS, left, self._cast(weight), bias, self._height)

    def _slopes(self, logits: Tensor) -> Tensor | None:
        return 1 - (logits / self._cap).square_() if self._cap else None

    def _targets_in(self, span: slice, block: Tensor) -> tuple[Tensor, Tensor]:
        places = (self._targets - span.start).clamp(0, block.shape[1] - 1)
        return places, places + span.start == self._targets

    def _with_targets(self, block: Tensor, span: slice) -> Tensor:
        places, is_here = self._targets_in(span, block)
        return block.scatter_(1, places, self._at_targets.where(is_here, block.gather(1, places)))

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.hidden.dtype)
