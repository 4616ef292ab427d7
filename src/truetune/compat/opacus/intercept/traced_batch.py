"""Follows one batch through the user's code, from the data loader to `optimizer.step()`.

Until the batch is read or a gradient is being recorded, no mode is on: the batch's tensors are of a
subclass that traces each operation on them. From then on, all of the thread's operations are.
"""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
)
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from truetune.backend import torch_private
from truetune.backend.parameters import is_sharded, unsharded_params
from truetune.compat.opacus.intercept.backward_mode import (
    OTHER_INPUT,
    BackwardInterceptMode,
    unobserved,
)
from truetune.compat.opacus.intercept.collator import secret_draws
from truetune.compat.opacus.intercept.tape import (
    Attribute,
    Entry,
    Tape,
    holds_data,
    set_attributes,
    switches_of,
    tensors_of,
    weights_version,
)
from truetune.errors import PrivacyError
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.fused.kernels import FUSED_KERNELS
from truetune.gradients.reference import ReferencePass
from truetune.gradients.state.snapshot import Changes, ContainerState, same_value
from truetune.gradients.tracing.model_state import ModelState
from truetune.gradients.tracing.traced_pass import TracedPass
from truetune.gradients.verification.trial_modes import WithoutRandomness

SQUEEZED = (
    "Each example's gradient is what the model gives on that example alone, so it must take a "
    "batch of one. If it calls .squeeze(), that also removes the axis of examples: name the axis."
)
_WRAPPED_LATER = (
    "The model was wrapped in DistributedDataParallel after make_private, so each rank would train "
    "on its own. Wrap it first, and pass the wrapper to make_private."
)
_BATCH_OF: Any = WeakIdKeyDictionary()
_SEES_THE_CLASS = (Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.__repr__, Tensor.__format__)
_FLAG_TYPES = (bool, str)
_TORCHS_OWN = frozenset(vars(nn.Module()))
# It holds the outermost running module's entry, its parts, and any read that came before it.
_ModuleCall = tuple[Entry, list[nn.Module], FallbackReason | None]


class TracedTensor(Tensor):
    """Traces the operations on an open batch. It is a plain tensor again once the step is over."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = torch_private.tensors_in((args, kwargs))
        batch = next((_BATCH_OF[each] for each in tensors if each in _BATCH_OF), None)
        with torch_private.without_subclass_functions():
            if func in _SEES_THE_CLASS:
                args = (args[0].as_subclass(Tensor), *args[1:])
            if batch is None or batch.is_active:
                return func(*args, **kwargs)
            return batch.trace_one(func, args, kwargs, tensors)


class TracedBatch:
    def __init__(
        self,
        model: nn.Module,
        tensors: Sequence[Tensor],
        examples: int,
        axes: Sequence[int] | None,
        *,
        is_secret: bool = False,
        is_trial: bool = False,
        counts: set[Attribute] | None = None,
    ) -> None:
        """Without `axes`, examples are not told apart, and the pass is only watched for leaks.

        `counts` gathers the integers that the loop sets on modules. Setting one to the value that
        it already has would otherwise go unnoticed.
        """
        self._counts = set() if counts is None else counts
        self.model, self.examples, self._is_trial = model, examples, is_trial
        self.state = ModelState(model)
        self.traced_pass = TracedPass(
            model, 1 if axes is None else examples, self.state, FUSED_KERNELS
        )
        if axes is None:
            self.traced_pass.on_gradient = lambda name, forms: ()
        self.reference = ReferencePass(model) if examples == 1 else None
        self.inputs = list(map(self.traced_pass.own, tensors, axes or [0] * len(tensors)))
        self.tape = Tape(self.inputs, next(model.parameters()).device)
        self.mode = BackwardInterceptMode(self.traced_pass, self.tape, self.reference)
        self.traced_pass.function_mode = self.mode
        self.is_active = self.was_used = self.has_graph = self._is_suspended = False
        self._is_secret = is_secret
        self._exits, self._early_draws, self._hooks = ExitStack(), ExitStack(), ExitStack()
        self._call: _ModuleCall | None = None
        self._attributes: dict[nn.Module, dict[str, Any]] = {}
        self._contents: dict[Attribute, ContainerState] = {}
        for module in model.modules():
            self._record_attributes(module)
        self._set_before: Changes | None = None  # by the loop, before the model first ran
        self._installed: dict[Attribute, Any] = {}
        self.others: dict[nn.Module, ModelState] = {}  # each as it was before its first call
        self._thread = threading.get_ident()
        self._adopt(self.inputs)
        self._watch_modules()

    def suspend(self) -> None:
        """Switches everything off until a gradient is recorded, as the batch may only be read."""
        self._is_suspended = True
        self._early_draws.close()
        self._hooks.close()

    def trace_one(
        self, func: Callable[..., Any], args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> Any:
        if not (self.was_used or self._is_suspended):  # Augmentation must draw in secret too.
            self._early_draws.enter_context(secret_draws(self._is_secret))
        self.was_used = True
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            self.has_graph = True
            self._activate()
            return func(*args, **kwargs)
        with self._trial_mode(), self.traced_pass.trace, self.mode:
            result = func(*args, **kwargs)
        # Data may now be in a tensor whose other views would not be seen, or in a number.
        unwatched = (each for each in tensors if not isinstance(each, TracedTensor))
        if any(map(holds_data, unwatched)) or (self.tape.has_read and not self._is_suspended):
            self._activate()
        self._adopt(torch_private.tensors_in(result))
        return result

    def before_module(self, module: nn.Module, args: Any) -> Any:
        """Gives the arguments to call it with."""
        if threading.get_ident() != self._thread or self.traced_pass.trace.in_backward:
            return args
        if id(module) in self.state.names and torch.is_grad_enabled():
            self.has_graph = True
            if self.is_active and not self.mode.running and self._has_unfrozen_weights():
                self._deactivate()
            self._activate()
        if not self.mode.running:
            with unobserved():
                args = self._begin_call(module, args)
        self.mode.running.append(module)
        return args

    def after_module(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """`rest` is the keywords and the output, or after an error only the output."""
        running = self.mode.running
        if threading.get_ident() != self._thread or not running or running[-1] is not module:
            return
        running.pop()
        if running or self._call is None:
            return
        call, self._call = self._call, None
        if len(rest) == 2:
            with unobserved():
                self._end_call(call, args, *rest)
        elif self.examples == 1 and isinstance(error := sys.exception(), IndexError):
            error.add_note(SQUEEZED)

    def forget_gradients(self) -> None:
        if self.mode.backward_calls:
            self.tape.add(nn.Module.zero_grad, (), "zero_grad")
        self.mode.backward_calls, self.mode.used_the_batch = 0, False
        self.traced_pass.gradients.clear()
        self.traced_pass.class_weights.forget()
        if self.reference is not None:
            self.reference.zero_grad()

    def keep_installed_hooks(self) -> None:
        """Sets again, after a restore, transformers' flags that it has hooked a model's layers."""
        set_attributes(self._installed)

    def close(self) -> None:
        """Switches everything off. Raises PrivacyError if data was written into the model."""
        try:
            self._deactivate()
        finally:
            self.suspend()
            for tensor in [tensor for tensor, owner in _BATCH_OF.items() if owner is self]:
                del _BATCH_OF[tensor]
                tensor.__class__ = Tensor
        self.traced_pass.finish()

    def _begin_call(self, module: nn.Module, args: Any) -> Any:
        parts = list(module.modules())
        runs_the_model = any(id(part) in self.state.names for part in parts)
        is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
        if runs_the_model and is_ddp and "forward" not in vars(module):
            raise PrivacyError(_WRAPPED_LATER)
        if runs_the_model and self.examples > 1:
            for value in args:
                self._recognise_a_copy(value)
            if self.tape.has_read:
                is_other_input = not any(map(self.mode.holds_data, tensors_of(args)))
                args = tuple(self._tainted_by_row(each, is_other_input) for each in args)
        if changed := self._changed_attributes(parts):
            self.tape.add(set_attributes, (changed,)).attributes = list(changed)
        for part in parts:
            if changed or part not in self._attributes:
                self._record_attributes(part)
        entry = self.tape.begin(module, args)
        entry.runs_the_model, entry.switches = runs_the_model, switches_of(module)
        if runs_the_model:
            entry.changes = self._changed_tensors()
        else:
            if module not in self.others:
                self.others[module] = ModelState(module)
                self.others[module].save_buffers()
            entry.weights_version = weights_version(module)
            norms = (part for part in parts if isinstance(part, nn.modules.batchnorm._BatchNorm))
            if any(norm.training for norm in norms):
                entry.reason = FallbackReason(
                    "normalises over the batch", entry.name, source=entry.source
                )
        self._call = entry, parts, self.traced_pass.trace.first_read
        return args

    def _end_call(self, call: _ModuleCall, args: Any, kwargs: Any, output: Any) -> None:
        (entry, parts, earlier_read), trace = call, self.traced_pass.trace
        for part in parts:
            earlier = self._attributes[part]
            entry.keeps_numbers += [(part, name) for name in self._changed_numbers(part)]
            now = self._record_attributes(part)
            tensors = (name for name, value in now.items() if isinstance(value, Tensor))
            entry.kept += [(part, name) for name in tensors if now[name] is not earlier.get(name)]
        flags = {
            (m, name): vars(m)[name] for m, name in entry.keeps_numbers if vars(m)[name] is True
        }
        if flags and switches_of(entry.func) > entry.switches:  # type: ignore[arg-type]
            self._installed |= flags
        if trace.first_read is not earlier_read:
            if entry.runs_the_model:
                self.traced_pass.distrust_reads()
            else:  # A metric may read what it likes, since the loss does not depend on it.
                entry.reason, trace.first_read = trace.first_read, earlier_read
        self.tape.record(entry, kwargs)
        if self.is_active or entry.inputs:
            self.tape.end(entry, args, kwargs, output)
        if entry.runs_the_model and not any(map(self.mode.holds_data, tensors_of((args, kwargs)))):
            self.mode.other_outputs.update(each.grad_fn for each in tensors_of(output))

    def _recognise_a_copy(self, value: Any) -> None:
        """`torch.tensor(x)` tells no subclass, so it is not seen as the first use of a batch."""
        if isinstance(value, Tensor) and not (self.tape.holds(value) or value.requires_grad):
            for original in self.inputs:
                if original.shape == value.shape and original.to(value).equal(value):
                    self.tape.add(Tensor.to, (original, value.device, value.dtype), result=value)
                    return

    def _tainted_by_row(self, value: Any, is_other_input: bool) -> Any:
        """Taints input that the loop made with a row for each example, such as a GAN's fakes."""
        if not self.tape.holds(value) or value.requires_grad or self.mode.holds_data(value):
            return value
        is_random = self.tape.is_random(value)
        if value.shape[:1] != (self.examples,) or not (is_random or is_other_input):
            return value
        owned = self.traced_pass.own(value)
        entry = self.tape.add(torch.clone, (value,), result=owned)
        if is_random:
            entry.rows = value.clone()
        else:
            warnings.warn(OTHER_INPUT, stacklevel=1)
        return owned

    def _has_unfrozen_weights(self) -> bool:
        """Tells if any were unfrozen since the trace began, as when a GAN turns to its critic."""
        with unobserved():
            return not unsharded_params(self.model).keys() <= self.traced_pass.parameters.keys()

    def _changed_tensors(self) -> Changes:
        """Gives the weights and buffers that the loop changed. A model may change buffers too."""
        changes = {} if is_sharded(self.model) else self.state.changes()
        if self._set_before is None:
            self._set_before = changes
            return changes
        return {
            slot: value
            for slot, value in changes.items()
            if isinstance(getattr(slot.module, slot.name), nn.Parameter)
            or same_value(value, self._set_before.get(slot))
        }

    def _changed_numbers(self, module: nn.Module) -> Iterator[str]:
        """Yields the attributes whose Python values have changed, which no taint follows."""
        earlier = self._attributes[module]
        for name in vars(module).keys() - _TORCHS_OWN:
            if (value := vars(module)[name]) is not earlier.get(name):
                if not tensors_of(value):
                    yield name
            elif type(value) in (list, dict) and self._contents[module, name].has_changed():
                yield name

    def _record_attributes(self, module: nn.Module) -> dict[str, Any]:
        self._attributes[module] = now = dict(vars(module))
        for name in now.keys() - _TORCHS_OWN:
            if type(now[name]) in (list, dict):
                self._contents[module, name] = ContainerState(now[name])
        return now

    def _changed_attributes(self, modules: list[nn.Module]) -> dict[Attribute, Any]:
        """Gives what the loop has set since the modules last ran. A replay must set it too."""
        changed = {}
        for module in modules:
            earlier = self._attributes.get(module)
            for name, value in vars(module).items():
                if earlier is None:
                    is_changed = type(value) in _FLAG_TYPES or self.tape.holds(value)
                else:
                    is_changed = value is not earlier.get(name)
                    if not is_changed and type(value) in (list, dict) and name not in _TORCHS_OWN:
                        # One that has grown is a log, which may hold tensors of earlier batches.
                        old = self._contents[module, name]
                        is_changed = len(value) == len(old.values) and old.has_changed()
                if is_changed and type(value) is int:
                    self._counts.add((module, name))
                if is_changed or (type(value) is int and (module, name) in self._counts):
                    changed[module, name] = value
            # A criterion that the loop has just built may hold class weights.
            buffers = module.named_buffers(recurse=False) if earlier is None else ()
            changed |= {(module, name): each for name, each in buffers if self.tape.holds(each)}
        return changed

    def _watch_modules(self) -> None:
        """The model has hooks of its own. These see its parts, a teacher, or a criterion."""

        def before(module: nn.Module, args: Any) -> Any:
            return args if module is self.model else self.before_module(module, args)

        def after(module: nn.Module, *call: Any) -> None:
            if module is not self.model:
                self.after_module(module, *call)

        self._hooks.enter_context(register_module_forward_pre_hook(before))
        self._hooks.enter_context(
            register_module_forward_hook(after, with_kwargs=True, always_call=True)
        )

    def _activate(self) -> None:
        if self.is_active:
            return
        if self._is_suspended:
            self._hooks.close()
            self._watch_modules()
        self._exits.enter_context(secret_draws(self._is_secret))
        self._exits.enter_context(self._trial_mode())
        # Its hooks must come before the trace's, which would leave it no gradient.
        self._exits.enter_context(self.reference or nullcontext())
        self._exits.enter_context(self.traced_pass)
        self.is_active = self.was_used = True

    def _deactivate(self) -> None:
        """Leaving a mode pops the top one, and `set_default_device`'s may have come above ours."""
        modes = torch_private.function_modes() if self.is_active else []
        self.is_active = False
        for mode in modes:
            TorchFunctionMode.__exit__(mode, None, None, None)
        for mode in sorted(modes, key=lambda each: each.__module__.startswith("truetune.")):
            TorchFunctionMode.__enter__(mode)
        self._exits.close()

    def _trial_mode(self) -> Any:
        return WithoutRandomness() if self._is_trial else nullcontext()

    def _adopt(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) is Tensor:
                tensor.__class__ = TracedTensor
                _BATCH_OF[tensor] = self
