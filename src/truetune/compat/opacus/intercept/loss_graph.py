"""Finds the entries of a tape that lead to the loss, and where they use what the loop read.

A size that was given back to torch is replaced in a replay by the size found there. Any other
number that could have shaped the loss is guarded: a replay must read the same one, or is refused.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import FrameType, ModuleType, NoneType
from typing import Any

import numpy as np
from torch import Tensor, nn

from truetune.compat.opacus.intercept.data_flow import (
    Axes,
    Span,
    Statement,
    Use,
    is_comprehension,
    parameter_of,
    shares_variable,
    span_at,
    statements_around,
    statements_from,
    value_of,
)
from truetune.compat.opacus.intercept.tape import Constant, Entry, Tape, TensorRef, tensors_of

# For each integer argument in the loop's code, the read that gave it in an earlier batch, or None.
KnownSizes = dict[Hashable, Hashable]
Argument = tuple[Entry, int]
Held = dict[str, set[int]]  # the variables that hold a number, and its axes in each

# The tape itself sees a write to a tensor or to a module's attribute.
_KEEPS_NO_NUMBER = (NoneType, int, float, str, ModuleType, Tensor, nn.Module)


class LossGraph:
    def __init__(self, tape: Tape, examples: int, known: KnownSizes, keeps_rows: bool) -> None:
        """With `keeps_rows`, the model's random input is taken from the tape, not drawn again."""
        self.entries: list[Entry] = []
        # An argument is the product of these axes of a read, or with None the number of examples.
        self.sizes: dict[Argument, tuple[Entry | None, Axes]] = {}
        self.guards: dict[Entry, set[int]] = defaultdict(set)
        self.lack_source: set[Entry] = set()  # reads in code such as that of `python -c`
        self._tape, self._known, self.keeps_rows = tape, known, keeps_rows
        self._has_stored_a_size = False
        self._escaped: set[Entry] = set()  # reads whose number may be kept in some object
        needed: set[TensorRef] = set()
        bases: set[TensorRef] = set()
        modules: set[nn.Module] = set()
        is_discarded = reads_a_gradient = False
        for entry in reversed(tape.entries):
            if entry.kind == "zero_grad":
                is_discarded = is_needed = True
            elif entry.kind == "backward":
                is_needed = reads_a_gradient or not is_discarded
            elif entry.attributes:
                is_needed = any(module in modules for module, _ in entry.attributes)
            else:
                is_needed = not needed.isdisjoint(entry.outputs)
                is_needed |= not bases.isdisjoint(map(tape.base_of, entry.writes))
                is_needed |= entry.answer is not None and examples > 1 and self._is_used(entry)
            if is_needed:
                self.entries.insert(0, entry)
                reads_a_gradient |= entry.name == "grad"
                modules.update(entry.func.modules() if isinstance(entry.func, nn.Module) else ())
                if entry.rows is None or not keeps_rows:
                    needed.update(entry.inputs)
                    bases.update(map(tape.base_of, entry.inputs))
        if examples > 1:
            self._record_sizes(examples)

    def draws_again(self) -> bool:
        """Tells if a draw behind the model's random input is also used elsewhere in the loss."""
        waiting = [ref for e in self.entries if e.rows is not None for ref in e.inputs]
        behind: set[Entry] = set()
        while waiting:
            ref = waiting.pop()
            if self._tape.was_drawn(ref) and (entry := self._tape.entries[ref.entry]) not in behind:
                behind.add(entry)
                waiting += entry.inputs
        return not behind.isdisjoint(self.entries)

    @property
    def _backward(self) -> Entry:
        return next(entry for entry in reversed(self.entries) if entry.kind == "backward")

    def _is_used(self, read: Entry) -> bool:
        later = [entry for entry in self.entries if entry.kind not in ("backward", "zero_grad")]
        axes = tuple(range(len(sizes_in(read.answer)))) if read.kind == "size" else (0,)
        may_choose = read.kind == "value" and any(e.kind == "backward" for e in self.entries)
        if not axes or not (later or may_choose):
            return False
        settings, all_axes = [entry for entry in later if entry.attributes], axes
        later = [entry for entry in later if not entry.attributes]
        for frame, instruction in read.frames.items():
            if is_comprehension(frame):
                continue
            axes = self._follow(read, axes, frame, instruction, later)
            if not axes or frame in self._backward.frames:
                break
            later = [entry for entry in later if frame not in entry.frames]
        if read in self._escaped:
            self._follow_into_attributes(read, all_axes, settings)
        return read in self.guards or any(each is read for each, _ in self.sizes.values())

    def _follow_into_attributes(self, read: Entry, axes: Axes, settings: list[Entry]) -> None:
        """The loop may have stored the number on a module before calling it."""
        for entry in settings:
            for place, leaf in enumerate(entry.leaves):
                if read.kind == "size" and type(leaf) is int:
                    if equal := [axis for axis in axes if sizes_in(read.answer)[axis] == leaf]:
                        self.sizes[entry, place] = read, (equal[0],)
                elif type(leaf) is not bool and _may_be_computed(leaf, read):
                    self.guards[read].update(axes)

    def _follow(
        self, read: Entry, axes: Axes, frame: FrameType, instruction: int, later: list[Entry]
    ) -> Axes:
        """Follows the number from where it enters a function. Gives the axes that it may return."""
        start, calls = span_at(frame.f_code, instruction), _calls_in(frame, later)
        if not (statements := statements_from(frame.f_code, start, calls.values())):
            self._escaped.add(read)
            if calls:
                self.guards[read].update(axes)
                self.lack_source.add(read)
            return axes
        held: Held = {}
        first = statements[0].use_at(start, axes)
        returned = self._walk(read, frame, statements, calls, held, first)
        for other in dict.fromkeys(each for entry in later for each in entry.frames if held):
            # A lambda that comes after the read is part of a statement that was just followed.
            is_part = other.f_code.co_name == "<lambda>" and other.f_code in frame.f_code.co_consts
            is_part &= other.f_code.co_firstlineno >= start.start[0]
            if other is frame or is_part or is_comprehension(other):
                continue
            if seen := {k: set(v) for k, v in held.items() if shares_variable(k, frame, other)}:
                self._enter(read, other, seen, later)
        return returned

    def _enter(self, read: Entry, frame: FrameType, held: Held, later: list[Entry]) -> Axes | None:
        """Follows variables through a whole function. Gives None if it has no source."""
        calls = _calls_in(frame, later)
        statements = statements_around(frame.f_code, next(iter(calls.values())))
        return self._walk(read, frame, statements, calls, held, None) if statements else None

    def _walk(
        self,
        read: Entry,
        frame: FrameType,
        statements: list[Statement],
        calls: dict[Entry, Span],
        held: Held,
        first: Use | None,
    ) -> Axes:
        """Adds to `held` the variables that the number reaches."""
        backward, seen = self._last_backward_in(frame), set()
        returned: set[int] = set()
        for number, statement in enumerate(statements):
            if statement.only_checks(backward):
                continue
            loads = ((node, held[name]) for name, node in statement.loads if name in held)
            uses = [statement.use_of(node, tuple(sorted(own))) for node, own in loads]
            uses = [use for use in uses if use not in seen]
            seen.update(uses)
            uses += [first] if first and not number else []
            for use in self._consume_products(read, uses, calls):
                is_a_test = read.name == "__bool__" and first is not None and not number
                consumers = [
                    e for e, s in calls.items() if s.contains(use.span) or statement.writes_at(s)
                ]
                is_a_branch = is_a_test or statement.branches_on(use)
                may_choose = read.kind == "value" and (is_a_branch or statement.indexes_with(use))
                if may_choose and self._chooses_the_loss(frame, statement):
                    self.guards[read].update(use.axes)
                if is_a_branch:
                    returned.update(use.axes)
                    if consumers or any(span.end > use.span.start for span in calls.values()):
                        self.guards[read].update(use.axes)
                    continue
                use, consumers = self._through_helpers(read, frame, use, consumers)
                if not self._is_consumed(read, use, consumers):
                    returned.update(use.axes if statement.returns else ())
                    is_last = calls and all(span.end < use.span.start for span in calls.values())
                    if statement.may_store and not is_last:
                        self._escaped.add(read)
                    for name, own in statement.assigned(use):
                        if not self._is_tensor(frame, name, statements[number + 1 :]):
                            held.setdefault(name, set()).update(own)
                            owner = value_of(name.rpartition(".")[0], frame)
                            self._record_stored(read, own, owner, calls)
                    for name in statement.objects_given - {"self"}:
                        if not isinstance(value_of(name, frame), _KEEPS_NO_NUMBER):
                            held.setdefault(name, set()).update(use.axes)
        return tuple(sorted(returned))

    def _chooses_the_loss(self, frame: FrameType, statement: Statement) -> bool:
        """Tells whether a branch may pick one of several finished losses, with no further call."""
        backward = self._backward.frames.get(frame)
        if backward is not None and statement.span.start > span_at(frame.f_code, backward).end:
            return False
        values = tensors_of([frame.f_locals.get(name) for name in statement.results])
        return any(self._tape.holds(each) and each.requires_grad for each in values)

    def _record_stored(self, read: Entry, axes: Axes, owner: Any, calls: Iterable[Entry]) -> None:
        """Records a number stored on `owner`. Only on the model does the tape see that."""
        self._has_stored_a_size |= owner is not None and read.kind == "size"
        if not isinstance(owner, nn.Module):
            return
        for entry in calls:
            if entry.runs_another_module and owner in entry.func.modules():  # type: ignore[attr-defined]
                self.guards[read].update(axes)

    def _last_backward_in(self, frame: FrameType) -> Span | None:
        """Gives None if a loop repeats it, since skipping one of those would skip only a term."""
        if (instruction := self._backward.frames.get(frame)) is None:
            return None
        lines = [entry.source for entry in self._tape.entries if entry.kind == "backward"]
        return None if lines[-1] in lines[:-1] else span_at(frame.f_code, instruction)

    def _is_tensor(self, frame: FrameType, name: str, rest: list[Statement]) -> bool:
        """`loss` in `loss, accuracy = helper()` is one. Only a variable's last value is seen."""
        value: Any = frame.f_locals.get(name)
        if not self._tape.holds(value):
            return False
        return value.requires_grad or not any(each.assigns(name) for each in rest)

    def _through_helpers(
        self, read: Entry, frame: FrameType, use: Use, consumers: list[Entry]
    ) -> tuple[Use, list[Entry]]:
        """Follows an argument into a Python function. Gives its result, and the calls outside."""
        if (passed := use.passed_to()) is None:
            return use, consumers
        call, argument = passed
        inside = [e for e, span in _calls_in(frame, consumers).items() if span.end == call.end]
        helpers = {_called_by(frame, entry) for entry in inside}
        returned: set[int] = set()
        for helper in helpers:
            if helper is None or (name := parameter_of(helper, argument)) is None:
                return use, consumers
            # Frameworks branch on the dict that holds a loss and a metric.
            if not isinstance(helper.f_locals.get(name), int | float | tuple):
                return use, consumers
            if (axes := self._enter(read, helper, {name: set(use.axes)}, inside)) is None:
                return use, consumers
            returned.update(axes)
        if not helpers:
            return use, consumers
        return Use(call, tuple(sorted(returned))), [e for e in consumers if e not in inside]

    def _consume_products(self, read: Entry, uses: list[Use], calls: Any) -> list[Use]:
        """Takes both uses in `x.view(batch * length, -1)`, and gives the other uses."""
        if read.kind != "size":
            return uses
        for first, second in itertools.product(uses, repeat=2):
            axes = (*first.axes, *second.axes)
            if first.span < second.span and len(axes) == 2 and first.multiplies(second):
                consumers = [entry for entry, span in calls.items() if span.contains(first.span)]
                if self._assign(read, axes, consumers, None):
                    rest = [use for use in uses if use not in (first, second)]
                    return self._consume_products(read, rest, calls)
        return uses

    def _is_consumed(self, read: Entry, use: Use, consumers: list[Entry]) -> bool:
        """Tells if the number ends in one of these calls, as a size or under a guard."""
        axes = use.axes
        if read.kind == "size":
            after = use.values_after() if len(axes) == 1 else None
            axes = tuple(axis for axis in axes if not self._assign(read, (axis,), consumers, after))
        # A criterion may keep the number as a setting.
        may_hold_it = any(entry.runs_another_module for entry in consumers)
        may_hold_it |= any(_may_be_computed(leaf, read) for e in consumers for leaf in e.leaves)
        if axes and may_hold_it:
            self.guards[read].update(axes)
            return True
        return not axes

    def _assign(self, read: Entry, axes: Axes, consumers: list[Entry], after: int | None) -> bool:
        """`after` is how many values follow the size in the source of the call."""
        size = math.prod(sizes_in(read.answer)[axis] for axis in axes)
        equal = (each for each, value in _integers(consumers) if value == size)
        free = {each: _key_of(each) for each in equal if each not in self.sizes}
        origin = _site_of(read), axes

        def mismatch(argument: Argument) -> tuple[bool, bool]:
            """Where two arguments happen to be equal, earlier batches or the source decide."""
            entry, place = argument
            was_another = self._known.get(free[argument], origin) != origin
            return was_another, entry.positional - place - 1 != after

        if free:  # A loop may repeat the call.
            best = free[min(free, key=mismatch)]
            self.sizes.update({each: (read, axes) for each, key in free.items() if key == best})
        return bool(free)

    def _record_sizes(self, examples: int) -> None:
        """A shape may also be kept in an object, as distributions do, and come back from there."""
        reads = [entry for entry in self._tape.entries if entry.kind == "size"]
        if not reads:
            return
        was_read = any(examples in sizes_in(read.answer) for read in reads)
        for entry in self.entries:
            integers = list(_integers([entry]))
            is_new = not entry.inputs and not any(each in self.sizes for each, _ in integers)
            is_new &= was_read and (entry.has_shape or self._has_stored_a_size)
            if is_new and integers:
                argument, value = integers[0]
                if value == examples and self._known.get(_key_of(argument), True):
                    self.sizes[argument] = None, ()
            for argument, _ in integers:
                read, axes = self.sizes.get(argument, (None, None))
                origin = None if axes is None else (read and _site_of(read), axes)
                self._known.setdefault(_key_of(argument), origin)


def _calls_in(frame: FrameType, entries: list[Entry]) -> dict[Entry, Span]:
    return {e: span_at(frame.f_code, e.frames[frame]) for e in entries if frame in e.frames}


def _called_by(frame: FrameType, entry: Entry) -> FrameType | None:
    """Gives the function that `frame` called on the way to `entry`, unless it is torch's own."""
    frames = list(entry.frames)
    inner = [each for each in frames[: frames.index(frame)] if not is_comprehension(each)]
    is_ours = inner and not inner[-1].f_globals.get("__name__", "").startswith("torch.")
    return inner[-1] if is_ours else None


def sizes_in(answer: Any) -> Sequence[int]:
    return answer if isinstance(answer, tuple) else (answer,)


def _integers(entries: list[Entry]) -> Iterator[tuple[Argument, int]]:
    for entry in entries:
        for place, leaf in enumerate(entry.leaves):
            if type(leaf) is int:
                yield (entry, place), leaf


def _may_be_computed(leaf: Any, read: Entry) -> bool:
    """Frameworks divide each loss by 1, which must not look like a use of what was logged."""
    if type(leaf) is int and leaf == 1:
        return type(read.answer) is int and read.answer == 1
    return isinstance(leaf, int | float | complex | np.ndarray | np.generic | Constant)


def _site_of(entry: Entry) -> Hashable:
    return tuple((frame.f_code, span_at(frame.f_code, at)) for frame, at in entry.frames.items())


def _key_of(argument: Argument) -> Hashable:
    entry, place = argument
    return _site_of(entry), entry.name, place
