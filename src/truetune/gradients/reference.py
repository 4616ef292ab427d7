"""The reference takes one example's gradient by plain autograd, and clips it.

This is the definition that every faster path is compared with, and the fallback when none applies.
It imports no tracer and no fused layer.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.backend.batch import Batch, LossesOf, copy_of, losses_and_metrics, size_of
from truetune.backend.graph import STRAY_BACKWARD, intercepting_gradients, other_leaves
from truetune.backend.parameters import ending_the_job_on_error, unsharded_params
from truetune.backend.precision import at_least_fp32, sum_of_squares
from truetune.errors import PrivacyError
from truetune.gradients.class_weights import ClassWeightMode, ClassWeights
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.fast_paths import fast_paths_off

OnGradient = Callable[[str, Tensor], object]

# The open pass, reference or traced, sets this to its way of splitting a batch's loss by example.
SPLIT_LOSS: ContextVar[Callable[[Callable[[], Tensor], int], Tensor]] = ContextVar("split loss")


def per_example_losses(loss_of_batch: Callable[[], Tensor], batch: Batch) -> Tensor:
    """Returns the loss that each example would get alone, or outside a pass the batch's loss."""
    split = SPLIT_LOSS.get(None)
    return loss_of_batch() if split is None else split(loss_of_batch, size_of(batch))


@dataclass(frozen=True)
class ClippedGradient:
    """Holds one example's clipped gradient. Each tensor is freed as it is added to a total."""

    gradients: dict[str, Tensor]  # without those that count as zero
    factors: Mapping[str, Tensor]
    norms: Tensor  # [1]: of the whole gradient, before clipping

    def move_to(self, total: Tensor, name: str) -> None:
        if name in self.gradients:
            with torch.no_grad():
                factor = self.factors[name].to(total)[0]
                total.addcmul_(self.gradients.pop(name).to(total.dtype), factor)

    def move_all_to(self, totals: Mapping[str, Tensor]) -> None:
        for name in list(self.gradients):
            self.move_to(totals[name], name)


class ReferencePass:
    """Enter it, run the model on one example, and call `backward` any number of times.

    Gradients are taken just before autograd would add them to a weight's `.grad`, so none is
    touched and FSDP2 has nothing to reduce. The model's state is not guarded here.
    """

    def __init__(
        self, model: nn.Module, finds_class_weights: bool = True, fills_other_grads: bool = True
    ) -> None:
        """With `fills_other_grads`, leaves that are not parameters get their `.grad` as usual."""
        self.model, self.parameters = model, unsharded_params(model)
        self.class_weights = ClassWeights()
        self.gradients: dict[str, Tensor] = {}
        self.loss = torch.zeros(())
        # If this is set, it is handed each gradient as it arrives, and `gradients` stays empty.
        self.on_gradient: OnGradient | None = None
        self._finds_class_weights, self._fills_other_grads = finds_class_weights, fills_other_grads
        self._scale: float | None = None  # set only during `backward`
        self._nodes: set[Any] = set()
        self._exits = ExitStack()
        self._must_copy = self._stray_backward = False

    def __enter__(self) -> Self:
        self.parameters = unsharded_params(self.model)
        with ExitStack() as exits:
            self._nodes = exits.enter_context(intercepting_gradients(self.parameters, self._take))
            exits.enter_context(fast_paths_off())
            exits.callback(SPLIT_LOSS.reset, SPLIT_LOSS.set(self._split_loss))
            if self._finds_class_weights:
                exits.enter_context(ClassWeightMode(self.class_weights))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self._exits.close()
        self._nodes.clear()
        if self._stray_backward and kind is None:
            raise PrivacyError(STRAY_BACKWARD)

    def _split_loss(self, loss_of_batch: Callable[[], Tensor], examples: int) -> Tensor:
        """The class weights of a loss that is computed in here act after clipping."""
        with nullcontext() if self._finds_class_weights else ClassWeightMode(self.class_weights):
            return loss_of_batch().expand(examples)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale: float = 1.0) -> None:
        """Add the gradient of `loss`. It is taken of `loss * scale`, and divided by `scale`."""
        with torch_private.without_function_modes():
            self.loss = self.loss + loss.detach().sum()
            if not loss.requires_grad:
                return
            for node in other_leaves(loss, self._nodes):
                self._nodes.add(node)
                if self._fills_other_grads:
                    self._must_copy = True  # Its `.grad` may share memory with a weight's gradient.
                else:
                    self._exits.enter_context(node.register_prehook(lambda gradients: (None,)))
            scaled = loss if scale == 1 else at_least_fp32(loss) * scale
            seed = torch.ones_like(scaled)
        self._scale = self.class_weights.loss_scale = scale
        try:
            with torch.autocast(loss.device.type, enabled=False):
                torch.autograd.backward(scaled, seed, retain_graph=retain_graph)
        finally:
            self._scale = self.class_weights.loss_scale = None

    def zero_grad(self) -> None:
        self.gradients, self.loss = {}, torch.zeros(())
        self.class_weights.forget()

    @property
    def is_finite(self) -> bool:
        """Tells whether the loss and the gradient's norm are finite."""
        return bool(self.loss.isfinite()) and bool(self._squared_norms().sum().isfinite())

    def clipped(self, clipping: Clipping) -> ClippedGradient:
        """Returns what the example adds to the sum, whose norm is at most `clipping.bound`.

        A gradient that is not finite counts as zero: as a whole or, by layer, tensor by tensor.
        """
        names, shares = list(self.gradients), self.class_weights.shares()
        squares = self._squared_norms() / shares.divisor**2
        whole = squares.sum(0, keepdim=True).sqrt()
        if clipping.style == "by_layer":
            norms, factors = squares.sqrt(), {}
            for name, norm in zip(names, norms[:, None], strict=True):
                bound = clipping.layer_bound(name, len(self.parameters))
                factors[name] = shares.factors(norm, bound)
        else:
            norms = whole.expand(len(names))
            factors = dict.fromkeys(names, shares.factors(whole, clipping.bound))
        # A factor of zero is not enough, as zero times NaN is NaN.
        counts = zip(names, norms.isfinite().tolist(), strict=True)
        kept = {name: self.gradients[name] for name, is_finite in counts if is_finite}
        return ClippedGradient(kept, factors, whole)

    def _squared_norms(self) -> Tensor:
        """Returns one for each of `gradients`."""
        device = next(iter(self.parameters.values())).device
        squares = [sum_of_squares(each[None]).to(device) for each in self.gradients.values()]
        return torch.cat([torch.zeros(0, device=device), *squares])

    def _take(self, name: str, gradients: tuple[Tensor | None, ...]) -> tuple[None]:
        if self._scale is None:
            self._stray_backward = True
        elif gradients[0] is not None:
            with torch_private.without_function_modes():
                gradient = at_least_fp32(gradients[0].detach().to_dense())
                if self._scale != 1 or self._must_copy:
                    gradient = gradient / self._scale
                if self.on_gradient is not None:
                    self.on_gradient(name, gradient)
                elif name in self.gradients:
                    self.gradients[name] = self.gradients[name] + gradient
                else:
                    self.gradients[name] = gradient
        return (None,)


class ExamplePass(NamedTuple):
    current: ReferencePass
    losses: Tensor
    metrics: dict[str, Tensor]


def run_reference(
    model: nn.Module, losses_of: LossesOf, batch: Batch, on_gradient: OnGradient | None = None
) -> ExamplePass:
    """Returns the gradient of the summed losses of `batch`, which usually holds one example."""
    current = ReferencePass(model, finds_class_weights=False, fills_other_grads=False)
    current.on_gradient = on_gradient
    with ending_the_job_on_error(model), torch.enable_grad(), current:
        losses, metrics = losses_and_metrics(losses_of(model, copy_of(batch)), size_of(batch))
        current.backward(losses)
    metrics = {name: values.detach().clone() for name, values in metrics.items()}
    return ExamplePass(current, losses.detach().clone(), metrics)


def discard(name: str, gradient: Tensor) -> None:
    """Serves as the `on_gradient` of a pass whose gradients are not wanted."""
