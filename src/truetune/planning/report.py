"""A rehearsal in words."""

from collections.abc import Iterator
from dataclasses import replace

from truetune.models.for_training import ModelSpec
from truetune.planning.fit_search import smallest_change
from truetune.planning.memory_tracker import KINDS
from truetune.planning.simulate import MemoryEstimate, simulate_step
from truetune.training.run import Run

# The rest goes to the CUDA context, NCCL's buffers and gaps between allocations.
_USABLE_SHARE = 0.9


def memory_report(run: Run, device_bytes: float | None) -> Iterator[str]:
    """Lines come as they are known, since each rehearsal of a large model takes a while."""
    assert run.task_info
    spec = ModelSpec.of_config(run.settings.model, run.task_info.task)
    needs = simulate_step(run, spec)
    yield from _figures(needs)
    if device_bytes is None:
        return
    room = _USABLE_SHARE * device_bytes
    limit = f"{_size(room)} ({_USABLE_SHARE:.0%} of {_size(device_bytes)})"
    if needs.peak <= room:
        yield f"It fits in {limit}."
        return
    yield f"It does not fit in {limit}."
    found = smallest_change(
        run, needs, room, lambda settings: simulate_step(replace(run, settings=settings), spec)
    )
    if found is None:
        yield "No change that was tried fits. Try more ranks or a smaller --max_length."
    else:
        yield f"It would, at {_size(found[1].peak)}, with {found[0]}"


def _figures(needs: MemoryEstimate) -> Iterator[str]:
    yield from needs.remarks
    yield f"Simulated for one rank, with {needs.examples} of the longest examples in a pass:"
    rows = [(kind, _size(needs.at_the_peak[kind])) for kind in KINDS if needs.at_the_peak[kind]]
    rows.append(("peak", _size(needs.peak)))
    if needs.offloaded:
        rows.append(("offloaded", f"{_size(needs.offloaded)} more, in the host's memory"))
    passes = f"{needs.passes:,} pass{'es' * (needs.passes != 1)}"
    rows.append(("traffic", f"{_size(needs.sent)} sent in a step of {passes}"))
    yield from (f"  {name:<18}{value}" for name, value in rows)


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
