"""The function mode that is on while the user's own code works on a batch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from truetune.errors import PrivacyError
from truetune.gradients import internals
from truetune.gradients.causes import Cause
from truetune.gradients.graph import nodes_behind
from truetune.gradients.marks import Mixed
from truetune.gradients.passes import Pass
from truetune.gradients.reductions import CLASS_LOSSES, LOSSES, AloneValues
from truetune.userloop.tape import Tape

NOT_OUR_BATCH = (
    "This step's loss does not come from the batch that the private data loader gave last, so it "
    "was not sampled as the accountant assumes. Train on each batch of the loader that "
    "make_private returned, and on nothing else, before asking for the next."
)
_OTHER_INPUT = (
    "The loss uses the model on input that truetune cannot follow back to the batch. Epsilon holds "
    "only if that input is made from this batch or from public data."
)
_TO_PYTHON = {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.item, Tensor.__dlpack__}


class Watcher(AloneValues):
    """Turns `loss.backward()` into one backward pass an example, and records the way there."""

    def __init__(self, current: Pass, tape: Tape, can_be_followed: bool) -> None:
        super().__init__(current)
        self.tape, self._pass = tape, current
        self._can_be_followed = can_be_followed  # False once the batch is out of torch's hands
        self.foreign_outputs: set[Any] = set()  # autograd's nodes, of calls on other input
        self.used_other_input = False
        self.model_depth = 0
        self.backward_calls = 0
        self._in_backward = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with _without_tf32(self.tape.device_type):
            return self._call(func, types, args, kwargs or {})

    def _call(self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if func in (Tensor.backward, torch.autograd.backward) and not self._in_backward:
            if self._is_for_the_model(args[0]):
                return self._backward(*args, **kwargs)
            return func(*args, **kwargs)
        if self.trace.alone and func in LOSSES:
            args = _unsqueezed(func, args)
        if self.model_depth or self._in_backward:
            return super().__torch_function__(func, types, args, kwargs)
        with internals.without_function_modes():
            before = self.tape.before_call((args, kwargs))
        result = super().__torch_function__(func, types, args, kwargs)
        with internals.without_function_modes():
            self.tape.record(func, before, args, result)
            if func in _TO_PYTHON and not args[0].requires_grad and not self.backward_calls:
                self._can_be_followed &= self.trace.ownership.read(args[0]) is None
        return result

    def _is_for_the_model(self, losses: Any) -> bool:
        """Another model may be trained while a batch is out, on what owes nothing to ours."""
        weights = {id(weight) for weight in self._pass.parameters.values()}
        with internals.without_function_modes():
            return any(
                not loss.requires_grad
                or self.trace.ownership.read(loss) is not None
                or any(
                    id(getattr(node, "variable", None)) in weights for node in nodes_behind(loss)
                )
                for loss in internals.tree_leaves(losses)
            )

    def _backward(self, losses: Any, *options: Any, **named: Any) -> None:
        loss, retain_graph = _one_loss(losses, *options, **named)
        with internals.without_function_modes():
            mark = self.trace.ownership.read(loss)
            self.tape.record_backward(loss)
            if self.foreign_outputs and self.foreign_outputs & nodes_behind(loss):
                self.used_other_input = True
                warnings.warn(_OTHER_INPUT, stacklevel=1)
                self.trace.give_up(Cause("the model also runs on input that is not the batch's"))
        if mark is None and self._can_be_followed and not self.backward_calls:
            raise PrivacyError(NOT_OUR_BATCH)
        self.backward_calls += 1
        each = loss if self.trace.alone else self.alone_values(loss)
        if each is None:
            self._pass.note_stale(mark)
            cause = mark.cause if isinstance(mark, Mixed) else None
            self.trace.give_up(cause or Cause("the loss is no mean or sum of the examples' losses"))
            return
        with internals.without_function_modes():
            each = each.reshape(self.trace.examples)
        self._in_backward = True
        try:
            with self:  # torch has switched this mode off for the call that we are answering
                self._pass.backward(each, retain_graph)
        finally:
            self._in_backward = False
        with internals.without_function_modes(), internals.without_dispatch_modes():
            self._pass.losses = each.detach() + (
                self._pass.losses if self.backward_calls > 1 else 0
            )


@contextmanager
def _without_tf32(device_type: str) -> Iterator[None]:
    """TF32's rounding changes with a batch's shape, so one record would move the others' gradients.

    It is off for one call at a time, as torch's older `allow_tf32` cannot be read meanwhile.
    """
    backends: Any = torch.backends
    switches = (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
    if device_type == "cuda":
        switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    reduced = [(s, s.fp32_precision) for s in switches if s.fp32_precision in ("tf32", "bf16")]
    try:
        for switch, _ in reduced:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, precision in reduced:
            switch.fp32_precision = precision


def _unsqueezed(loss: Callable[..., Any], args: Any) -> Any:
    """`squeeze()` also takes the axis of examples from the batches of one that we add."""
    if len(args) < 2 or not all(isinstance(each, Tensor) for each in args[:2]):
        return args
    scores, target, *others = args
    with internals.without_function_modes():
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
    """From the arguments of either `Tensor.backward` or `torch.autograd.backward`."""
    loss, *others = [losses] if isinstance(losses, Tensor) else losses
    if others or loss.numel() != 1 or gradient is not None or grad_tensors is not None:
        raise PrivacyError("A private step needs one loss: reduce it with mean() or sum() first.")
    if create_graph or inputs is not None:
        raise PrivacyError("A private backward() takes neither create_graph nor inputs.")
    if not loss.requires_grad:
        raise RuntimeError("The loss does not require grad, so there is nothing to train.")
    return loss, bool(retain_graph)
