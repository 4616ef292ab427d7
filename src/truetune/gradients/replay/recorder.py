"""Records the operators that reach the device in one traced pass.

A tensor is known by its storage and by how it lies in it. So the recorder keeps no tensor of the
pass alive, and a chain of views becomes one `as_strided`. A replay runs the same kernels on the
same layouts, and gives the trace's result to the bit.

The recorder never raises. It notes why the pass cannot be replayed, and lets it finish.
"""

import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from truetune.backend import torch_private
from truetune.backend.precision import full_precision
from truetune.backend.views import View, has_strides, storage_of
from truetune.gradients.factored.forms import Dense, Lookup, Outer, Stacked
from truetune.gradients.opaque import RECORDER
from truetune.gradients.replay.generators import Generators
from truetune.gradients.replay.graph import Graph, Node, Value
from truetune.gradients.tracing.op_call import Call
from truetune.gradients.tracing.taint_rules.registry import rule_for

aten = torch.ops.aten
T = TypeVar("T")
Layout = tuple[View, torch.dtype]
Executed = dict[int, tuple[CodeType, dict[str, Any]]]  # each function's code and globals

_ATTRIBUTE = "_truetune_recorded"
_CHANGE_A_STORAGE = (aten.set_, aten.resize_, aten.resize_as_)


class ReadDiffers(Exception):
    """A value that the recorded pass read into Python is another one now."""


class _NotReplayable(Exception):
    """The message completes 'the pass ...'."""


@dataclass
class _Storage:
    stamp: object  # of the recorder that met it
    first: Value | None  # None if it is the model's, and so the same tensor in every replay
    is_constant: bool  # its values follow from the shapes alone
    views: dict[Layout, Value] = field(default_factory=dict)


class Recorder(torch_private.BottomMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        inputs: Sequence[Any],
        guarded_storages: Container[int],
        devices: Iterable[torch.device],
    ) -> None:
        """A replay gets new `inputs`. Any other tensor from before the pass must be guarded."""
        super().__init__()
        self.graph = Graph()
        self.executed: Executed = {}
        self.problem: str | None = None
        self.has_reads = False
        self._guarded, self._is_paused = guarded_storages, False
        self._is_reduced = torch_private.has_reduced_matmul_precision()
        self._stamp = object()
        self._objects: Any = WeakIdKeyDictionary()
        self.graph.inputs = [self._new(each, False) or self.graph.value() for each in inputs]
        self._generators = Generators(self.graph, devices)

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = RECORDER.set(self)
        sys.settrace(self._on_python)
        try:
            with self:
                yield
        finally:
            sys.settrace(None)
            RECORDER.reset(token)
        self._before_draws()
        if self._generators.others_were_used():
            self.problem = "draws random numbers from Python or NumPy"

    def _before_draws(self) -> None:
        if self.problem is None and not self._generators.follow():
            self.problem = "seeds torch's generator, or draws from it unseen"

    def _on_python(self, frame: FrameType, event: str, _: object) -> None:
        if not self._is_paused:
            self.executed[id(frame.f_code)] = frame.f_code, frame.f_globals

    def note_read(self, tensors: Sequence[Tensor], shares_memory: bool) -> None:
        if self.problem is None and not self._is_paused:
            with self._writing():
                if shares_memory or not all(self._storage(each).is_constant for each in tensors):
                    raise _NotReplayable("reads a tensor's values into Python")

    def call(self, function: Callable[..., T], args: Sequence[Any], again: Callable[..., T]) -> T:
        if self.problem is not None or self._is_paused:
            return function(*args)
        node = Node("", [], has_effects=True)
        with self._writing():
            self._before_draws()
            node.source = self._source_of(again, args, {}, node.reads)
        self._is_paused = True
        try:
            result = function(*args)
        except BaseException:
            self.problem = "catches an error"
            raise
        finally:
            self._is_paused = False
        with self._writing():
            self._add(node, result, is_constant=False)
            self._generators.note_draws()
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.problem is not None or self._is_paused:
            return op(*args, **kwargs)
        self._is_paused = True
        sys.settrace(None)  # It would double the time that the recorder takes.
        try:
            if types or not isinstance(op, torch_private.OpOverload):
                self.problem = f"calls {op} on a tensor subclass or on code"
                return op(*args, **kwargs)
            with torch_private.without_function_modes():
                return self._on_operator(Call(op, args, kwargs))
        except BaseException:
            self.problem = "catches an error"
            raise
        finally:
            self._is_paused = False
            sys.settrace(self._on_python)

    def _on_operator(self, call: Call) -> Any:
        written = _written_views(call)
        if is_random := torch.Tag.nondeterministic_seeded in call.op.tags:
            self._before_draws()
        result = call.run()
        try:
            if call.op is aten.lift_fresh.default:  # It was made from Python's numbers.
                node = Node(f"{self.graph.constant(result.clone())}.clone()", [])
                self._add(node, result, is_constant=True)
            elif call.op.overloadpacket in _CHANGE_A_STORAGE:
                raise _NotReplayable(f"calls {call.op}")
            elif call.op.namespace != "profiler" and not self._is_view(call, result):
                if written != _written_views(call):
                    raise _NotReplayable(f"lets {call.op} resize a tensor")
                self._add_operator(call, result, is_random)
            if is_random:
                self._generators.note_draws()
        except _NotReplayable as problem:
            self.problem = str(problem)
        return result

    def _is_view(self, call: Call, result: Any) -> bool:
        if not call.info.is_view:
            return False
        viewed, views = self._storage(call.args[0]), _each(result)
        return all(has_strides(each) and self._known(each) is viewed for each in views)

    def _add_operator(self, call: Call, result: Any, is_random: bool) -> None:
        info, node = call.info, Node("", [])
        read = [tensor for name, _, tensor in call.tensors if name not in info.unread]
        is_constant = not is_random and all(self._storage(each).is_constant for each in read)
        if call.get("generator") is not None or call.op.namespace.endswith("c10d"):
            raise _NotReplayable(f"calls {call.op} with a generator or a process group")
        if not all(self._storage(each).is_constant for each in _deciding_the_shape(call)):
            raise _NotReplayable(f"lets values decide the shape that {call.op} gives")
        node.source = self._source_of(self._kernel(call), call.args, call.kwargs, node.reads)
        for _, tensor in call.written():
            if (storage := self._storage(tensor)).first is None:
                raise _NotReplayable("writes to the model")
            storage.is_constant &= is_constant
            node.writes = [*node.writes, storage.first]
        if node.writes or any(isinstance(each, Tensor) for each in _each(result)):
            node.has_effects = is_random  # Without it, later draws would be other numbers.
            self._add(node, result, is_constant and not info.allocates)
        elif result is None or (info.reveals_values and not is_constant):
            self.has_reads |= result is not None
            expect, recorded = map(self.graph.constant, (_expect, result))
            node.source = f"{expect}({recorded}, {node.source})"
            node.has_effects = True
            self.graph.nodes.append(node)

    def _kernel(self, call: Call) -> Callable[..., Any]:
        if torch_private.has_reduced_matmul_precision() == self._is_reduced:
            return call.info.entry_point
        if not self._is_reduced:
            raise _NotReplayable("turns TF32 on")
        return _in_full_precision(call.info.entry_point)

    def _add(self, node: Node, result: Any, is_constant: bool) -> None:
        node.unpacks = isinstance(result, tuple | list)
        node.results = [self._new(r, is_constant) for r in _each(result)]
        self.graph.nodes.append(node)

    def _new(self, result: Any, is_constant: bool) -> Value | None:
        """Returns a name for a new storage or object, or else None."""
        if result is None or isinstance(result, int | float):
            return None
        if isinstance(result, tuple | list):
            raise _NotReplayable("calls an operator that returns lists within lists")
        if not isinstance(result, Tensor):
            self._objects[result] = value = self.graph.value()
            return value
        layout = _layout(result)
        if known := self._known(result):
            known.is_constant &= is_constant
            return None
        value = self.graph.value()
        storage = _Storage(self._stamp, value, is_constant, {layout: value})
        setattr(result.untyped_storage(), _ATTRIBUTE, storage)
        return value

    def _known(self, tensor: Tensor) -> _Storage | None:
        found = getattr(storage_of(tensor), _ATTRIBUTE, None)
        return found if found is not None and found.stamp is self._stamp else None

    def _storage(self, tensor: Tensor) -> _Storage:
        if (found := self._known(tensor)) is None:
            # It could hold this batch's data, which a replay would then take for a constant.
            if id(storage_of(tensor)) not in self._guarded:
                raise _NotReplayable("uses a tensor that is neither its own nor the model's")
            found = _Storage(self._stamp, None, is_constant=False)
            setattr(storage_of(tensor), _ATTRIBUTE, found)
        return found

    def _source_of(
        self, function: Any, args: Sequence[Any], kwargs: Any, reads: list[Value]
    ) -> str:
        spelled = [self._spell(each, reads) for each in args]
        spelled += [f"{name}={self._spell(each, reads)}" for name, each in kwargs.items()]
        return f"{self.graph.constant(function)}({', '.join(spelled)})"

    def _spell(self, argument: Any, reads: list[Value]) -> str:
        if isinstance(argument, Tensor):
            if self._storage(argument).first is None:
                return self.graph.constant(argument.detach())
            reads.append(self._view(argument))
        elif isinstance(argument, Dense | Outer | Lookup | Stacked):
            return self._source_of(type(argument), list(vars(argument).values()), {}, reads)
        elif type(argument) in (list, tuple) and not all(type(each) is int for each in argument):
            return f"({''.join(f'{self._spell(each, reads)}, ' for each in argument)})"
        elif type(argument).__weakrefoffset__ and argument in self._objects:
            reads.append(self._objects[argument])
        else:
            return self.graph.constant(argument)
        return reads[-1].name

    def _view(self, tensor: Tensor) -> Value:
        storage, layout = self._storage(tensor), _layout(tensor)
        assert storage.first is not None
        if layout not in storage.views:
            (view, dtype), (_, first_dtype) = layout, next(iter(storage.views))
            how = (Tensor.as_strided, view[:3]) if dtype == first_dtype else (_recast, layout)
            arguments = ", ".join([storage.first.name, *map(self.graph.constant, how[1])])
            storage.views[layout] = value = self.graph.value(storage.first)
            source = f"{self.graph.constant(how[0])}({arguments})"
            self.graph.nodes.append(Node(source, [storage.first], [value]))
        return storage.views[layout]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Neither the trace nor the recorder sees what the recorder does in here."""
        self._is_paused = True
        try:
            with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
                yield
        except _NotReplayable as problem:
            self.problem = str(problem)
        finally:
            self._is_paused = False


def _each(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def _layout(tensor: Tensor) -> Layout:
    if not has_strides(tensor) or tensor.is_complex() or tensor.is_neg() or tensor.is_quantized:
        raise _NotReplayable("uses a sparse, nested, complex or quantised tensor")
    return View.of(tensor), tensor.dtype


def _written_views(call: Call) -> list[View]:
    return [View.of(tensor) for _, tensor in call.written() if has_strides(tensor)]


def _deciding_the_shape(call: Call) -> list[Tensor]:
    tensors = [tensor for _, _, tensor in call.tensors]
    if call.op is aten.index.Tensor:
        return [each for each in tensors[1:] if each.dtype in (torch.bool, torch.uint8)]
    if torch.Tag.dynamic_output_shape in call.op.tags:
        return tensors
    # The tag is often missing, as on packed sequences, so integers are suspect without a rule.
    if call.info.is_composite or rule_for(call.op):  # Only the engine's calls come undecomposed.
        return []
    read = (tensor for name, _, tensor in call.tensors if name not in call.info.unread)
    return [each for each in read if each.dtype in (torch.int32, torch.int64)]


def _expect(recorded: object, found: object) -> None:
    if found != recorded:
        raise ReadDiffers


def _recast(tensor: Tensor, view: View, dtype: torch.dtype) -> Tensor:
    empty = tensor.new_empty(0, dtype=dtype)
    return empty.set_(tensor.untyped_storage(), view.offset, view.shape, view.strides)


def _in_full_precision(kernel: Callable[..., T]) -> Callable[..., T]:
    def run(*args: Any, **kwargs: Any) -> T:
        with full_precision(torch.device("cpu")):  # A replay has autocast off on every device.
            return kernel(*args, **kwargs)

    return run
