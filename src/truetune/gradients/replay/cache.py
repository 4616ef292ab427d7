"""Decides which passes are recorded, and keeps their recordings while the guard holds."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from torch import nn

from truetune.backend import torch_private
from truetune.backend.batch import Batch, LossesOf, copy_of
from truetune.backend.parameters import ending_the_job_on_error, is_sharded
from truetune.gradients.class_weights import ClassWeights
from truetune.gradients.fixed_shapes import shapes_are_fixed
from truetune.gradients.replay.guards import Guard, State, Unguardable
from truetune.gradients.replay.recorder import Recorder
from truetune.gradients.tracing.batch_pass import BatchPass, OnGradient
from truetune.gradients.tracing.traced_pass import TracedPass

_MOST_RECORDINGS = 64
_MOST_FAILURES = 3  # After these, attempts go on, but nothing is arranged for them.
# On a CPU, this much arithmetic hides the trace, and a recording takes many passes to pay off.
_LARGE_ON_A_CPU = 1 << 22
_PASSES_BEFORE_RECORDING = {"small": 2, "large": 16}


@dataclass(eq=False)
class Recording:
    function: Callable[..., None]
    weights: dict[str, nn.Parameter]
    has_reads: bool  # so a replay may stop half way
    is_checked: bool = False
    replays: int = 0


class ReplayedPass(BatchPass):
    """Runs a recording, with no dispatch mode and no autograd. It leaves the model alone."""

    def __init__(self, model: nn.Module, examples: int, recording: Recording) -> None:
        super().__init__(model, recording.weights, examples, ClassWeights(examples))
        self.recording = recording

    def run(self, losses_of: LossesOf, batch: Batch, on_gradient: OnGradient | None = None) -> Self:
        self.on_gradient, device = on_gradient, next(iter(self.parameters.values())).device
        try:
            with ending_the_job_on_error(self.model), torch_private.below_autograd(device):
                self.recording.function(self, self.class_weights, *copy_of(batch).values())
        finally:
            self.on_gradient = None  # It may refer to this pass, and a cycle would hold memory.
        return self


class RecordingCache:
    """Call `still_holds` and `find` before each pass. Take a traced pass inside `recording`."""

    def __init__(self) -> None:
        self.problem: str | None = None  # why the last attempt gave no recording
        self._guard: Guard | None = Guard()
        self._state: State | None = None
        self._recordings: dict[Hashable, Recording] = {}
        self._passes: Counter[Hashable] = Counter()  # of each shape, since its last attempt
        self._shape: Hashable = None
        self._failures = 0

    def still_holds(self, model: nn.Module, losses_of: LossesOf) -> bool:
        """Tells whether there are recordings, and nothing that they depend on has changed."""
        if not self._recordings or _is_watched():
            return False
        if self._state_of(model, losses_of) != self._state:
            self._failures += any(not each.replays for each in self._recordings.values())
            self._recordings.clear()
        return bool(self._recordings)

    @property
    def is_hopeless(self) -> bool:
        return self._guard is None or (self._failures >= _MOST_FAILURES and not self._recordings)

    def find(self, batch: Batch) -> Recording | None:
        inputs = ((name, each.shape, each.dtype, each.device) for name, each in batch.items())
        self._shape = None if _is_watched() else (*inputs, shapes_are_fixed())
        self._passes[self._shape] += 1
        return self._recordings.get(self._shape)

    def drop(self, problem: str) -> None:
        """Forgets the recording of this pass's shape, and waits twice as long for the next."""
        self._recordings.pop(self._shape, None)
        self._passes[self._shape], self._failures, self.problem = 0, self._failures + 1, problem

    @contextmanager
    def recording(self, traced: TracedPass, losses_of: LossesOf, batch: Batch) -> Iterator[Batch]:
        """Yields the batch on which to run `traced`. `losses_of` is as `still_holds` got it."""
        before = self._state_of(traced.model, losses_of) if self._is_due(traced.model) else None
        if before is None:
            yield batch
            return
        copy = copy_of(batch)
        devices = (each.device for each in (*copy.values(), *traced.parameters.values()))
        recorder = Recorder(
            [traced, traced.class_weights, *copy.values()], before.storages, devices
        )
        with recorder.recording():
            yield copy
        try:
            if traced.reason is None:
                self._keep(recorder, traced, losses_of, before)
        except Unguardable as error:
            self._give_up(error)

    def _state_of(self, model: nn.Module, losses_of: LossesOf) -> State | None:
        try:
            return self._guard.state(model, losses_of) if self._guard else None
        except Unguardable as error:
            self._give_up(error)
            return None

    def _keep(
        self, recorder: Recorder, traced: TracedPass, losses_of: LossesOf, before: State
    ) -> None:
        assert self._guard is not None
        if self._guard.learn(recorder.executed, traced.model, losses_of):
            self._recordings.clear()  # What the new code reads was not listed before this pass.
        elif recorder.problem is not None:
            self.drop(f"the pass {recorder.problem}")
        elif self._guard.state(traced.model, losses_of) != before:
            self.drop("the pass changes something that its code can reach")
        elif recorder.has_reads and is_sharded(traced.model):
            self.drop("the pass reads a value, and a sharded pass cannot stop half way")
        else:
            recording = Recording(recorder.graph.function(), traced.parameters, recorder.has_reads)
            if before != self._state:
                self._recordings.clear()
            self._recordings[self._shape], self._state = recording, before

    def _is_due(self, model: nn.Module) -> bool:
        passes = self._passes[self._shape] >> self._failures
        is_new = self._shape is not None and self._shape not in self._recordings
        if not is_new or passes < min(_PASSES_BEFORE_RECORDING.values()):
            return False
        on_the_cpu = sum(weight.numel() for weight in model.parameters() if weight.is_cpu)
        wanted = _PASSES_BEFORE_RECORDING["large" if on_the_cpu > _LARGE_ON_A_CPU else "small"]
        return passes >= wanted and len(self._recordings) < _MOST_RECORDINGS

    def _give_up(self, error: Unguardable) -> None:
        self.problem = f"the pass's code can reach {error}"
        self._guard, self._state, self._shape = None, None, None
        self._recordings.clear()


def _is_watched() -> bool:
    """A debugger, for one, expects the model's code to run, and holds the hook that finds it."""
    return sys.gettrace() is not None or torch_private.is_watched()
