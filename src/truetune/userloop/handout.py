"""One batch in the user's hands, from the data loader to `optimizer.step()`.

Until a gradient is being recorded, nothing is switched on: the batch's tensors are of a subclass
that traces each operation on them. So a batch that is only looked at, or a loop left by `break`,
leaves no trace behind. From the first differentiable operation, all of the thread's are traced.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from truetune.errors import PrivacyError
from truetune.gradients import internals
from truetune.gradients.ownership import holds_data
from truetune.gradients.passes import Pass
from truetune.gradients.state import ModelState
from truetune.gradients.steady import WithoutRandomness
from truetune.userloop.collation import leaves_of, secret_draws, with_leaves
from truetune.userloop.tape import Tape
from truetune.userloop.watcher import NOT_OUR_BATCH, Watcher

_HANDOUT_OF: Any = WeakIdKeyDictionary()
_COPIES_THE_CLASS = {Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.__repr__}


class Handed(Tensor):
    """A tensor of a batch that is still out. It is a plain tensor again once the step is over."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = internals.tensors_in((args, kwargs))
        handout = next((_HANDOUT_OF[t] for t in tensors if t in _HANDOUT_OF), None)
        with internals.without_subclass_functions():
            if func in _COPIES_THE_CLASS:
                args = (args[0].as_subclass(Tensor), *args[1:])
            if handout is None or handout.is_active:
                return func(*args, **kwargs)
            return handout.trace_one(func, args, kwargs, tensors)


class Handout:
    def __init__(
        self, model: nn.Module, batch: Any, examples: int, axes: Sequence[int] | None, trial: bool
    ) -> None:
        """With `examples` of 1 the batch takes a plain pass, and needs no `axes`."""
        self.model, self.is_trial = model, trial
        self.state = ModelState(model)
        self.traced = Pass(model, examples, self.state)
        leaves = leaves_of(batch)
        self.inputs = [
            self.traced.own(leaf, axis) if isinstance(leaf, Tensor) else leaf
            for leaf, axis in zip(leaves, axes or [0] * len(leaves), strict=True)
        ]
        self.batch = with_leaves(batch, self.inputs)
        tensors = internals.tensors_in(self.inputs)
        self.tape = Tape(tensors, next(model.parameters()).device)
        self.watcher = Watcher(self.traced, self.tape, can_be_followed=bool(tensors))
        self.traced.python_side = self.watcher
        self.outputs: list[Tensor] = []  # of the model, kept in a trial
        self.is_active = False
        self._exits = ExitStack()
        self._call: Any = None
        self._has_secret_draws = self._seeds_on_first_use = False
        self._early_draws = ExitStack()
        self._settings: list[Any] = []  # of the model, after each call in half precision
        self.is_replayable = True  # unless the loop switches something there, such as an adapter
        self._adopt(tensors)

    def keep_draws_secret(self) -> None:
        """From the batch's first use on, so that augmentation is covered as well as dropout."""
        self._has_secret_draws = self._seeds_on_first_use = True

    def put_generators_back(self) -> None:
        """For a batch that may only have been looked at. A pass on it still draws in secret."""
        self._seeds_on_first_use = False
        self._early_draws.close()

    def trace_one(
        self, func: Callable[..., Any], args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        if self._seeds_on_first_use:
            self._seeds_on_first_use = False
            self._early_draws.enter_context(secret_draws())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            self._activate()
            return func(*args, **kwargs)
        with self._steadied(), self.traced.trace, self.watcher:
            result = func(*args, **kwargs)
        unwatched = (t for t in tensors if not isinstance(t, Handed))
        if any(holds_data(tensor) for tensor in unwatched):
            self._activate()  # data is now in a tensor whose other views we would not see
        self._adopt(internals.tensors_in(result))
        return result

    def before_model(self, args: Any, kwargs: Any) -> None:
        if self.watcher.model_depth or self.traced.trace.in_backward:
            self.watcher.model_depth += 1
            return
        with internals.without_function_modes():
            leaves = leaves_of([args, kwargs])
            ours = any(self._is_ours(leaf) for leaf in leaves)
            self._call = self.tape.before_call((args, kwargs)), self.traced.trace.first_read, ours
        if torch.is_grad_enabled():
            self._activate()
        self.watcher.model_depth += 1

    def after_model(self, output: Any) -> None:
        self.watcher.model_depth = max(self.watcher.model_depth - 1, 0)
        if self.watcher.model_depth or self._call is None:
            return
        (before, earlier_read, ours), self._call = self._call, None
        if self.traced.trace.first_read is not earlier_read:
            self.traced.distrust_reads()
        with internals.without_function_modes(), internals.without_dispatch_modes():
            self.tape.record(self.model, before, (), output)
            if self.traced.trace.used_half_precision and not self.traced.trace.alone:
                self._settings.append(_settings_of(self.model))
            if not ours:
                self.watcher.foreign_outputs.update(t.grad_fn for t in internals.tensors_in(output))
            elif self.is_trial:
                floats = (t for t in internals.tensors_in(output) if t.is_floating_point())
                self.outputs += [tensor.detach().to("cpu", copy=True) for tensor in floats]

    def close(self) -> None:
        """Switch everything off. Raises PrivacyError if data was written into the model."""
        self._exits.close()
        self.put_generators_back()
        self.is_active = False
        self.is_replayable = all(each == _settings_of(self.model) for each in self._settings)
        for tensor in [tensor for tensor, owner in _HANDOUT_OF.items() if owner is self]:
            del _HANDOUT_OF[tensor]
            tensor.__class__ = Tensor
        self.traced.finish()

    def require_trained_on(self) -> None:
        if not self.watcher.backward_calls:
            raise PrivacyError(NOT_OUR_BATCH)

    def _is_ours(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and self.traced.trace.ownership.read(leaf) is not None

    def _activate(self) -> None:
        if not self.is_active:
            if self._has_secret_draws:
                self._exits.enter_context(secret_draws())
            self._exits.enter_context(self._steadied())
            self._exits.enter_context(self.traced)
            self.is_active = True

    @contextmanager
    def _steadied(self) -> Iterator[None]:
        with WithoutRandomness() if self.is_trial else ExitStack():
            yield

    def _adopt(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) is Tensor:
                tensor.__class__ = Handed
                _HANDOUT_OF[tensor] = self


def _settings_of(model: nn.Module) -> list[Any]:
    """The flags, numbers and names that the modules hold, alone or in lists."""
    values = [value for module in model.modules() for value in vars(module).values()]
    values += [each for value in values if isinstance(value, list) for each in value]
    return [value for value in values if isinstance(value, int | float | str)]
