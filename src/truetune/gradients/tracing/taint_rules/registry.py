"""Holds the table of taint rules, and the one function that applies them.

A rule is asked about one tainted operand and one output at a time. It answers with the output axis
that the operand's examples land on, with a full taint if rows move, or with None if they mix.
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


class TaintedOperand(NamedTuple):
    """This is an operand as a rule sees it."""

    name: str
    position: int
    tensor: Tensor
    rows: PerExample
    output: int  # which of the operator's outputs is asked about
    operands: list[Operand]  # all that are tainted, this one among them

    def taint_of(self, name: str) -> Taint:
        return next((operand.taint for operand in self.operands if operand.name == name), None)

    @property
    def axis(self) -> int:
        assert self.rows.axis is not None
        return self.rows.axis


Place = Callable[[Call, TaintedOperand, Tensor], int | PerExample | None]
AnyPlace = TypeVar("AnyPlace", bound=Place)


@dataclass(frozen=True)
class Rule:
    place: Place
    ignores: tuple[str, ...] = ()  # arguments that the result does not depend on
    places_whole: bool = False  # also asked about operands that one example owns whole
    # It looks at taints, shapes, dtypes and non-tensor arguments, and never at a tensor's values or
    # at any other state. Only then is its answer reused for a like call (see `RuleCache`).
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


def taint_of(call: Call, operands: list[Operand], output: Tensor, index: int = 0) -> Taint:
    """Returns the output's taint. A tainted operand that no rule places makes it mixed."""
    entry = rule_for(call.op)
    if entry is not None and entry.ignores:
        operands = [operand for operand in operands if operand.name not in entry.ignores]
    result: Taint = None
    for operand in operands:
        result = merge(result, _placed(entry, call, operands, operand, output, index))
    if isinstance(result, Mixed):
        inherited = [operand.taint for operand in operands if isinstance(operand.taint, Mixed)]
        worst = max(inherited, key=lambda taint: taint.stale, default=None)  # else the first
        return worst or sole_owner([operand.taint for operand in operands]) or result
    return result


def _placed(
    entry: Rule | None,
    call: Call,
    operands: list[Operand],
    operand: Operand,
    output: Tensor,
    index: int,
) -> Taint:
    taint = operand.taint
    if not isinstance(taint, PerExample):
        return taint
    if taint.axis is None and not (entry and entry.places_whole):
        return taint
    if entry is None:
        return NO_RULE
    tainted = TaintedOperand(operand.name, operand.position, operand.tensor, taint, index, operands)
    answer = entry.place(call, tainted, output)
    if answer is None:
        return taint if taint.axis is None else ACROSS
    if isinstance(answer, int):
        answer = taint if taint.axis in (None, answer) else taint.along(answer)
    if answer.axis is None:  # in its one form, which for nobody's is no taint at all
        return rows(None, answer.owners, answer.selected)
    fits = 0 <= answer.axis < output.ndim and output.shape[answer.axis] == answer.length
    return answer if fits else ACROSS
