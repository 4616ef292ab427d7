"""Intercepts the torch calls of the user's own code while it works on a batch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from truetune.backend import torch_private
from truetune.backend.graph import nodes_behind, other_leaves
from truetune.backend.parameters import is_sharded
from truetune.backend.precision import ieee_fp32
from truetune.compat.opacus.intercept.tape import Entry, Tape
from truetune.errors import PrivacyError
from truetune.gradients.fallback_reason import FallbackReason, is_called_from
from truetune.gradients.reference import ReferencePass
from truetune.gradients.tracing.function_mode import TaintFunctionMode
from truetune.gradients.tracing.taint import Mixed
from truetune.gradients.tracing.traced_pass import TracedPass
from truetune.gradients.tracing.unreduce_loss import CLASS_LOSSES, LOSSES, UnreduceLossMode

OTHER_INPUT = (
    "The loss uses the model on input that truetune cannot follow back to the batch. Epsilon holds "
    "only if that input is made from this batch or from public data."
)
_NOT_A_REDUCTION = FallbackReason("the loss is no mean or sum of the examples' losses")


class BackwardInterceptMode(UnreduceLossMode):
    """Records the way to the loss, and keeps `loss.backward()` from writing to any `.grad`.

    A traced pass yields each example's gradient. A batch of one has its `reference`. Any other
    pass is only watched, and its gradients come from replaying the tape.
    """

    def __init__(self, current: TracedPass, tape: Tape, reference: ReferencePass | None) -> None:
        super().__init__(current)
        self.tape, self._pass, self._reference = tape, current, reference
        self.running: list[nn.Module] = []  # These have been called and have not returned.
        self.other_outputs: set[Any] = set()  # It holds the autograd nodes of calls on other input.
        self.used_other_input = self.used_the_batch = self.is_scaled = False
        self.backward_calls = 0
        self._in_backward = False
        self._unscaled: Any = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with _without_tf32(self.tape.device_type):
            return self._call(func, types, args, kwargs or {})

    def _call(self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if func in (Tensor.backward, torch.autograd.backward) and not self._in_backward:
            return self._on_backward(func, args, kwargs)
        if torch_private.is_transforming() and not self.running:
            self.trace.fall_back(FallbackReason("the loop uses torch.func"))
            return TaintFunctionMode.__torch_function__(self, func, types, args, kwargs)
        given = _unsqueezed(func, args) if self._reference else args
        if self.running or self._in_backward:
            return super().__torch_function__(func, types, given, kwargs)
        with unobserved():
            entry = self.tape.begin(func, args, self.tape.kind_of(func, args))
            self.tape.record(entry, kwargs)
        if entry.kind == "call":
            result = super().__torch_function__(func, types, given, kwargs)
        else:
            result = self._read(entry, args, kwargs)
        with unobserved():
            self.tape.end(entry, args, kwargs, result)
            if entry.name == "mul" and is_called_from("torch.amp.grad_scaler."):
                self._unscaled[result] = args[0]
        return result

    def _read(self, entry: Entry, args: Any, kwargs: Any) -> Any:
        """The trace is not told, since the tape will show whether the loss uses what was read."""
        with unobserved():
            if entry.kind == "value" or self.trace.taint_store.size_is_data(args[0]):
                problem = "lets values of the batch reach Python, and the loss depends on them"
                entry.reason = FallbackReason(problem, entry.name, source=entry.source)
            if entry.kind == "value":
                self.trace.state.note_read()
            if entry.name in ("numpy", "__array__", "__dlpack__"):
                entry.shared = args[0].detach(), args[0].detach().clone()
        with torch_private.without_dispatch_modes():
            return entry.func(*args, **kwargs)

    def _on_backward(self, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        with unobserved():
            losses = torch_private.tensors_in(args[0])
            nodes = set().union(*(nodes_behind(loss) for loss in losses if loss.requires_grad))
            leaves = {node: node.variable for node in nodes if hasattr(node, "variable")}
            weights = {id(weight) for weight in self._pass.parameters.values()}
            ours = {node for node, leaf in leaves.items() if id(leaf) in weights}
            inputs = {node for node, leaf in leaves.items() if self.holds_data(leaf)}
            holds_data = any(map(self.holds_data, losses))
            # An attack's perturbation is one, since it starts from zeros.
            made_here = {n for n, leaf in leaves.items() if holds_data and self.tape.holds(leaf)}
            if made_here - inputs:
                self.trace.fall_back(
                    FallbackReason("the loop asks for the gradient of a tensor that it made")
                )
            inputs |= made_here
            others = {node: leaf for node, leaf in leaves.items() if node not in ours | inputs}
        trains_another = any(isinstance(leaf, nn.Parameter) for leaf in others.values())
        if others and not holds_data and (trains_another or not ours):
            # Another model learns from what owes nothing to the batch, as a GAN's generator does.
            with self._backpropagating():
                func(*args, **kwargs | {"inputs": kwargs.get("inputs") or list(others.values())})
            return
        loss, retain_graph = _one_loss(*args, **kwargs)
        with ExitStack() as hooks:
            with unobserved():
                for node in set(other_leaves(loss, ours)) - inputs:  # Nothing would clip theirs.
                    hooks.enter_context(node.register_prehook(lambda _: (None,)))
            self._backward(loss, retain_graph, nodes, bool(inputs))

    def holds_data(self, tensor: Tensor) -> bool:
        return self.trace.taint_store.read(torch_private.unwrapped(tensor)) is not None

    def _backward(self, loss: Tensor, retain: bool, nodes: set[Any], has_inputs: bool) -> None:
        with unobserved():
            # A scaler's factor follows the data. In fp16 each example is scaled on its own instead.
            self.is_scaled |= loss in self._unscaled
            loss = self._unscaled.get(loss, loss)
            taint = self.trace.taint_store.read(loss)
            self.tape.add(Tensor.backward, (loss,), "backward")
            self._pass.note_stale(taint)
            if self.is_scaled:
                self._give_the_scaler_a_gradient()
        self.used_the_batch |= taint is not None
        self.backward_calls += 1
        if not self.other_outputs.isdisjoint(nodes):
            self.used_other_input = True
            warnings.warn(OTHER_INPUT, stacklevel=1)
            self.trace.fall_back(
                FallbackReason("the model also runs on input that is not the batch's")
            )
        each = None if self.trace.is_single_example else self.per_example_values(loss)
        if each is None:
            self.trace.fall_back(
                (taint.reason if isinstance(taint, Mixed) else None) or _NOT_A_REDUCTION
            )
        if self._reference is not None:
            with self._backpropagating():
                self._reference.backward(loss, retain)
        elif each is not None and self.trace.reason is None:
            self._backward_each(each, retain)
        elif has_inputs or is_sharded(self._pass.model):
            # The loop may read its input's gradient, and sharded ranks wait for each other.
            with self._backpropagating():
                torch.autograd.backward(loss, retain_graph=retain)

    def _backward_each(self, each: Tensor, retain_graph: bool) -> None:
        with torch_private.without_function_modes():
            each = each.reshape(self.trace.examples)
        # Torch has switched this mode off for the call that is being answered.
        with self._backpropagating(), self:
            self._pass.backward(each, retain_graph)
        with unobserved():
            earlier = self._pass.losses if self.backward_calls > 1 else 0
            self._pass.losses = each.detach() + earlier

    @contextmanager
    def _backpropagating(self) -> Iterator[None]:
        self._in_backward = self.trace.in_backward = True
        try:
            yield
        finally:
            self._in_backward = self.trace.in_backward = False

    def _give_the_scaler_a_gradient(self) -> None:
        """It must find one to check. Zeros make it take every step, whatever the data holds."""
        for weight in self._pass.model.parameters():
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)


class UnsqueezeLossMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*_unsqueezed(func, args), **kwargs or {})


@contextmanager
def unobserved() -> Iterator[None]:
    with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
        yield


def _without_tf32(device_type: str) -> AbstractContextManager[None]:
    """TF32's rounding changes with a batch's shape, so one record would move the others' gradients.

    It is off for one call at a time, as torch's older `allow_tf32` cannot be read meanwhile.
    """
    backends: Any = torch.backends
    if device_type == "cuda":
        return ieee_fp32(backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    return ieee_fp32(backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)


def _unsqueezed(loss: Callable[..., Any], args: Any) -> Any:
    """`squeeze()` also takes the axis of examples from a batch of one."""
    if (
        loss not in LOSSES
        or len(args) < 2
        or not all(isinstance(each, Tensor) for each in args[:2])
    ):
        return args
    scores, target, *others = args
    with torch_private.without_function_modes():
        takes_classes = loss in CLASS_LOSSES and not target.is_floating_point()
        is_squeezed = scores.ndim + 1 == target.ndim + takes_classes and target.shape[:1] == (1,)
    return (scores[None], target, *others) if is_squeezed else args


def _one_loss(
    losses: Any,
    gradient: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
    grad_tensors: Any = None,
) -> tuple[Tensor, bool]:
    """Reads the arguments of either `Tensor.backward` or `torch.autograd.backward`."""
    loss, *others = [losses] if isinstance(losses, Tensor) else losses
    if others or loss.numel() != 1 or gradient is not None or grad_tensors is not None:
        raise PrivacyError("A private step needs one loss: reduce it with mean() or sum() first.")
    if create_graph or inputs is not None:
        raise PrivacyError("A private backward() takes neither create_graph nor inputs.")
    if not loss.requires_grad:
        raise RuntimeError("The loss does not require grad, so there is nothing to train.")
    return loss, bool(retain_graph)
