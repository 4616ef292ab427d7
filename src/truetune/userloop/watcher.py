"""The function mode that is on while the user's own code works on a batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truetune.errors import PrivacyError
from truetune.gradients import internals
from truetune.gradients.causes import Cause
from truetune.gradients.marks import Mixed
from truetune.gradients.passes import Pass
from truetune.gradients.reductions import AloneValues
from truetune.userloop.tape import Tape

NOT_OUR_BATCH = (
    "This step's loss does not come from the batch that the private data loader gave last, so it "
    "was not sampled as the accountant assumes. Train on each batch of the loader that "
    "make_private returned, and on nothing else, before asking for the next."
)
_TO_PYTHON = {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.item, Tensor.__dlpack__}


class Watcher(AloneValues):
    """Turns `loss.backward()` into one backward pass an example, and records the way there."""

    def __init__(self, current: Pass, tape: Tape, all_marked: bool) -> None:
        super().__init__(current.trace)
        self.tape, self._pass = tape, current
        self.all_marked = all_marked  # no data of the batch is at large without its mark
        self.model_depth = 0
        self.backward_calls = 0
        self._in_backward = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.backward, torch.autograd.backward) and not self._in_backward:
            return self._backward(*args, **kwargs)
        if self.model_depth or self._in_backward:
            return super().__torch_function__(func, types, args, kwargs)
        with internals.without_function_modes():
            before = self.tape.before_call((args, kwargs))
        result = super().__torch_function__(func, types, args, kwargs)
        with internals.without_function_modes():
            self.tape.record(func, before, args, result)
            if func in _TO_PYTHON and not args[0].requires_grad and not self.backward_calls:
                self.all_marked &= self.trace.ownership.read(args[0]) is None
        return result

    def _backward(self, losses: Any, *options: Any, **named: Any) -> None:
        loss, retain_graph = _one_loss(losses, *options, **named)
        with internals.without_function_modes():
            mark = self.trace.ownership.read(loss)
            self.tape.record_backward(loss)
        if mark is None and self.all_marked:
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
