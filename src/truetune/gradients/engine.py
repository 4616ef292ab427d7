"""Defines what a gradient engine guarantees, and the engine that runs the reference.

Nothing that this module imports traces a model or fuses a layer.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, FixedShape, LossesOf, size_of
from truetune.backend.parameters import (
    CollectiveDesyncError,
    gradient_totals,
    is_sharded,
    trainable,
)
from truetune.backend.rng import RandomState
from truetune.errors import PrivacyError
from truetune.gradients.batch_of_one import explain_failure
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.fast_paths import GradientMethod
from truetune.gradients.preconditions import check_batch, check_model, disable_hub_kernels
from truetune.gradients.reference import discard, run_reference
from truetune.gradients.schedule import VerificationSchedule, fingerprint
from truetune.gradients.state.guard import StateGuard
from truetune.gradients.state.snapshot import Snapshot

REFERENCE_ASKED_FOR = "gradient_method is 'reference'"


@dataclass(frozen=True)
class ClipResult:
    """Holds what `backward_clipped` saw. None of it is covered by a privacy guarantee."""

    losses: Tensor
    norms: Tensor  # before clipping; not finite for an example that was counted as zero
    method: Literal["trace", "loop"]
    reason: str | None = None  # why the reference was used
    metrics: dict[str, Tensor] = field(default_factory=dict)
    replayed: bool = False  # a recording of the trace was run in its place
    replay_problem: str | None = None  # why passes are not replayed, once that is clear


class Clipped(Protocol):
    """Holds the clipped gradients of one example or of several, to be added to totals once."""

    def move_to(self, total: Tensor, name: str) -> None: ...

    def move_all_to(self, totals: Mapping[str, Tensor]) -> None: ...


@dataclass(frozen=True)
class GradSink:
    """Takes a sharded model's clipped gradients, all at once or example by example.

    What it has taken cannot be taken back, so any error must end the job.
    """

    take: Callable[[Clipped], None]
    # A second pass, which adds straight to the gathered weights' `.grad`, runs inside this.
    second_pass: Callable[[], AbstractContextManager[None]] = nullcontext


class ClipRequest(NamedTuple):
    """Holds the arguments of `add_clipped`, once they are checked. The batch is not empty."""

    model: nn.Module
    losses_of: LossesOf
    batch: Batch
    clipping: Clipping
    shape: FixedShape | None
    sink: GradSink | None


class GradientEngine(ABC):
    """Sums clipped gradients. It remembers its checks, so each model needs its own."""

    method: GradientMethod

    def add_clipped(
        self,
        model: nn.Module,
        losses_of: LossesOf,
        batch: Batch,
        clipping: Clipping,
        shape: FixedShape | None = None,
        sink: GradSink | None = None,
    ) -> ClipResult:
        """Add each example's clipped gradient to `.grad`, or give it to `sink`.

        What an example adds has a norm of at most `clipping.bound` and depends on no other example.
        With a `shape`, nor does its rounding depend on the others or on their number.
        """
        self._check(model, losses_of)
        check_batch(batch)
        if is_sharded(model) and sink is None:
            raise PrivacyError("backward_clipped takes a model that is not sharded.")
        with torch.inference_mode(False):
            if size_of(batch) == 0:
                empty = next(iter(gradient_totals(model).values())).new_zeros(0)
                return ClipResult(
                    empty, empty.clone(), "trace" if self.method == "auto" else "loop"
                )
            return self._add_clipped(ClipRequest(model, losses_of, batch, clipping, shape, sink))

    def _check(self, model: nn.Module, losses_of: LossesOf) -> None:
        check_model(model)
        disable_hub_kernels(model)

    @abstractmethod
    def _add_clipped(self, request: ClipRequest) -> ClipResult: ...


class ReferenceEngine(GradientEngine):
    """Takes one guarded pass of plain autograd for each example, and clips it as it ends.

    An example is alone in its pass, so no other can change its gradient or its rounding.
    """

    method = "reference"

    def __init__(self) -> None:
        self._schedules: dict[Hashable, VerificationSchedule] = defaultdict(VerificationSchedule)
        self._only_logged: set[tuple[str, str]] = set()

    def _add_clipped(self, request: ClipRequest) -> ClipResult:
        model, losses_of, batch, _, shape, _ = request
        schedule = self._schedules[fingerprint(model, losses_of, batch, shape)]
        size = min(size_of(batch), 2)  # The probe for outside state runs two examples at most.
        probes = schedule.must_verify(size)
        result = self.clip_each(request, probes)
        if probes:
            schedule.note_verified(size)
        return result

    def clip_each(self, request: ClipRequest, probes_outside_state: bool) -> ClipResult:
        """State that holds no data advances once. An error leaves the model as it was."""
        model, losses_of, batch, clipping, _, sink = request
        sums: dict[str, Tensor] = {}
        if sink is None:
            sums = {name: torch.zeros_like(weight) for name, weight in trainable(model).items()}
            sink = GradSink(lambda clipped: clipped.move_all_to(sums))
        guard = StateGuard(model, losses_of, batch, self._only_logged)
        losses, norms, metrics = [], [], []
        try:
            for row in range(size_of(batch)):
                try:
                    example = guard.run([row])
                except Exception as error:
                    explain_failure(error, guard, row)
                    raise
                clipped = example.current.clipped(clipping)
                example.current.zero_grad()
                sink.take(clipped)
                losses.append(example.losses)
                norms.append(clipped.norms)
                metrics.append(example.metrics)
            if probes_outside_state:
                guard.refuse_outside_state()
        except CollectiveDesyncError:
            raise
        except BaseException:
            guard.snapshot.restore()
            raise
        guard.advance()
        joined = {name: torch.cat([each[name] for each in metrics]) for name in metrics[0]}
        for name, total in gradient_totals(model, only=sums).items():
            total += sums.pop(name)
        return ClipResult(torch.cat(losses), torch.cat(norms), "loop", REFERENCE_ASKED_FOR, joined)


def dummy_pass(model: nn.Module, losses_of: LossesOf, dummy_batch: Batch) -> None:
    """Take a pass that changes nothing, so that FSDP2's collectives match the other ranks'."""
    snapshot, generators = Snapshot(model), RandomState(model)
    with snapshot.watching():
        run_reference(model, losses_of, dummy_batch, discard)
    snapshot.restore()
    generators.restore()
