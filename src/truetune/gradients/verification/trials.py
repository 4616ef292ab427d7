"""Runs the trials that tell whether examples keep apart and the trace matches the reference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.state.snapshot import Snapshot
from truetune.gradients.verification.sketches import (
    Difference,
    GradSketch,
    difference,
    tolerance_for,
)


@dataclass(frozen=True)
class Trial:
    """Collate these examples, then take one forward and backward pass without randomness."""

    examples: tuple[int, ...]
    watched: tuple[int, ...] = ()  # trace it, and report these positions; else a plain pass
    row: int | None = None  # keep this row alone, with the padding that the others gave it


@dataclass(frozen=True)
class TrialResult:
    sketches: Sequence[GradSketch]  # one for each watched position, or one for a plain pass
    outputs: Sequence[Tensor] = ()
    reason: FallbackReason | None = None


@dataclass(frozen=True)
class Findings:
    alone: dict[int, GradSketch] = field(default_factory=dict)
    fallback: FallbackReason | None = None
    trace_error: Difference | None = None  # against the reference, where the trace gave an answer
    influence: str | None = None  # how one example's result moved with the others
    padding: Difference | None = None  # set if padding moves an example's result
    repeatable: bool = True

    @property
    def trace_holds(self) -> bool:
        agrees = self.trace_error is not None and self.trace_error.agrees
        return agrees and self.padding is None and self.influence is None


RunTrial = Callable[[Trial], TrialResult]


def compare_with_reference(run: RunTrial, count: int) -> FallbackReason | Difference:
    """Returns how far the trace of a batch of `count` examples is off, or why it has no answer.

    No taint sees a batch's size or an example's position in it, so only this comparison does.
    """
    few = _spread_through(range(count))
    # No trial is larger than the batch, which may be all that fits in memory.
    orders = dict.fromkeys(order[:count] for order in _trial_orders(count, few))
    return _trace_error(run, few, orders, cache(lambda example: run(Trial((example,))).sketches[0]))


def run_trials(
    run: RunTrial,
    sizes: Sequence[int],
    *,
    fallback: FallbackReason | None,
    summed: bool,
    thorough: bool,
    most: int | None = None,
) -> Findings:
    """Also look for influence between examples and of padding. `sizes` are the unpadded ones.

    `fallback`: why the trace is already known not to hold.
    `summed`: a batch's loss is the plain sum of its examples'; else it may weight them in any way.
    `thorough`: look for influence even where the trace shows that there is none.
    `most`: the most examples that a trial may hold.
    """
    few = _spread_through(sorted(range(len(sizes)), key=sizes.__getitem__))
    first = {example: run(Trial((example,))) for example in few}
    alone = {example: result.sketches[0] for example, result in first.items()}
    orders = [order[:most] for order in _trial_orders(len(sizes), few)]
    findings = _with_trace_error(Findings(alone, fallback), run, alone, orders)
    if findings.trace_holds and not thorough:
        return findings
    if not difference(run(Trial((few[0],))).sketches, [alone[few[0]]]).agrees:
        return replace(findings, repeatable=False)
    few = [example for example in few if alone[example].is_finite] or few  # NaN would hide all.
    group = (*few, few[0])[:most]  # A twin brings out whatever counts equal labels.
    rows = [first[example] for example in few]
    if len({sizes[example] for example in few}) > 1:
        rows = [run(Trial(group, row=row)) for row in range(len(few))]
        padded = {example: result.sketches[0] for example, result in zip(few, rows, strict=True)}
        moved = difference(list(padded.values()), [alone[example] for example in few])
        if not moved.agrees:
            findings = _with_trace_error(replace(findings, padding=moved), run, padded, [group])
    influence = _influence(run(Trial(group)), [*rows, rows[0]][:most], summed)
    return replace(findings, influence=influence)


def _spread_through(examples: Sequence[int]) -> list[int]:
    """Returns the few to run alone: the first, the middle one and the last."""
    return list(dict.fromkeys([examples[0], examples[len(examples) // 2], examples[-1]]))


def _trial_orders(count: int, few: Sequence[int]) -> list[tuple[int, ...]]:
    """Returns two batches that hold some of `few`, at other sizes and positions."""
    pair = (few[-1], few[0])
    return [(*range(1, count), 0), pair if count != 2 else (*pair, few[-1])]


def _with_trace_error(
    findings: Findings,
    run: RunTrial,
    expected: dict[int, GradSketch],
    orders: Iterable[tuple[int, ...]],
) -> Findings:
    if findings.fallback is not None:
        return findings
    outcome = _trace_error(run, list(expected), orders, expected.__getitem__)
    if isinstance(outcome, FallbackReason):
        return replace(findings, fallback=outcome, trace_error=None)
    return replace(findings, trace_error=outcome)


def _trace_error(
    run: RunTrial,
    few: Sequence[int],
    orders: Iterable[tuple[int, ...]],
    expected: Callable[[int], GradSketch],
) -> FallbackReason | Difference:
    """Trace the examples in each of `orders`, and compare those among `few`."""
    found: list[GradSketch] = []
    compared: list[int] = []
    for order in orders:
        present = [example for example in few if example in order]
        result = run(Trial(order, watched=tuple(map(order.index, present))))
        if result.reason is not None:
            return result.reason
        found += result.sketches
        compared += present
    return difference(found, [expected(example) for example in compared])


def _influence(together: TrialResult, rows: list[TrialResult], summed: bool) -> str | None:
    (whole,), parts = together.sketches, [row.sketches[0] for row in rows]
    tolerance = tolerance_for([whole, *parts])
    moved = _largest_move(together.outputs, [row.outputs for row in rows])
    if moved > 10 * tolerance.loss:
        return f"an example's output differs by {moved:.2g}, relative, from what it is alone"
    target = _flat(whole)
    columns = torch.stack([_flat(part) for part in parts], 1)
    if not all(sketch.is_finite for sketch in (whole, *parts)):
        return None
    weights = torch.ones(len(parts), dtype=columns.dtype)
    if not summed:
        weights = torch.linalg.lstsq(columns, target[:, None], driver="gelsd").solution[:, 0]
    scale = max(float(target.norm()), float((columns * weights).norm(dim=0).max()), 1e-30)
    rest = float((target - columns @ weights).norm()) / scale
    if rest > tolerance.gradient:
        return f"a batch's gradient differs by {rest:.2g}, relative, from its examples' own"
    return None


def _flat(sketch: GradSketch) -> Tensor:
    return torch.cat(list(sketch.gradients.values()))


def _largest_move(together: Sequence[Tensor], rows: list[Sequence[Tensor]]) -> float:
    """Looks at the outputs in which an axis of examples can be told from the shapes."""
    moves = [0.0]
    if any(len(row) != len(together) for row in rows):
        return 0.0
    for whole, *parts in zip(together, *rows, strict=True):
        for axis in range(whole.ndim):
            one = (*whole.shape[:axis], 1, *whole.shape[axis + 1 :])
            if whole.shape[axis] == len(parts) and all(part.shape == one for part in parts):
                found, expected = whole.double(), torch.cat(parts, axis).double()
                finite = found.isfinite() & expected.isfinite()
                error = (found - expected)[finite].norm()
                moves.append(float(error / expected[finite].norm().clamp(min=0.1)))
    return max(moves)


def refusal(findings: Findings, before_trials: Snapshot) -> str | None:
    """Says why this model must not be trained privately, with the remedy. None if it may be."""
    if not findings.repeatable:
        for slot, value in before_trials.changes().items():
            holds_values = isinstance(value, float | Tensor | np.ndarray | np.floating)
            if holds_values and slot.is_attribute and before_trials.holds(slot):
                return (
                    f"`{slot.name}` of {slot} changes as the model runs, and the same example then "
                    "gives another gradient. Data kept in this way is neither clipped nor noised, "
                    "so no epsilon would hold. Make it a constant, or compute it from each example "
                    "alone."
                )
    if findings.influence is None:
        return None
    place = findings.fallback or "The model or its loss uses the batch's size or order"
    return (
        f"{place}. Examples influence one another: {findings.influence}. Clipping needs each "
        "example's own gradient, and alone it would learn something else. Compute this from each "
        "example alone."
    )
