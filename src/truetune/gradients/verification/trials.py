"""The trials that tell whether examples keep apart, and what follows from them.

`verification_trials` is a generator: it yields each trial and is sent its result.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.verification.compare import (
    Difference,
    difference,
    spread_through,
    tolerance_for,
    trial_orders,
)
from truetune.gradients.verification.sketches import GradSketch


@dataclass(frozen=True)
class Trial:
    """Collate these examples, then take one forward and backward pass without randomness."""

    examples: tuple[int, ...]
    watched: tuple[int, ...] = ()  # trace it, and report these positions; else a plain pass
    row: int | None = None  # keep this row alone, with the padding that the others gave it


@dataclass(frozen=True)
class TrialResult:
    samples: Sequence[GradSketch]  # one for each watched position, or one for a plain pass
    outputs: Sequence[Tensor] = ()
    cause: FallbackReason | None = None


@dataclass(frozen=True)
class Findings:
    alone: dict[int, GradSketch] = field(default_factory=dict)
    unproved: FallbackReason | None = None
    trace_error: Difference | None = None  # against the loop, where the trace gave an answer
    influence: str | None = None  # how one example's result moved with the others
    padding: Difference | None = None  # set if padding moves an example's result
    repeatable: bool = True

    @property
    def trace_holds(self) -> bool:
        agrees = self.trace_error is not None and self.trace_error.agrees
        return agrees and self.padding is None and self.influence is None


Inquiry = Generator[Trial, TrialResult, Findings]


def verification_trials(
    sizes: Sequence[int],
    *,
    unproved: FallbackReason | None,
    summed: bool,
    thorough: bool,
    most: int | None = None,
) -> Inquiry:
    """Look into a batch of examples with these unpadded `sizes`.

    `summed`: a batch's loss is the plain sum of its examples'; else it may weight them in any way.
    `thorough`: look for influence even where the trace shows that there is none.
    `most`: the most examples that a trial may hold.
    """
    few = spread_through(sorted(range(len(sizes)), key=sizes.__getitem__))
    first = yield from _each(Trial((example,)) for example in few)
    alone = {example: seen.samples[0] for example, seen in zip(few, first, strict=True)}
    findings = Findings(alone, unproved)
    if unproved is None:
        findings = yield from _trace_against(
            findings, alone, [order[:most] for order in trial_orders(len(sizes), few)]
        )
    if findings.trace_holds and not thorough:
        return findings
    again = yield Trial((few[0],))
    if not difference(again.samples, [alone[few[0]]]).agrees:
        return replace(findings, repeatable=False)
    if finite := [example for example in few if alone[example].is_finite]:  # NaN would hide all
        first = [first[few.index(example)] for example in finite]
        few, alone = finite, {example: alone[example] for example in finite}
    group = (*few, few[0])[:most]  # a twin brings out whatever counts equal labels
    rows = first
    if len({sizes[example] for example in few}) > 1:
        rows = yield from _each(Trial(group, row=row) for row in range(len(few)))
        padded = {example: seen.samples[0] for example, seen in zip(few, rows, strict=True)}
        moved = difference(list(padded.values()), list(alone.values()))
        if not moved.agrees:
            findings = replace(findings, padding=moved)
            if findings.unproved is None:
                findings = yield from _trace_against(findings, padded, [group])
    together = yield Trial(group)
    return replace(findings, influence=_influence(together, [*rows, rows[0]][:most], summed))


def run_trials(inquiry: Inquiry, run: Callable[[Trial], TrialResult]) -> Findings:
    trial = next(inquiry)
    while True:
        seen = run(trial)
        try:
            trial = inquiry.send(seen)
        except StopIteration as end:
            return end.value


def _each(trials: Generator[Trial, None, None]) -> Generator[Trial, TrialResult, list[TrialResult]]:
    results = []
    for trial in trials:
        results.append((yield trial))
    return results


def _trace_against(
    findings: Findings, expected: dict[int, GradSketch], orders: Sequence[tuple[int, ...]]
) -> Inquiry:
    found: list[GradSketch] = []
    wanted: list[GradSketch] = []
    for order in orders:
        present = [example for example in expected if example in order]
        seen = yield Trial(order, watched=tuple(map(order.index, present)))
        if seen.cause is not None:
            return replace(findings, unproved=seen.cause, trace_error=None)
        found += seen.samples
        wanted += [expected[example] for example in present]
    return replace(findings, trace_error=difference(found, wanted))


def _influence(together: TrialResult, rows: list[TrialResult], summed: bool) -> str | None:
    (whole,), parts = together.samples, [row.samples[0] for row in rows]
    tolerance = tolerance_for([whole, *parts])
    moved = _largest_move(together.outputs, [row.outputs for row in rows])
    if moved > 10 * tolerance.loss:
        return f"an example's output differs by {moved:.2g}, relative, from what it is alone"
    target = _flat(whole)
    columns = torch.stack([_flat(part) for part in parts], 1)
    if not all(sample.is_finite for sample in (whole, *parts)):
        return None
    weights = torch.ones(len(parts), dtype=columns.dtype)
    if not summed:
        weights = torch.linalg.lstsq(columns, target[:, None], driver="gelsd").solution[:, 0]
    scale = max(float(target.norm()), float((columns * weights).norm(dim=0).max()), 1e-30)
    rest = float((target - columns @ weights).norm()) / scale
    if rest > tolerance.gradient:
        return f"a batch's gradient differs by {rest:.2g}, relative, from its examples' own"
    return None


def _flat(sample: GradSketch) -> Tensor:
    return torch.cat(list(sample.sketches.values()))


def _largest_move(together: Sequence[Tensor], rows: list[Sequence[Tensor]]) -> float:
    """Over the outputs in which an axis of examples can be told from the shapes."""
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
