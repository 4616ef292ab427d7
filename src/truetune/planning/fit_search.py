"""The smallest change to a run's flags that makes it fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from truetune.errors import InputError
from truetune.planning.memory_tracker import (
    ACTIVATIONS,
    GATHERED,
    GRADIENTS,
    OPTIMIZER,
    SHARDS,
    WEIGHTS,
    WORKING,
)
from truetune.planning.simulate import MemoryEstimate
from truetune.settings.train import RunSettings
from truetune.training.run import Run

_MOST_TRIED = 4  # each takes as long as the first rehearsal
_OF_A_PASS = ACTIVATIONS, WORKING


@dataclass(frozen=True)
class Change:
    flags: str
    group: str  # of the settings
    values: dict[str, Any]
    leaves: dict[str, float]  # at best, this share of each kind of memory
    cost: int  # those that change what is learnt cost the most


def smallest_change(
    run: Run, needs: MemoryEstimate, room: float, rehearse: Callable[[RunSettings], MemoryEstimate]
) -> tuple[str, MemoryEstimate] | None:
    """Flags to add, and what the run then needs. Only what has been rehearsed is proposed."""
    changes = list(_changes(run, needs))
    sets = (each for size in range(len(changes)) for each in combinations(changes, size + 1))
    too_much: list[tuple[set[str], MemoryEstimate]] = [(set(), needs)]
    for chosen in sorted(sets, key=lambda each: sum(change.cost for change in each)):
        if len(too_much) > _MOST_TRIED:
            break
        names = {change.flags for change in chosen}
        # What a part of these changes was seen to need bounds what all of them can reach.
        bounds = (
            _at_best(seen, [change for change in chosen if change.flags not in tried])
            for tried, seen in too_much
            if tried < names
        )
        if max(bounds) > room or sum("fsdp" in change.values for change in chosen) > 1:
            continue
        try:
            found = rehearse(_changed(run.settings, chosen))
        except InputError:  # the model or another flag rules it out
            continue
        if found.peak <= room:
            if [change.group for change in chosen] == ["steps"]:
                return _largest_pass(run, needs, found, room, rehearse)
            return " ".join(change.flags for change in chosen), found
        too_much.append((names, found))
    return None


def _largest_pass(
    run: Run,
    needs: MemoryEstimate,
    of_one: MemoryEstimate,
    room: float,
    rehearse: Callable[[RunSettings], MemoryEstimate],
) -> tuple[str, MemoryEstimate]:
    """Memory grows about linearly between one example, which fits, and all, which do not."""
    each = (needs.peak - of_one.peak) / (needs.examples - 1)
    examples = 1 + int((room - of_one.peak) / each)
    change = _smaller_passes(run, needs, examples)
    if examples > 1 and (found := rehearse(_changed(run.settings, (change,)))).peak <= room:
        return change.flags, found
    return _smaller_passes(run, needs, 1).flags, of_one


def _at_best(needs: MemoryEstimate, changes: list[Change]) -> float:
    left: dict[str, float] = dict(needs.at_the_peak)
    for change in changes:
        left = {kind: size * change.leaves.get(kind, 1) for kind, size in left.items()}
    return sum(left.values())


def _changed(settings: RunSettings, changes: tuple[Change, ...]) -> RunSettings:
    for change in changes:
        group = replace(getattr(settings, change.group), **change.values)
        settings = replace(settings, **{change.group: group})
    return settings


def _smaller_passes(run: Run, needs: MemoryEstimate, examples: int) -> Change:
    size, passes = run.sampler.batch_size, run.settings.steps.gradient_accumulation_steps
    flags = f"--per_device_train_batch_size {examples} --global_batch_size {size}"
    flags += " (without --gradient_accumulation_steps)" * bool(passes)
    values = {
        "per_device_train_batch_size": examples,
        "global_batch_size": size,
        "gradient_accumulation_steps": None,
    }
    return Change(flags, "steps", values, dict.fromkeys(_OF_A_PASS, examples / needs.examples), 1)


def _changes(run: Run, needs: MemoryEstimate) -> Iterator[Change]:
    model, sharding = run.settings.model, run.settings.distributed.sharding
    ranks = run.mesh.ranks
    if needs.examples > 1:
        yield _smaller_passes(run, needs, 1)
    if not model.gradient_checkpointing:
        values = {"gradient_checkpointing": True}
        yield Change("--gradient_checkpointing", "model", values, dict.fromkeys(_OF_A_PASS, 0), 2)
    is_partly = not sharding or sharding.within_nodes or not sharding.frees_after_forward
    if ranks.world_size > 1 and is_partly and not (sharding and sharding.offloads):
        shares = dict.fromkeys(SHARDS, 1 / ranks.world_size) | {GATHERED: 0}
        yield Change("--fsdp full_shard", "distributed", {"fsdp": ("full_shard",)}, shares, 4)
    if ranks.device.type != "cpu" and not (sharding and sharding.offloads):
        words, shares = {"fsdp": ("full_shard", "offload")}, dict.fromkeys((*SHARDS, GATHERED), 0.0)
        yield Change('--fsdp "full_shard offload"', "distributed", words, shares, 8)
    if model.precision == "fp32":
        yield Change("--bf16", "model", {"bf16": True}, dict.fromkeys(_OF_A_PASS, 0.5), 16)
    if not run.settings.lora.use_peft:
        shares = {GRADIENTS: 0, OPTIMIZER: 0, WORKING: 0}
        yield Change("--use_peft", "lora", {"use_peft": True}, shares, 32)
    if not model.load_in_4bit:
        shares = dict.fromkeys((WEIGHTS, GATHERED), 0.14) | {ACTIVATIONS: 0}
        yield Change("--load_in_4bit", "model", {"load_in_4bit": True}, shares, 64)
