"""The entries of a tape that lead to the loss, and where they use what the loop read.

A size that was given back to torch is replaced in a replay by the size found there. Any other
number that could have shaped the loss is guarded: a replay must read the same one, or is refused.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

from truetune.compat.opacus.intercept.data_flow import (
    Axes,
    Use,
    is_comprehension,
    span_at,
    statements_from,
)
from truetune.compat.opacus.intercept.tape import Constant, Entry, Slot, Tape

# For each integer argument in the loop's code, the read that gave it in an earlier batch, or None.
KnownSizes = dict[Hashable, Hashable]
Argument = tuple[Entry, int]


class LossGraph:
    def __init__(self, tape: Tape, examples: int, known: KnownSizes, keeps_rows: bool) -> None:
        """With `keeps_rows`, the model's random input is taken from the tape, not drawn again."""
        self.entries: list[Entry] = []
        # An argument is the product of these axes of a read, or with None the number of examples.
        self.sizes: dict[Argument, tuple[Entry | None, Axes]] = {}
        self.guards: dict[Entry, set[int]] = defaultdict(set)
        self.lack_source: set[Entry] = set()  # reads in code such as that of `python -c`
        self._tape, self._known = tape, known
        needed: set[Slot] = set()
        bases: set[Slot] = set()
        is_discarded = reads_a_gradient = False
        for entry in reversed(tape.entries):
            if entry.kind == "zero_grad":
                is_discarded = is_needed = True
            elif entry.kind == "backward":
                is_needed = reads_a_gradient or not is_discarded
            else:
                is_needed = not needed.isdisjoint(entry.outputs)
                is_needed |= not bases.isdisjoint(map(tape.base_of, entry.writes))
                is_needed |= entry.answer is not None and examples > 1 and self._is_used(entry)
            if is_needed:
                self.entries.insert(0, entry)
                reads_a_gradient |= entry.name == "grad"
                if entry.rows is None or not keeps_rows:
                    needed.update(entry.inputs)
                    bases.update(map(tape.base_of, entry.inputs))
        if examples > 1:
            self._note_sizes(examples)

    @property
    def _backward(self) -> Entry:
        return next(entry for entry in reversed(self.entries) if entry.kind == "backward")

    def _is_used(self, read: Entry) -> bool:
        later = [entry for entry in self.entries if entry.kind not in ("backward", "zero_grad")]
        axes = tuple(range(len(sizes_in(read.answer)))) if read.kind == "size" else (0,)
        if not later or not axes:
            return False
        self._follow_into_attributes(read, axes, later)
        for frame, instruction in read.frames.items():
            if is_comprehension(frame):
                continue
            axes = self._follow(read, axes, frame, instruction, later)
            if not axes or frame in self._backward.frames:
                break
            later = [entry for entry in later if frame not in entry.frames]
        return read in self.guards or any(each is read for each, _ in self.sizes.values())

    def _follow_into_attributes(self, read: Entry, axes: Axes, later: list[Entry]) -> None:
        """The loop may have stored the number on a module before calling it."""
        for entry in later:
            for place, leaf in enumerate(entry.leaves[: entry.attribute_leaves]):
                if read.kind == "size" and type(leaf) is int:
                    if equal := [axis for axis in axes if sizes_in(read.answer)[axis] == leaf]:
                        self.sizes[entry, place] = read, (equal[0],)
                elif type(leaf) is not bool and _may_be_computed(leaf, read):
                    self.guards[read].update(axes)

    def _follow(
        self, read: Entry, axes: Axes, frame: FrameType, instruction: int, later: list[Entry]
    ) -> Axes:
        """Follows the number through one function. Gives the axes that it may return."""
        start = span_at(frame.f_code, instruction)
        calls = {e: span_at(frame.f_code, e.frames[frame]) for e in later if frame in e.frames}
        if not (statements := statements_from(frame.f_code, start)):
            if calls:
                self.guards[read].update(axes)
                self.lack_source.add(read)
            return axes
        at_the_end = self._backward.frames.get(frame)
        backward = None if at_the_end is None else span_at(frame.f_code, at_the_end)
        held: dict[str, set[int]] = defaultdict(set)
        returned: set[int] = set()
        for statement in statements:
            if statement.only_checks(backward):
                continue
            loads = ((node, held[name]) for name, node in statement.loads if name in held)
            uses = [statement.use_of(node, tuple(sorted(own))) for node, own in loads]
            uses += [statement.use_at(start, axes)] if statement is statements[0] else []
            for use in self._with_products_taken(read, uses, calls):
                is_a_test = read.name == "__bool__" and statement is statements[0]
                takers = [
                    e for e, s in calls.items() if s.contains(use.span) or statement.writes_at(s)
                ]
                if is_a_test or statement.branches_on(use):
                    returned.update(use.axes)
                    if takers or any(span.end > use.span.start for span in calls.values()):
                        self.guards[read].update(use.axes)
                elif not self._is_taken(read, use.axes, takers):
                    returned.update(use.axes if statement.returns else ())
                    for name, own in statement.assigned(use):
                        if not self._tape.holds(frame.f_locals.get(name)):
                            held[name].update(own)
        return tuple(sorted(returned))

    def _with_products_taken(self, read: Entry, uses: list[Use], calls: Any) -> list[Use]:
        """Takes both uses in `x.view(batch * length, -1)`, and gives the other uses."""
        for first in uses if read.kind == "size" else ():
            for second in uses:
                axes = (*first.axes, *second.axes)
                if first.span < second.span and len(axes) == 2 and first.multiplies(second):
                    takers = [entry for entry, span in calls.items() if span.contains(first.span)]
                    if self._assign(read, axes, takers):
                        rest = [use for use in uses if use not in (first, second)]
                        return self._with_products_taken(read, rest, calls)
        return uses

    def _is_taken(self, read: Entry, axes: Axes, takers: list[Entry]) -> bool:
        """Whether the number ends in one of these calls, as a size or under a guard."""
        if read.kind == "size":
            axes = tuple(axis for axis in axes if not self._assign(read, (axis,), takers))
        if axes and any(_may_be_computed(leaf, read) for e in takers for leaf in e.leaves):
            self.guards[read].update(axes)
            return True
        return not axes

    def _assign(self, read: Entry, axes: Axes, takers: list[Entry]) -> bool:
        size, origin = (
            math.prod(sizes_in(read.answer)[axis] for axis in axes),
            (_site_of(read), axes),
        )
        equal = [each for each, value in _integers(takers) if value == size]
        free = [each for each in equal if each not in self.sizes]
        if free:  # Where two arguments happen to be equal, earlier batches tell them apart.
            best = min(free, key=lambda each: self._known.get(_key_of(each), origin) != origin)
            self.sizes[best] = read, axes
        return bool(free)

    def _note_sizes(self, examples: int) -> None:
        """A shape may also be kept in an object, as distributions do, and come back from there."""
        reads = [entry for entry in self._tape.entries if entry.kind == "size"]
        was_read = any(examples in sizes_in(read.answer) for read in reads)
        for entry in self.entries if reads else ():
            integers = list(_integers([entry]))
            is_new = not entry.inputs and not any(each in self.sizes for each, _ in integers)
            for argument, value in integers[:1] if was_read and is_new else ():
                if value == examples and self._known.get(_key_of(argument), True):
                    self.sizes[argument] = None, ()
            for argument, _ in integers:
                read, axes = self.sizes.get(argument, (None, None))
                origin = None if axes is None else (read and _site_of(read), axes)
                self._known.setdefault(_key_of(argument), origin)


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
