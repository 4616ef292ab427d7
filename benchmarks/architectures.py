"""Compare truetune and Opacus with the plain loop on tiny `transformers` architectures.

python benchmarks/architectures.py              # all of them; rewrites docs/models.md's table
python benchmarks/architectures.py llama vit    # these only; prints their rows
"""

import argparse
import logging
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).parent.parent))  # the tests share these models

import truetune
from tests.gradients.catalogue import ARCHITECTURES
from tests.gradients.measuring import (
    BATCH_NORM,
    TOLERANCE,
    Ours,
    by_opacus,
    by_truetune,
    in_double_precision,
    plain_loop,
    prepared,
    with_checkpointing,
)
from tests.gradients.replay.replaying import recordings_of

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
START, END = "<!-- table: start -->\n", "<!-- table: end -->\n"
HEADER = (
    "| Architecture | Kind | Full | LoRA | Opacus, full | Opacus, LoRA | Notes |\n"
    "| --- | --- | --- | --- | --- | --- | --- |"
)
# Opacus is called wrong only if rounding cannot explain it.
OPACUS_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Outcome:
    ours: Ours
    opacus: float | Exception
    notes: list[str]

    @property
    def verdict_on_opacus(self):
        if isinstance(self.opacus, Exception):
            return "fails"
        return "right" if self.opacus <= OPACUS_TOLERANCE else "wrong"

    @property
    def cells(self):
        ours, theirs = f"{self.ours.method}, {self.ours.error:.0e}", self.verdict_on_opacus
        if theirs == "fails":
            return ours, f"fails: {type(self.opacus).__name__}"
        return ours, theirs if theirs == "right" else f"**wrong** by {self.opacus:.2g}"


def traced_then_replayed(model, losses_of, batch, expected):
    """The recording is made with the examples in another order. The error is the larger one."""
    first = by_truetune(model, losses_of, batch, expected)
    if first.method != "trace":
        return first
    reversed_batch = {name: values.flip(0) for name, values in batch.items()}
    for _ in range(3):
        truetune.backward_clipped(model, losses_of, reversed_batch, expected.max_norm)
    model.zero_grad()
    last = by_truetune(model, losses_of, batch, expected)
    is_replayed = any(each.replays for each in recordings_of(model)._recordings.values())
    return Ours("replay" if is_replayed else last.method, last.reason, max(first.error, last.error))


def measure(architecture, lora):
    model = prepared(architecture.model(), lora)
    losses_of, batch = architecture.task.losses_of, architecture.task.batch()
    expected = plain_loop(model, losses_of, batch)
    opacus = by_opacus(model, losses_of, batch, expected)
    ours, notes = traced_then_replayed(with_checkpointing(model), losses_of, batch, expected), []
    if not ours.error <= TOLERANCE:
        ours, notes = again_in_double_precision(architecture, lora, expected, ours)
    if ours.reason:
        notes.append("loop: " + shortened(ours.reason))
    if not model.is_gradient_checkpointing:
        notes.append("has no checkpointing")
    if any(isinstance(module, BATCH_NORM) for module in model.modules()):
        notes.append("BatchNorm frozen in eval mode")
    return Outcome(ours, opacus, notes)


def shortened(reason):
    """Without folders, PEFT's prefix and figures, so that full and LoRA read alike."""
    return re.sub(r"\S*[/\\]|base_model\.model\.|: the gradient of .*", "", reason)


def again_in_double_precision(architecture, lora, rounded, ours):
    """Only where the plain loop's own rounding is above the tolerance does this replace `ours`."""
    model, losses_of = prepared(architecture.model(), lora), architecture.task.losses_of
    model, batch = in_double_precision(model, architecture.task.batch())
    expected = plain_loop(model, losses_of, batch)
    rounding = expected.error(rounded.norms, rounded.clipped_sum)
    if rounding <= TOLERANCE:
        return ours, []
    note = f"{'LoRA' if lora else 'full'} in fp64, as fp32 moves the plain loop by {rounding:.0e}"
    return traced_then_replayed(with_checkpointing(model), losses_of, batch, expected), [note]


def row(name, full, lora):
    ours, theirs = zip(full.cells, lora.cells, strict=True)
    notes = "; ".join(dict.fromkeys(full.notes + lora.notes))
    return f"| {' | '.join([name, ARCHITECTURES[name].family, *ours, *theirs, notes])} |"


def summary(results):
    libraries = ", ".join(f"{n} {version(n)}" for n in ("torch", "transformers", "peft", "opacus"))
    lines = [
        f"{len(results)} architectures; {libraries}.\n",
        "| | Equal to the loop | By trace | Of those, replayed | Worst error "
        "| Opacus right | wrong | fails |",
        "| --- " * 8 + "|",
    ]
    for label, outcomes in zip(("Full", "LoRA"), zip(*results.values(), strict=True), strict=True):
        opacus = Counter(outcome.verdict_on_opacus for outcome in outcomes)
        errors = [outcome.ours.error for outcome in outcomes]
        traced = sum(outcome.ours.method != "loop" for outcome in outcomes)
        replayed = sum(outcome.ours.method == "replay" for outcome in outcomes)
        lines.append(
            f"| {label} | {sum(error <= TOLERANCE for error in errors)} "
            f"| {traced} ({traced / len(outcomes):.0%}) | {replayed} | {max(errors):.0e} "
            f"| {opacus['right']} | {opacus['wrong']} | {opacus['fails']} |"
        )
    return "\n".join(lines)


def write_table(table):
    before, rest = PAGE.read_text().split(START)
    PAGE.write_text(f"{before}{START}{table}\n{END}{rest.split(END)[1]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="model types; by default all")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in ARCHITECTURES]:
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(ARCHITECTURES)}.")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.set_verbosity_error()

    print(HEADER)
    results, rows = {}, []
    for name in names or ARCHITECTURES:
        results[name] = [measure(ARCHITECTURES[name], lora) for lora in (False, True)]
        rows.append(row(name, *results[name]))
        print(rows[-1], flush=True)
    print(f"\n{summary(results)}")
    if not names:
        write_table("\n".join([summary(results), "", HEADER, *rows]))
    return all(each.ours.error <= TOLERANCE for pair in results.values() for each in pair)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
