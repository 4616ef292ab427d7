"""Reports a step's memory, and searches for the smallest change of flags that makes it fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from truetune.errors import InputError
from truetune.models.for_training import ModelSpec
from truetune.models.stored_model import StoredModel
from truetune.planning.memory_tracker import SHARDED, Kind
from truetune.planning.simulate import MemoryEstimate, simulate_step
from truetune.training.run import Run

# The rest goes to the CUDA context, NCCL's buffers and gaps between allocations.
_USABLE_SHARE = 0.9
_MAX_TRIED = 4  # each takes as long as the first simulation
_OF_A_PASS = Kind.ACTIVATIONS, Kind.WORKING


Simulate = Callable[..., MemoryEstimate]  # takes the changes to make


@dataclass(frozen=True)
class Change:
    flags: str
    group: str  # of the settings
    values: dict[str, Any]
    leaves: dict[Kind, float]  # at best, this share of each kind of memory
    cost: int  # those that change what is learnt cost the most


def memory_report(run: Run, device_bytes: float | None) -> Iterator[str]:
    """Yields lines as they are known, since each simulation of a large model takes a while."""
    assert run.task_info
    spec = ModelSpec(
        StoredModel.of(run.settings.model), None, run.task_info.task, has_weights=False
    )

    def simulate(*changes: Change) -> MemoryEstimate:
        settings = run.settings
        for change in changes:
            group = replace(getattr(settings, change.group), **change.values)
            settings = replace(settings, **{change.group: group})
        return simulate_step(replace(run, settings=settings), spec)

    needs = simulate()
    yield from _figures(needs)
    if device_bytes is None:
        return
    usable = _USABLE_SHARE * device_bytes
    limit = f"{_size(usable)} ({_USABLE_SHARE:.0%} of {_size(device_bytes)})"
    if needs.peak <= usable:
        yield f"It fits in {limit}."
        return
    yield f"It does not fit in {limit}."
    found = _smallest_change(run, needs, usable, simulate)
    if found is None:
        yield "No change that was tried fits. Try more ranks or a smaller --max_length."
    else:
        yield f"It would, at {_size(found[1].peak)}, with {found[0]}"


def _figures(needs: MemoryEstimate) -> Iterator[str]:
    yield from needs.remarks
    yield f"Simulated for one rank, with {needs.examples} of the longest examples in a pass:"
    rows = [
        (kind.value, _size(needs.at_the_peak[kind])) for kind in Kind if needs.at_the_peak[kind]
    ]
    rows.append(("peak", _size(needs.peak)))
    if needs.offloaded:
        rows.append(("offloaded", f"{_size(needs.offloaded)} more, in the host's memory"))
    passes = "1 pass" if needs.passes == 1 else f"{needs.passes:,} passes"
    rows.append(("traffic", f"{_size(needs.sent)} sent in a step of {passes}"))
    yield from (f"  {name:<18}{value}" for name, value in rows)


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _smallest_change(
    run: Run, needs: MemoryEstimate, usable: float, simulate: Simulate
) -> tuple[str, MemoryEstimate] | None:
    """Returns flags to add, and what the run then needs. It proposes only what it simulated."""
    changes = list(_changes(run, needs))
    sets = (each for size in range(len(changes)) for each in combinations(changes, size + 1))
    too_much: list[tuple[set[str], MemoryEstimate]] = [(set(), needs)]
    for chosen in sorted(sets, key=lambda each: sum(change.cost for change in each)):
        if len(too_much) > _MAX_TRIED:
            break
        names = {change.flags for change in chosen}
        # What a part of these changes was seen to need bounds what all of them can reach.
        bounds = (
            _at_best(seen, [change for change in chosen if change.flags not in tried])
            for tried, seen in too_much
            if tried < names
        )
        if max(bounds) > usable or sum("fsdp" in change.values for change in chosen) > 1:
            continue
        try:
            found = simulate(*chosen)
        except InputError:  # the model or another flag rules it out
            continue
        if found.peak <= usable:
            if [change.group for change in chosen] == ["steps"]:
                return _largest_pass(run, needs, found, usable, simulate)
            return " ".join(change.flags for change in chosen), found
        too_much.append((names, found))
    return None


def _largest_pass(
    run: Run,
    needs: MemoryEstimate,
    of_one: MemoryEstimate,
    usable: float,
    simulate: Simulate,
) -> tuple[str, MemoryEstimate]:
    """Memory grows about linearly between one example, which fits, and all, which do not."""
    each = (needs.peak - of_one.peak) / (needs.examples - 1)
    examples = 1 + int((usable - of_one.peak) / each)
    change = _smaller_passes(run, needs, examples)
    if examples > 1 and (found := simulate(change)).peak <= usable:
        return change.flags, found
    return _smaller_passes(run, needs, 1).flags, of_one


def _at_best(needs: MemoryEstimate, changes: list[Change]) -> float:
    left: dict[Kind, float] = dict(needs.at_the_peak)
    for change in changes:
        left = {kind: size * change.leaves.get(kind, 1) for kind, size in left.items()}
    return sum(left.values())


def _smaller_passes(run: Run, needs: MemoryEstimate, examples: int) -> Change:
    size, passes = run.sampler.batch_size, run.settings.steps.gradient_accumulation_steps
    flags = f"--per_device_train_batch_size {examples} --global_batch_size {size}"
    if passes:
        flags += " (without --gradient_accumulation_steps)"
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
    holds_copies = not sharding or sharding.within_nodes or not sharding.frees_after_forward
    if ranks.world_size > 1 and holds_copies and not (sharding and sharding.offloads):
        shares = dict.fromkeys(SHARDED, 1 / ranks.world_size) | {Kind.GATHERED: 0}
        yield Change("--fsdp full_shard", "distributed", {"fsdp": ("full_shard",)}, shares, 4)
    if ranks.device.type != "cpu" and not (sharding and sharding.offloads):
        words = {"fsdp": ("full_shard", "offload")}
        shares = dict.fromkeys((*SHARDED, Kind.GATHERED), 0.0)
        yield Change('--fsdp "full_shard offload"', "distributed", words, shares, 8)
    if model.precision == "fp32":
        yield Change("--bf16", "model", {"bf16": True}, dict.fromkeys(_OF_A_PASS, 0.5), 16)
    if not run.settings.lora.use_peft:
        shares = {Kind.GRADIENTS: 0, Kind.OPTIMIZER: 0, Kind.WORKING: 0}
        yield Change("--use_peft", "lora", {"use_peft": True}, shares, 32)
    if not model.load_in_4bit:
        shares = dict.fromkeys((Kind.WEIGHTS, Kind.GATHERED), 0.14) | {Kind.ACTIVATIONS: 0}
        yield Change("--load_in_4bit", "model", {"load_in_4bit": True}, shares, 64)
