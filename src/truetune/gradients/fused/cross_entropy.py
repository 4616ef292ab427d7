"""Runs the output layer and the loss as one step of autograd, at supervised positions alone.

The trace does not look inside, so the step sets its own taints: position t of example b depends on
that position's hidden state and label, and on nothing else of the batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.backend import devices, torch_private
from truetune.backend.parameters import is_sharded
from truetune.backend.precision import at_least_fp32
from truetune.gradients.factored.forms import Streamed
from truetune.gradients.factored.products import use_tensor_cores
from truetune.gradients.fixed_shapes import block_height, product_in_blocks, shapes_are_fixed
from truetune.gradients.fused.cpu_matmul import product
from truetune.gradients.fused.kernels import FUSED_KERNELS
from truetune.gradients.opaque import opaque
from truetune.gradients.tracing.deferred import Deferred, from_gradients
from truetune.gradients.tracing.dispatch_mode import running_trace
from truetune.gradients.tracing.taint import COMBINED, merge

Spans = Iterator[tuple[slice, Tensor]]

_IGNORED = -100  # as in F.cross_entropy
_ELEMENTS_AT_A_TIME = {"cpu": 1 << 21, "other": 1 << 27}
_MOST_KEPT_ELEMENTS = 1 << 25  # on a CPU; further spans are computed again when they are needed
_NARROWEST_SPAN = 512
_MOST_BLOCKS = 4


def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None = None
) -> Tensor:
    """Returns [examples, positions]: the cross-entropy of the linear layer's logits, or 0."""
    trace = running_trace()
    with torch_private.without_function_modes():
        fuses = (
            trace is None
            or trace.is_single_example
            or trace.equal_runs_of((labels, hidden), (weight, bias))
        )
    if fuses:
        return _TokenLosses.apply(hidden, weight, bias, labels, cap, trace, torch.is_grad_enabled())
    return plain_token_losses(hidden, weight, bias, labels, cap)


def plain_token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None = None
) -> Tensor:
    """Computes the same in torch's own operators, which the trace can follow."""
    logits = at_least_fp32(F.linear(hidden, weight, bias))
    logits = (logits / cap).tanh() * cap if cap else logits
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)


@contextmanager
def _unseen(device: torch.device) -> Iterator[None]:
    with (
        torch_private.without_function_modes(),
        torch_private.without_dispatch_modes(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        hidden, weight, bias, labels, cap, ctx.trace, is_training = given
        device = hidden.device
        casts = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if casts else weight.dtype
        wanted = [is_training and each for each in ctx.needs_input_grad[:3]]
        with _unseen(device):
            ctx.state, losses = opaque(_forward, hidden, weight, bias, labels, cap, dtype, wanted)
            ctx.like, ctx.taint = (weight.shape, weight.new_empty(0)), None
            if ctx.trace is not None:
                ctx.trace.used_half_precision |= dtype in (torch.bfloat16, torch.float16)
                for operand in (each for each in given[:4] if each is not None):
                    ctx.taint = merge(ctx.taint, ctx.trace.taint_store.read(operand))
                ctx.trace.taint_store.assign(losses, ctx.taint)
        return losses

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), trace = gradients, ctx.trace
        with _unseen(gradient.device):
            taint = merge(ctx.taint, trace.taint_store.read(gradient)) if trace else None
            if trace is not None and not trace.is_single_example and taint == ctx.taint:
                how = trace.examples, is_sharded(trace.model)
                of_hidden, form, sums = opaque(_by_example, ctx.state, gradient, *how)
                of_weight = None if form is None else Deferred((form,), *ctx.like)
                found = of_hidden, of_weight, None if sums is None else from_gradients(sums)
            else:
                found = opaque(_summed, ctx.state, gradient)
                taint = taint if trace is None or trace.is_single_example else COMBINED
            for each in found:
                if trace is not None and each is not None and not isinstance(each, Deferred):
                    trace.taint_store.assign(each, taint)
        del ctx.state  # the graph may outlive this pass
        return *found, None, None, None, None


@dataclass(eq=False)
class _Saved:
    layer: "OutputLayer"
    places: Tensor  # of the layer's rows, among all positions
    is_supervised: Tensor  # [rows]
    grad_hidden: Tensor | None
    hidden_like: tuple[torch.Size, torch.dtype]
    wanted: Sequence[bool]  # the gradients of the hidden states, the weight and the bias

    def scales(self, gradient: Tensor) -> Tensor:
        return gradient.flatten()[self.places].where(self.is_supervised, 0)[:, None]

    def of_hidden(self, scales: Tensor) -> Tensor | None:
        if self.grad_hidden is None:
            return None
        shape, dtype = self.hidden_like
        rows = self.grad_hidden.mul_(scales).to(dtype)
        return _among_zeros(rows, self.places, shape[:-1].numel()).view(shape)


def _among_zeros(rows: Tensor, places: Tensor, height: int) -> Tensor:
    if len(rows) == height:
        return rows
    return rows.new_zeros(height, *rows.shape[1:]).index_copy_(0, places, rows)


def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    cap: float | None,
    dtype: torch.dtype,
    wanted: Sequence[bool],
) -> tuple[_Saved, Tensor]:
    """A GPU computes every position, since it would have to be waited for to count the others."""
    rows, targets, most_rows = hidden.flatten(0, -2), labels.flatten(), None
    is_supervised = targets != _IGNORED
    if devices.reads_are_free(hidden):
        (places,) = is_supervised.nonzero(as_tuple=True)
        rows, targets, is_supervised = rows[places], targets[places], is_supervised[places]
        most_rows = labels.numel() if shapes_are_fixed() else None
    else:  # What padding gives need not be finite.
        places = torch.arange(len(rows), device=rows.device)
        rows, targets = rows.where(is_supervised[:, None], 0), targets * is_supervised
    weight[:, 0].gather(0, targets)  # raises for a label beyond the vocabulary
    layer = OutputLayer(rows.to(dtype), weight, bias, targets, cap, most_rows)
    each, grad_hidden = layer.losses(wanted[0], any(wanted[1:]))
    losses = _among_zeros(each.where(is_supervised, 0), places, labels.numel())
    saved = _Saved(layer, places, is_supervised, grad_hidden, (hidden.shape, hidden.dtype), wanted)
    return saved, losses.view(labels.shape).clone()  # A view could not be changed in place.


def _summed(saved: _Saved, gradient: Tensor) -> tuple[Any, ...]:
    layer, scales, (_, wants_weight, wants_bias) = saved.layer, saved.scales(gradient), saved.wanted
    of_weight = torch.empty_like(layer.weight) if wants_weight else None
    of_bias = torch.empty_like(layer.bias) if layer.bias is not None and wants_bias else None
    for span, block in layer.gradients() if wants_weight or wants_bias else ():
        block = (block * scales).to(layer.hidden.dtype)
        if of_weight is not None:
            of_weight[span] = product(block.T, layer.hidden)
        if of_bias is not None:
            of_bias[span] = block.sum(0)
    return saved.of_hidden(scales), of_weight, of_bias


def _by_example(
    saved: _Saved, gradient: Tensor, examples: int, is_sharded: bool
) -> tuple[Tensor | None, Streamed | None, Tensor | None]:
    layer, scales, (_, wants_weight, wants_bias) = saved.layer, saved.scales(gradient), saved.wanted
    positions, form, sums = gradient.numel() // examples, None, None
    owners = saved.places // positions
    if wants_weight:
        if layer.recomputes and is_sharded:  # FSDP2 is about to free them
            layer.weight = layer.weight.clone()
            layer.bias = None if layer.bias is None else layer.bias.clone()
        counts = [positions] * examples
        if len(owners) < gradient.numel():
            counts = owners.bincount(minlength=examples).tolist()
        left, right = layer.gradients, at_least_fp32(layer.hidden) * scales
        if use_tensor_cores(layer.hidden):  # Autocast rounds both factors of this product too.
            left, right = partial(_in_bf16, left), right.bfloat16()
        form = Streamed(left, right, owners, tuple(counts), len(layer.weight), FUSED_KERNELS)
    if layer.bias is not None and wants_bias:
        sums = layer.bias.new_zeros(examples, len(layer.bias))
        for span, block in layer.gradients():
            sums[:, span].index_add_(0, owners, block * scales)
    return saved.of_hidden(scales), form, sums


def _in_bf16(spans: Callable[[], Spans]) -> Spans:
    return ((span, block.bfloat16()) for span, block in spans())


class OutputLayer:
    """Takes `hidden` [rows, width] and `targets`. With a `cap`, logits pass through a tanh.

    It computes the cross-entropy a span of the vocabulary at a time, so the logits never all exist
    at once. Autograd sees none of this.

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
        at_a_time = _ELEMENTS_AT_A_TIME["cpu" if devices.reads_are_free(hidden) else "other"]
        self._most_kept = _MOST_KEPT_ELEMENTS if devices.reads_are_free(hidden) else at_a_time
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
        # Until the end, this leaves out the target's own term.
        grad_hidden = torch.zeros_like(hidden) if trains_hidden else None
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
            if trains_layer and (elements := elements + odds.numel()) <= self._most_kept:
                kept.append((span, odds, largest))
        self._log_total = largest + total.log()
        losses, slopes = self._log_total - chosen, self._slopes(chosen)
        self._at_targets = (-losses).expm1() * (1 if slopes is None else slopes)
        for span, odds, top in kept:
            self._kept.append(self._with_targets(odds.mul_((top - self._log_total).exp()), span))
        if grad_hidden is not None:
            grad_hidden.div_(total).addcmul_(self._at_targets, self.weight[self._targets[:, 0]])
        return losses[:, 0], grad_hidden

    def gradients(self) -> Spans:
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
