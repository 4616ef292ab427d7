"""Records the calls that a user's loop makes on a batch. A module's call is one entry."""

import copy
import sys
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from truetune.backend import torch_private
from truetune.backend.views import storage_of
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.state.snapshot import Changes
from truetune.gradients.tracing import taint_store
from truetune.gradients.tracing.unreduce_loss import writes_in_place

Kind = Literal["call", "size", "value", "backward", "zero_grad"]
Attribute = tuple[nn.Module, str]
Rebuild = Callable[[Iterator[Any]], Any]  # It puts other values in the places of the leaves.

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("shape", "size", "__len__", "numel", "nelement"), "size"),
    **dict.fromkeys(("item", "tolist", "numpy", "__array__", "__dlpack__"), "value"),
    **dict.fromkeys(("__bool__", "__int__", "__index__", "__float__", "__complex__"), "value"),
    **dict.fromkeys(("__format__", "__repr__", "__contains__"), "value"),
    **dict.fromkeys(("equal", "allclose", "is_nonzero"), "value"),
}
_CHANGES_ITS_TENSOR = ("__set__", "register_hook", "retain_grad")
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "multinomial", "exponential")
_NOT_THE_LOOP = ("truetune.", "torch._tensor.", "torch.overrides.", "torch.nn.", "contextlib.")
# A batch that is only looked at may stay out for good, so its recording must not grow for ever.
MOST_ENTRIES = 10_000
_LARGEST_COPIED = 1 << 16


class TensorRef(NamedTuple):
    """Refers to a tensor that an entry returned."""

    entry: int  # -1 for the batch itself
    place: int


# A tensor that depends on the batch or the weights, and was made out of sight.
UNKNOWN = TensorRef(-2, 0)


@dataclass(frozen=True)
class Constant:
    """A tensor from before the batch. A copy is kept if it is small, or about to be written to."""

    tensor: Tensor
    version: int | None  # None for a copy


@dataclass(eq=False)
class Entry:
    func: Callable[..., Any]
    kind: Kind
    grad_enabled: bool
    autocast: torch.dtype | None
    frames: dict[FrameType, int]  # the callers and their instructions, innermost first
    source: str
    leaves: list[Any] = field(default_factory=list)  # references, constants and plain values
    parts: list[Rebuild] = field(default_factory=list)  # arguments and keywords
    positional: int = 0  # how many of the leaves are not keywords
    has_shape: bool = False  # An argument is a torch.Size.
    attributes: list[Attribute] = field(default_factory=list)  # those that it sets on modules
    kept: list[Attribute] = field(default_factory=list)  # tensors that a module's call left on it
    keeps_numbers: list[Attribute] = field(default_factory=list)  # and Python values
    outputs: list[TensorRef] = field(default_factory=list)
    writes: list[TensorRef] = field(default_factory=list)
    answer: Any = None  # what Python was told
    # The trace does not hold, for this reason, if the loss depends on this entry.
    reason: FallbackReason | None = None
    weights_version: int = 0  # of a module
    runs_the_model: bool = False
    # What a module's call met: the model's changed weights and buffers, and its switches.
    changes: Changes = field(default_factory=dict)
    switches: frozenset[Hashable] = frozenset()
    shared: tuple[Tensor, Tensor] | None = None  # memory that NumPy was given, and its values then
    rows: Tensor | None = None  # random input of the model, with a row for each example

    @property
    def name(self) -> str:
        return name_of(self.func)

    @property
    def runs_another_module(self) -> bool:
        return isinstance(self.func, nn.Module) and not self.runs_the_model

    @property
    def inputs(self) -> list[TensorRef]:
        return [leaf for leaf in self.leaves if isinstance(leaf, TensorRef)]


def holds_data(tensor: Tensor) -> bool:
    return taint_store.holds_data(torch_private.unwrapped(tensor))


def _memory_of(tensor: Tensor) -> int:
    return id(storage_of(torch_private.unwrapped(tensor)))


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    return func.__self__.__name__ if name == "__get__" else name


class Tape:
    def __init__(self, inputs: Sequence[Tensor], device: torch.device) -> None:
        self.device_type = device.type
        self.entries: list[Entry] = []
        self.is_too_long = self.has_read = self.has_tested = False
        self._refs: Any = WeakIdKeyDictionary()
        self._bases: dict[TensorRef, TensorRef] = {}
        self._random: set[TensorRef] = set()
        for place, tensor in enumerate(inputs):
            self._refs[tensor] = TensorRef(-1, place), False

    def base_of(self, ref: TensorRef) -> TensorRef:
        """Gives the first tensor that had this one's memory."""
        return self._bases.get(ref, ref)

    def holds(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and tensor in self._refs

    def is_random(self, tensor: Tensor) -> bool:
        return self.holds(tensor) and self.was_drawn(self._refs[tensor][0])

    def was_drawn(self, ref: TensorRef) -> bool:
        """Tells if it holds a random draw, or was computed from one."""
        return ref in self._random

    def kind_of(self, func: Any, args: Any) -> Kind:
        kind = _KINDS.get(name_of(func), "call")
        tensors = (each for each in args if kind != "call" and isinstance(each, Tensor))
        return kind if any(self.holds(each) or holds_data(each) for each in tensors) else "call"

    def add(self, func: Any, args: Any, kind: Kind = "call", result: Any = None) -> Entry:
        """Adds an entry for what is not a call of torch's, or was answered in another way."""
        entry = self.begin(func, args, kind)
        self.record(entry, {})
        self.end(entry, args, {}, result)
        return entry

    def begin(self, func: Any, args: Any, kind: Kind = "call") -> Entry:
        """Records the arguments before the call can change them. `record` adds the keywords."""
        casts = torch.is_autocast_enabled(self.device_type)
        autocast = torch.get_autocast_dtype(self.device_type) if casts else None
        self.has_read |= kind in ("size", "value")
        self.has_tested |= name_of(func) == "__bool__" and kind == "value"
        frames = _callers()
        source = next((f"{f.f_code.co_filename}:{f.f_lineno}" for f in frames), "The loop")
        # Frames keep their variables alive, and are needed only to follow a read.
        kept = frames if self.has_read else {}
        entry = Entry(func, kind, torch.is_grad_enabled(), autocast, kept, source)
        entry.has_shape = any(isinstance(each, torch.Size) for each in args)
        self.record(entry, args, writes_in_place(func) and any(map(self.holds, tensors_of(args))))
        entry.positional = len(entry.leaves)
        return entry

    def record(self, entry: Entry, part: Any, writes_the_first: bool = False) -> None:
        leaves, rebuild = flatten(part)
        entry.parts.append(rebuild)
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                leaf = self._recorded(leaf, is_written=writes_the_first and place == 0)
            entry.leaves.append(leaf)

    def end(self, entry: Entry, args: Any, kwargs: Any, result: Any) -> None:
        written = tensors_of(_written(entry.func, args, kwargs))
        if written and not entry.inputs:
            return  # It changes a constant, whose later uses are recorded with its new values.
        self.is_too_long |= len(self.entries) >= MOST_ENTRIES
        if self.is_too_long:
            self.entries.clear()
            return
        given = {_memory_of(t): self._refs[t][0] for t in tensors_of(args) if self.holds(t)}
        entry.writes = [self._refs[tensor][0] for tensor in written if self.holds(tensor)]
        is_random = entry.name.startswith(_RANDOM) or not self._random.isdisjoint(entry.inputs)
        for place, output in enumerate(outputs_of(entry, args, kwargs, result)):
            entry.outputs.append(ref := TensorRef(len(self.entries), place))
            is_unchanged = self.holds(output) and not (written or isinstance(entry.func, nn.Module))
            if isinstance(output, nn.Parameter) or (is_unchanged and entry.name != "grad"):
                continue
            # A `.grad` that is read again has the memory that it had.
            first = self._refs[output][0] if is_unchanged else ref
            self._refs[output] = ref, output.requires_grad
            self._bases[ref] = self.base_of(given.get(_memory_of(output), first))
            if is_random and entry.reason is None:
                self._random.add(ref)
        if entry.kind in ("size", "value"):
            entry.answer = result
        elif isinstance(entry.func, nn.Module) and (numbers := numbers_in(result)):
            entry.answer, entry.frames, self.has_read = numbers, _callers(), True
        self.entries.append(entry)

    def _recorded(self, tensor: Tensor, is_written: bool) -> TensorRef | Constant:
        if self.holds(tensor):
            ref, required_grad = self._refs[tensor]
            # A custom autograd function attaches its gradient after its last operator.
            return ref if required_grad == tensor.requires_grad else UNKNOWN
        if tensor.grad_fn is not None or holds_data(tensor):
            return UNKNOWN
        is_small = tensor.numel() <= _LARGEST_COPIED
        if not tensor.requires_grad and (is_small or is_written or tensor.is_inference()):
            return Constant(tensor.clone(), None)
        return Constant(tensor, torch_private.version_of(tensor))


def set_attributes(values: Mapping[Attribute, Any]) -> None:
    for (module, name), value in values.items():
        vars(module)[name] = value


def switches_of(module: nn.Module) -> frozenset[Hashable]:
    """Gives its hooks, and which of its weights get a gradient. A replay cannot set these again."""
    hooks = (
        (part, key)
        for part in module.modules()
        for table in ("_forward_hooks", "_forward_pre_hooks")
        for key in getattr(part, table)
    )
    weights = module.named_parameters() if torch.is_grad_enabled() else ()
    return frozenset([*hooks, *((name, weight.requires_grad) for name, weight in weights)])


def weights_version(module: nn.Module) -> int:
    return sum(torch_private.version_of(weight) for weight in module.parameters())


def outputs_of(entry: Entry, args: Any, kwargs: Any, result: Any) -> list[Tensor]:
    kept = [vars(module).get(name) for module, name in entry.kept]
    return tensors_of(_written(entry.func, args, kwargs)) or tensors_of((result, kept))


def numbers_in(output: Any) -> list[Any]:
    """Gives the Python numbers that a module returned."""
    return [leaf for leaf in torch_private.tree_leaves(output) if isinstance(leaf, int | float)]


def _written(func: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(func, nn.Module):
        return None
    if writes_in_place(func) or name_of(func) in _CHANGES_ITS_TENSOR or kwargs.get("inplace"):
        return args[:1]
    return kwargs.get("out")


def _callers() -> dict[FrameType, int]:
    found, frame = {}, sys._getframe().f_back
    while frame is not None:
        if not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_LOOP):
            found[frame] = frame.f_lasti
        frame = frame.f_back
    return found


def flatten(value: Any) -> tuple[list[Any], Rebuild]:
    """Unlike torch's pytrees, this opens slices, ranges, mappings and objects with tensors."""
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves)


def tensors_of(value: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(value)[0] if isinstance(leaf, Tensor)]


def other_values(value: Any) -> list[Any]:
    return [leaf for leaf in flatten(value)[0] if not isinstance(leaf, Tensor | None)]


def with_tensors(value: Any, tensors: Iterable[Tensor]) -> Any:
    leaves, rebuild = flatten(value)
    remaining = iter(tensors)
    return rebuild(next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves)


def _flatten(value: Any, leaves: list[Any]) -> Rebuild:
    if isinstance(value, list | tuple | slice | range):
        kind: Any = type(value)
        items = (value.start, value.stop, value.step) if isinstance(value, slice | range) else value
        parts = [_flatten(item, leaves) for item in items]
        if kind in (slice, range) or hasattr(kind, "_fields"):
            return lambda new: kind(*[part(new) for part in parts])
        return lambda new: kind([part(new) for part in parts])
    if isinstance(value, MutableMapping) or _holds_tensors(value):
        fields = {key: _flatten(item, leaves) for key, item in _fields_of(value).items()}
        shell = {} if type(value) is dict else value

        def rebuild(new: Iterator[Any]) -> Any:
            result = copy.copy(shell)
            for key, part in fields.items():
                _fields_of(result)[key] = part(new)
            return result

        return rebuild
    leaves.append(value)
    return next


def _fields_of(value: Any) -> MutableMapping[Any, Any]:
    return value if isinstance(value, MutableMapping) else vars(value)


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Tensor | nn.Module):
        return False
    return any(isinstance(each, Tensor) for each in getattr(value, "__dict__", {}).values())
