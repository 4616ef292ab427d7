"""Builds the report of `check`, with the faults that raise no error but spoil the training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor, nn

from truetune.console import listed
from truetune.data.example import IGNORE_INDEX
from truetune.gradients.verification.sketches import GradSketch
from truetune.gradients.verification.trials import Findings


@dataclass(frozen=True, repr=False)
class Report:
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    method: Literal["trace", "loop"] | None = None  # None: the set-up cannot run privately
    reason: str | None = None  # why the reference is used
    examples_mix: bool | None = None  # None: could not be told
    errors: dict[str, float] = field(default_factory=dict)  # relative, against the reference

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        count = len(self.problems)
        lines = ["ok" if self.ok else f"NOT OK: {count} problem{'s' if count > 1 else ''}"]
        if self.method is not None:
            mixing = {True: "yes", False: "no", None: "could not be told"}[self.examples_mix]
            lines.append(f"  method: {self.method}" + (f" ({self.reason})" if self.reason else ""))
            lines.append(f"  one example influences another: {mixing}")
        if self.errors:
            width = max(map(len, self.errors))
            lines.append("  relative error against one example at a time:")
            lines += [f"    {name:<{width}}  {error:.1e}" for name, error in self.errors.items()]
        lines += [f"  note: {note}" for note in self.notes]
        lines += [f"  problem: {problem}" for problem in self.problems]
        return "\n".join(lines)


def report_of(model: nn.Module, findings: Findings, refused: str | None) -> Report:
    """Reports everything but padding and targets, which depend on who collates."""
    sketches, error = list(findings.alone.values()), findings.trace_error
    problems = [refused] if refused else []
    reached = frozenset().union(*(sketch.reached for sketch in sketches))
    missed, notes = [name for name in sketches[0].gradients if name not in reached], []
    if missed:
        notes.append(
            f"No gradient reached {listed(missed)}. If no example uses them, only noise and weight "
            "decay will change them: freeze them."
        )
    reason = str(findings.fallback) if findings.fallback else None
    if not findings.repeatable and not refused:
        reason = reason or "the trace cannot be compared with the loop"
        notes.append(
            "The same example gave two different gradients, so nothing could be compared. Turn off "
            "randomness that does not come from torch, and check again."
        )
    elif error is not None and not error.agrees:
        reason = f"an example gets another result in a batch than alone: {error}"
        if not refused:
            problems.append(
                f"The trace disagrees with the loop: {error}. The loop will be used, which is "
                "right but slow. This is a fault in truetune: please report it."
            )
    problems += [*adapter_problems(model), *_weight_problems(missed, len(sketches[0].gradients))]
    return Report(
        problems=tuple(problems),
        notes=tuple(notes),
        method="loop" if reason else "trace",
        reason=reason,
        examples_mix=findings.influence is not None if findings.repeatable else None,
        errors=error.parameters if error and findings.repeatable else {},
    )


def adapter_problems(model: nn.Module) -> Iterator[str]:
    """Checks peft's adapters. It tells them by their attributes, so other models need no peft."""
    frozen = [
        f"{path}.{name}"
        for path, layer in model.named_modules()
        if hasattr(layer, "lora_B") and hasattr(layer, "active_adapters")
        for name, weight in layer.named_parameters()
        if name.startswith(("lora_B.", "lora_embedding_B."))
        and name.split(".")[1] in getattr(layer, "active_adapters")  # noqa: B009
        and not weight.requires_grad
    ]
    if frozen:
        yield (
            f"The adapter weights {listed(frozen)} are frozen, so they will never change. "
            "Set requires_grad, or load the adapter with is_trainable=True."
        )
    adapted = [f".{path}" for path, layer in model.named_modules() if hasattr(layer, "base_layer")]
    for config in getattr(model, "peft_config", {}).values():
        targets = getattr(config, "target_modules", None)
        if targets is None or isinstance(targets, str):
            continue
        for target in sorted(targets):
            if not any(path.endswith(f".{target}") for path in adapted):
                yield f'The adapter target "{target}" matches no layer. Correct it, or remove it.'


def _weight_problems(missed: Sequence[str], trained: int) -> Iterator[str]:
    """`missed` names those of the `trained` weights that no example's backward pass came to."""
    if len(missed) == trained:
        yield "No weight gets a gradient. Look for detach() or no_grad between model and loss."
        return
    # An expert that these few examples were not routed to will have its turn.
    idle = [name for name in missed if ".lora_" in f".{name}" and "expert" not in name]
    if idle:
        yield (
            f"The adapter weights {listed(idle)} get no gradient, so they will never change. Their "
            "layer is not called, or reentrant checkpointing cuts it off: use use_reentrant=False."
        )


def target_problems(
    batch: Mapping[str, Tensor], losses: Tensor, alone: Mapping[int, GradSketch]
) -> Iterator[str]:
    """`losses` are of the batch's first rows, and `alone` some of those run on their own."""
    labels = batch.get("labels")
    empty = []
    if labels is not None:
        ignored = (labels == IGNORE_INDEX).reshape(len(labels), -1).all(1)
        empty = ignored.nonzero().flatten().tolist()
    if empty:
        yield (
            f"Row {listed(empty)} of the batch has no target: every label is {IGNORE_INDEX}. "
            "Truncate the prompt and not the target, or leave the record out."
        )
    broken = {row for row, seen in alone.items() if not seen.is_finite}
    broken = broken.union((~losses.isfinite()).nonzero().flatten().tolist()) - set(empty)
    if broken:
        yield (
            f"Row {listed(sorted(broken))} of the batch has a loss or gradient that is not finite, "
            "so it counts as zero. Look for a record with no target, or a bad value."
        )
