"""The table of ownership rules, and the one place that applies them.

A rule is asked about one marked operand and one output at a time. It answers with the output axis
that the operand's examples land on, with a full mark if rows move, or with None if they mix.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from truetune.backend.torch_private import OpOverload
from truetune.gradients.tracing.op_call import Call, Operand, overloads
from truetune.gradients.tracing.taint import Mixed, PerExample, Taint, merge, rows, sole_owner

ACROSS = Mixed("works across examples")
NO_RULE = Mixed("has no ownership rule")


class Marked(NamedTuple):
    """An operand as a rule sees it."""

    name: str
    position: int
    tensor: Tensor
    rows: PerExample
    output: int  # which of the operator's outputs is asked about
    operands: list[Operand]  # all that are marked, this one among them

    def mark_of(self, name: str) -> Taint:
        return next((operand.mark for operand in self.operands if operand.name == name), None)

    @property
    def axis(self) -> int:
        assert self.rows.axis is not None
        return self.rows.axis


Place = Callable[[Call, Marked, Tensor], int | PerExample | None]
AnyPlace = TypeVar("AnyPlace", bound=Place)


@dataclass(frozen=True)
class Rule:
    place: Place
    ignores: tuple[str, ...] = ()  # arguments that the result does not depend on
    places_whole: bool = False  # also asked about operands that one example owns whole
    # It looks at marks, shapes, dtypes and non-tensor arguments, and never at a tensor's values or
    # at any other state. Only then is its answer reused for a like call (see `precedents`).
    cacheable: bool = False


RULES: dict[str, Rule] = {}
TAG_RULES: dict[torch.Tag, Rule] = {}


def rule(
    names: str,
    *,
    tag: torch.Tag | None = None,
    ignores: str = "",
    places_whole: bool = False,
    cacheable: bool = False,
) -> Callable[[AnyPlace], AnyPlace]:
    """Register a rule for the named overloads, and for every other that carries `tag`."""

    def register(place: AnyPlace) -> AnyPlace:
        entry = Rule(place, tuple(ignores.split()), places_whole, cacheable)
        for name in overloads(names):
            if name in RULES:
                raise ValueError(f"{name} has two ownership rules")
            RULES[name] = entry
        if tag is not None:
            TAG_RULES[tag] = entry
        return place

    return register


@cache
def rule_for(op: OpOverload) -> Rule | None:
    tagged = (entry for tag, entry in TAG_RULES.items() if tag in op.tags)
    return RULES.get(str(op)) or next(tagged, None)


def mark_of(call: Call, operands: list[Operand], output: Tensor, index: int = 0) -> Taint:
    """The output's mark. No marked operand is dropped: one that is not placed makes it mixed."""
    entry = rule_for(call.op)
    if entry is not None and entry.ignores:
        operands = [operand for operand in operands if operand.name not in entry.ignores]
    result: Taint = None
    for operand in operands:
        result = merge(result, _placed(entry, call, operands, operand, output, index))
    if isinstance(result, Mixed):
        inherited = [operand.mark for operand in operands if isinstance(operand.mark, Mixed)]
        worst = next(
            (mark for mark in inherited if mark.stale), inherited[0] if inherited else None
        )
        return worst or sole_owner([operand.mark for operand in operands]) or result
    return result


def _placed(
    entry: Rule | None,
    call: Call,
    operands: list[Operand],
    operand: Operand,
    output: Tensor,
    index: int,
) -> Taint:
    mark = operand.mark
    if not isinstance(mark, PerExample):
        return mark
    if mark.axis is None and not (entry and entry.places_whole):
        return mark
    if entry is None:
        return NO_RULE
    marked = Marked(operand.name, operand.position, operand.tensor, mark, index, operands)
    answer = entry.place(call, marked, output)
    if answer is None:
        return mark if mark.axis is None else ACROSS
    if isinstance(answer, int):
        answer = mark if mark.axis in (None, answer) else mark.along(answer)
    if answer.axis is None:  # in its one form, which for nobody's is no mark at all
        return rows(None, answer.owners, answer.selected)
    fits = 0 <= answer.axis < output.ndim and output.shape[answer.axis] == answer.length
    return answer if fits else ACROSS
