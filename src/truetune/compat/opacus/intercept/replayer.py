"""Takes further passes over the examples of a batch that the loop has finished with."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truetune.backend.parameters import unsharded_params
from truetune.backend.rng import RandomState
from truetune.compat.opacus.intercept.backward_mode import UnsqueezeLossMode
from truetune.compat.opacus.intercept.collator import secret_draws
from truetune.compat.opacus.intercept.loss_graph import KnownSizes, LossGraph
from truetune.compat.opacus.intercept.loss_replay import LossReplay, NotReplayable
from truetune.compat.opacus.intercept.tape import MOST_ENTRIES, Constant, other_values, tensors_of
from truetune.compat.opacus.intercept.traced_batch import TracedBatch
from truetune.errors import PrivacyError
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.reference import ReferencePass
from truetune.gradients.schedule import settings_of
from truetune.gradients.state.messages import carried_state_message
from truetune.gradients.state.snapshot import Slot
from truetune.gradients.tracing.model_state import ModelState, same_value
from truetune.gradients.verification.trial_modes import WithoutRandomness

# In fp16, an example that overflows under the first scale is taken again under the second.
_FP16_SCALES = (1024.0, 1.0)


@dataclass(frozen=True)
class LoopBatch:
    """Holds the micro-batch that one iteration of the loop is given."""

    items: list[Any]  # A dummy batch has none, and counts for nothing.
    batch: Any  # It is as the collator gave it.
    singles: list[Any]  # Each record is collated alone.
    traced: TracedBatch


class Replayer:
    def __init__(
        self,
        loop_batch: LoopBatch,
        known: KnownSizes,
        is_secret: bool,
        before_pass: Callable[[], None],
        set_active: Callable[[TracedBatch | None], None],
    ) -> None:
        """`set_active` is told of a traced replay, so that the model's hooks reach it."""
        self.model, self.loop_batch, self._known = loop_batch.traced.model, loop_batch, known
        self._recorded, self._tape = loop_batch.traced, loop_batch.traced.tape
        self._is_secret, self._before_pass, self._set_active = is_secret, before_pass, set_active
        self.alone = [tensors_of(single) for single in loop_batch.singles]
        self._states: list[ModelState] = []
        self._exits = ExitStack()
        self._gpus = {weight.device for weight in self.model.parameters() if weight.is_cuda}

    def close(self) -> None:
        """Leaves the model, other modules and the generators as the loop's own pass left them."""
        self._exits.close()

    @functools.cached_property
    def graph(self) -> LossGraph:
        return LossGraph(self._tape, self._recorded.examples, self._known, keeps_rows=False)

    @functools.cached_property
    def _graph_with_rows(self) -> LossGraph:
        if all(entry.rows is None for entry in self.graph.entries):
            return self.graph
        graph = LossGraph(self._tape, self._recorded.examples, self._known, keeps_rows=True)
        # A diffusion step, say, must be the same for the model and for the noise that is added.
        return self.graph if graph.draws_again() else graph

    @functools.cached_property
    def signature(self) -> Hashable:
        """It changes when the loop's code or the model's settings do."""
        names = frozenset(entry.name for entry in self.graph.entries if not entry.attributes)
        return (
            names,
            len(self.graph.guards),
            tuple(unsharded_params(self.model)),
            settings_of(self.model),
        )

    @property
    def reason(self) -> FallbackReason | None:
        """Tells why the trace of the loop's own pass does not hold, as far as the tape shows."""
        for entry in self.graph.entries:
            if entry.reason:
                return entry.reason
            if entry.kind == "call" and entry in self.graph.guards:
                return FallbackReason("returns a number that the loss depends on", entry.name)
        return None

    def require_replayable(self, is_new_code: bool) -> None:
        """Refuses a loss that may hold more of the batch than the tape has seen."""
        if self._tape.is_too_long:
            problem = f"it makes over {MOST_ENTRIES:,} calls of torch outside any module"
            raise NotReplayable("The loop", problem, "Move them into a module's forward")
        for entry in self._tape.entries:
            if entry.shared and not same_value(*entry.shared):
                problem = "the loop changes a tensor of the batch through NumPy"
                raise NotReplayable(entry.source, problem, "Change it with torch")
        if any(len(each) != len(self._recorded.inputs) for each in self.alone):
            problem = "the number of tensors in a batch depends on its records"
            raise NotReplayable("collate_fn", problem, "Stack or pad them into one tensor")
        others = other_values(self.loop_batch.batch)
        if all(same_value(others, other_values(each)) for each in self.loop_batch.singles):
            return
        if not all(isinstance(each, str) for each in others):
            kind = next(type(each).__name__ for each in others if not isinstance(each, str))
            problem = f"a batch holds values of type {kind}, which cannot be followed"
            raise NotReplayable("collate_fn", problem, "Return them as tensors")
        if is_new_code:
            self._require_unused(others)

    def _require_unused(self, texts: list[str]) -> None:
        """Names may travel with a batch, as long as the loss is not made from them."""
        examples, held = self._recorded.examples, set(map(id, texts))
        for entry in self.graph.entries:
            for place, leaf in enumerate(entry.leaves):
                if isinstance(leaf, Constant):
                    is_from_text = examples in leaf.tensor.shape and not leaf.tensor.requires_grad
                else:
                    is_count = type(leaf) is int and leaf == examples
                    is_from_text = is_count and (entry, place) not in self.graph.sizes
                if is_from_text or id(leaf) in held or entry.name in ("tensor", "as_tensor"):
                    problem = "this seems to use the text that the batch holds"
                    remedy = "Turn the text into tensors in collate_fn"
                    raise NotReplayable(entry.source, problem, remedy)

    def reference(self, example: int) -> ReferencePass:
        """Computes the example's gradient by plain autograd."""
        is_fp16 = any(entry.autocast is torch.float16 for entry in self.graph.entries)
        for scale in _FP16_SCALES if is_fp16 or self._recorded.mode.is_scaled else (1.0,):
            self._prepare()
            current, _ = self._plain_pass(self.alone[example], 1, [example], scale)
            if scale == 1 or current.is_finite:
                break
        return current

    def plain_trial(
        self, tensors: list[Tensor], examples: int
    ) -> tuple[ReferencePass, list[Tensor]]:
        """Takes a pass with no randomness, and also gives the model's outputs."""
        self._prepare()
        return self._plain_pass(tensors, examples)

    def dummy_pass(self) -> None:
        """Takes a pass that counts for nothing, so that a sharded model's collectives match."""
        self._restore_model()
        self._plain_pass(self.alone[0], 1)

    def require_no_memory(self) -> None:
        """Takes the batch again, which is refused if it meets a tensor that the first pass kept."""
        if not self._recorded.state.kept_data():
            return
        self._before_pass()
        tensors, examples = tensors_of(self.loop_batch.batch), self._recorded.examples
        batch = TracedBatch(self.model, tensors, examples, None, is_trial=True)
        with torch.random.fork_rng(self._gpus), torch.enable_grad():
            self._run(batch, None)

    def require_no_kept_numbers(self) -> None:
        """Refuses a module whose loss on one example depends on the example that it saw before."""
        kept = [each for entry in self.graph.entries for each in entry.keeps_numbers]
        if not kept:
            return
        generators, losses = RandomState(self.model), []
        for before in (self.alone[0], self.alone[1], self.alone[-1]):
            generators.restore()
            self.plain_trial(before, 1)
            generators.restore()
            self._before_pass()
            losses.append(self._plain_pass(self.alone[0], 1)[0].loss)
        generators.restore()
        tolerance = 1e-6 if losses[0].is_cpu else 1e-2  # Some of a GPU's kernels add in any order.
        if not all(each.allclose(losses[0], tolerance, 0, equal_nan=True) for each in losses):
            module, name = kept[0]
            owner = self._recorded.state.names.get(id(module), "a module of the loop")
            raise PrivacyError(carried_state_message(Slot(owner, module, name, True)))

    def traced(
        self, tensors: list[Tensor], axes: list[int], examples: Sequence[int], is_trial: bool
    ) -> TracedBatch:
        self._prepare()
        batch = TracedBatch(self.model, tensors, len(examples), axes, is_trial=is_trial)
        self._run(batch, None if is_trial else examples)
        return batch

    def _run(self, batch: TracedBatch, rows: Sequence[int] | None) -> None:
        def backward(loss: Tensor, retain_graph: bool) -> None:
            loss.backward(retain_graph=retain_graph)

        replay = self._replay(batch.examples, backward, batch.forget_gradients, rows)
        self._set_active(batch)
        try:
            replay.run(batch.inputs)
        finally:
            self._set_active(None)
            try:
                batch.close()
            finally:
                batch.state.restore(kept_data_too=True)

    def _plain_pass(
        self, tensors: list[Tensor], examples: int, rows: list[int] | None = None, scale: float = 1
    ) -> tuple[ReferencePass, list[Tensor]]:
        reads_a_gradient = any(entry.name == "grad" for entry in self.graph.entries)
        current = ReferencePass(self.model, fills_other_grads=reads_a_gradient)
        backward = functools.partial(current.backward, scale=scale)
        replay = self._replay(examples, backward, current.zero_grad, rows)
        with WithoutRandomness() if rows is None else nullcontext(), current, UnsqueezeLossMode():
            replay.run([tensor.clone() for tensor in tensors])
        return current, replay.outputs

    def _replay(self, examples: int, backward: Any, zero_grad: Any, rows: Any) -> LossReplay:
        graph = self.graph if rows is None else self._graph_with_rows
        return LossReplay(graph, self._tape.device_type, examples, backward, zero_grad, rows)

    def _prepare(self) -> None:
        self._before_pass()
        self._restore_model()

    def _restore_model(self) -> None:
        """Every example meets the model that the batch met."""
        if not self._states:
            self._exits.enter_context(self._set_aside())
        for state in self._states:
            state.restore(kept_data_too=True)
        self._recorded.keep_installed_hooks()

    @contextmanager
    def _set_aside(self) -> Iterator[None]:
        called = {id(entry.func) for entry in self.graph.entries}
        others = [state for module, state in self._recorded.others.items() if id(module) in called]
        # Where modules overlap, the earliest state is put back last.
        self._states = [self._recorded.state, *reversed(others)]
        generators = torch.random.fork_rng(self._gpus)
        with ExitStack() as states, generators, secret_draws(self._is_secret), torch.enable_grad():
            for state in self._states:
                states.enter_context(state.set_aside())
            yield
