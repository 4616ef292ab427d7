"""Runs the loop's recorded loss again on other inputs, most often on one example alone."""

import copy
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.compat.opacus.intercept.backward_mode import unobserved
from truetune.compat.opacus.intercept.loss_graph import LossGraph, sizes_in
from truetune.compat.opacus.intercept.tape import (
    Constant,
    Entry,
    TensorRef,
    numbers_in,
    outputs_of,
    switches_of,
    tensors_of,
    weights_version,
)
from truetune.compat.opacus.intercept.traced_batch import SQUEEZED
from truetune.errors import PrivacyError
from truetune.gradients.tracing.model_state import same_value

_OUT_OF_SIGHT = (
    "a tensor here comes from a hook, a custom autograd function or torch.FloatTensor(), or was "
    "computed from the weights before the model's call",
    "Return it from a module's forward, make it with torch.full(), or compute it after that call",
)


class NotReplayable(PrivacyError):
    """The loop might do something else on one example than it did on the batch."""

    def __init__(self, source: str, problem: str, remedy: str) -> None:
        super().__init__(
            f"{source}: {problem}, so the loss cannot be replayed on each example alone. {remedy}, "
            "or give the loop one example at a time: BatchMemoryManager(max_physical_batch_size=1)."
        )


@dataclass
class LossReplay:
    """A replay leaves out whatever the loop only logged or counted, so that happens once."""

    graph: LossGraph
    device_type: str
    examples: int
    backward: Callable[[Tensor, bool], object]
    zero_grad: Callable[[], None]
    rows: Sequence[int] | None  # the examples' places in the recorded batch, or None in a trial
    outputs: list[Tensor] = field(default_factory=list)  # of the model, in a trial
    _values: dict[TensorRef, Tensor] = field(default_factory=dict)
    _answers: dict[Entry, Any] = field(default_factory=dict)

    def run(self, inputs: Sequence[Tensor]) -> None:
        self._values = {TensorRef(-1, place): tensor for place, tensor in enumerate(inputs)}
        # Under one outer context, calls share autocast's copies of weights, as they do in a loop.
        torch.clear_autocast_cache()
        with torch.autocast(self.device_type, enabled=False):
            for entry in self.graph.entries:
                if entry.kind == "zero_grad":
                    self.zero_grad()
                elif entry.kind == "backward":
                    is_last = entry is self.graph.entries[-1]
                    self.backward(self._leaf(entry, 0), not is_last)
                elif entry.rows is not None and self.rows is not None and self.graph.keeps_rows:
                    self._values[entry.outputs[0]] = entry.rows[list(self.rows)]
                else:
                    self._call(entry)
        self._values.clear()

    def _call(self, entry: Entry) -> None:
        leaves = iter([self._leaf(entry, place) for place in range(len(entry.leaves))])
        args, kwargs = (rebuild(leaves) for rebuild in entry.parts)
        if isinstance(entry.func, nn.Module):
            self._restore_module(entry, entry.func)
        # A cast that was cached without a gradient would cut the weight off from the loss.
        is_on, caches = entry.autocast is not None, entry.grad_enabled
        casts = torch.autocast(self.device_type, entry.autocast, is_on, cache_enabled=caches)
        try:
            with torch.set_grad_enabled(entry.grad_enabled), casts:
                result = entry.func(*args, **kwargs)
        except (PrivacyError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise _failure(entry, error) from error
        outputs = outputs_of(entry, args, kwargs, result)
        if len(outputs) != len(entry.outputs):
            problem = f"{entry.name} gives another number of tensors for one example"
            raise NotReplayable(entry.source, problem, "Move the loop over them into a module")
        self._values.update(zip(entry.outputs, outputs, strict=True))
        self._answers[entry] = result if entry.answer is not None else None
        self._check_guards(entry, numbers_in(result) if entry.kind == "call" else result)
        if entry.runs_the_model and self.rows is None:
            with unobserved():
                floats = (each for each in tensors_of(result) if each.is_floating_point())
                self.outputs += [each.detach().to("cpu", copy=True) for each in floats]

    def _restore_module(self, entry: Entry, module: nn.Module) -> None:
        """Leaves the module as the loop's own call met it. A trial need not be exact."""
        with unobserved():
            for slot, value in entry.changes.items():
                old, new = getattr(slot.module, slot.name, None), copy.deepcopy(value)
                if old is None or new is None:
                    slot.module.register_buffer(slot.name, new)
                else:
                    old.data = new
            if self.rows is None:
                return
            with torch.set_grad_enabled(entry.grad_enabled):
                if not entry.switches <= switches_of(module):
                    problem = "a hook of this module was removed since, or requires_grad changed"
                    raise NotReplayable(entry.source, problem, "Do that after optimizer.step()")
        if not entry.runs_the_model:
            self._require_unchanged(entry, entry.weights_version, weights_version(module))

    def _leaf(self, entry: Entry, place: int) -> Any:
        leaf = entry.leaves[place]
        if isinstance(leaf, TensorRef):
            if leaf not in self._values:
                raise NotReplayable(entry.source, *_OUT_OF_SIGHT)
            return self._values[leaf]
        if isinstance(leaf, Constant) and leaf.version is None:
            return leaf.tensor.clone()
        if isinstance(leaf, Constant):
            if self.rows is not None and not isinstance(leaf.tensor, nn.Parameter):
                self._require_unchanged(entry, leaf.version, torch_private.version_of(leaf.tensor))
            return leaf.tensor
        if (entry, place) not in self.graph.sizes:
            return leaf
        read, axes = self.graph.sizes[entry, place]
        if read is None:
            return self.examples
        sizes = sizes_in(self._answers[read])
        if len(sizes) != len(sizes_in(read.answer)):
            raise PrivacyError(f"{read.source}: this tensor has lost an axis. {SQUEEZED}")
        return math.prod(sizes[axis] for axis in axes)

    def _check_guards(self, read: Entry, answer: Any) -> None:
        if read not in self.graph.guards:
            return
        if read.kind == "size":
            found, recorded = sizes_in(answer), sizes_in(read.answer)
            axes = self.graph.guards[read]
            is_same = len(found) == len(recorded) and all(found[k] == recorded[k] for k in axes)
            problem = "the loop computes with a size of the batch in Python, or branches on it"
            remedy = "Use mean() or -1 in its place, or pass it to torch unchanged"
        else:
            is_same = not isinstance(answer, np.ndarray) and same_value(answer, read.answer)
            problem = "a value of the batch is read into Python, and the loss may depend on it"
            remedy = "Keep it as a tensor, or read it only after backward()"
        if read in self.graph.lack_source:
            problem = "the loop reads from the batch, and has no source file that shows what for"
            remedy = "Run it from a file"
        if not is_same:
            raise NotReplayable(read.source, problem, remedy)

    def _require_unchanged(self, entry: Entry, recorded: int | None, version: int) -> None:
        if version != recorded:
            problem = "a tensor or module that is used here has been changed in place since"
            raise NotReplayable(entry.source, problem, "Change it after optimizer.step()")


def _failure(entry: Entry, error: Exception) -> PrivacyError:
    cause = f"{type(error).__name__}: {error}".rstrip(".")
    if not entry.runs_the_model:
        problem = f"{entry.name} fails on one example ({cause})"
        remedy = "Take sizes from the batch's tensors, and name the axis of any squeeze()"
        return NotReplayable(entry.source, problem, remedy)
    source = entry.source
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "truetune.")):
            source = f"{frame.f_code.co_filename}:{line}"
    return PrivacyError(
        f"{source}: the model fails on a batch of one ({cause}). {SQUEEZED} If the loop gives it a "
        "cache of the whole batch, use BatchMemoryManager(max_physical_batch_size=1)."
    )
