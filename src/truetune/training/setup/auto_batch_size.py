"""Sizes a pass from the free memory: it measures ever larger ones, and stops short of full."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import psutil
import torch

from truetune.backend.batch import FixedShape, pick
from truetune.backend.parameters import trainable
from truetune.data.batching.collate import MicroBatchLimit, padded
from truetune.distributed.mesh import local_shard
from truetune.gradients.state.snapshot import Snapshot
from truetune.settings.train import TrainSettings
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.source import MicroBatch
from truetune.training.run import Run
from truetune.training.samplers import Step
from truetune.training.setup import defaults
from truetune.training.step import GradientStep

BatchesOf = Callable[[int], Iterable[MicroBatch]]

_SHARE_USED = 0.8  # allocators waste some
_MOST_EXAMPLES = 256
_MOST_TOKENS = 1 << 16  # They keep any GPU busy, and trying more would only take time.


def limit_that_fits(run: Run, gradients: GradientStep) -> MicroBatchLimit:
    """A collective. `gradients` is used up, and what it computes is thrown away."""
    loader, ranks = run.train, run.mesh.ranks
    is_sized_by_a_record = not loader.source.has_public_dummy and not loader.source.padding(
        loader.dummy_batch().tensors
    )
    if loader.buckets and is_sized_by_a_record:  # Its length would set the others' shapes.
        return loader.limit
    length, batches_of = _largest_public(run) if loader.buckets else _largest_record(loader)
    optimizer_state = 2 * sum(
        local_shard(weight).nbytes for weight in trainable(run.model).values()
    )
    free = _SHARE_USED * free_bytes(loader.device, ranks.local_world_size) - optimizer_state
    wanted = -(-run.sampler.batch_size // ranks.world_size)
    if loader.device.type == "cpu" and loader.limit.tokens:  # larger passes are no quicker there
        wanted = min(wanted, -(-loader.limit.tokens // length))

    wanted = min(wanted, max(_MOST_TOKENS // length, 1))

    def one_pass(size: int) -> None:
        before = Snapshot(run.model)  # BatchNorm, for one, would learn from the trial.
        try:
            for batch in batches_of(size):
                gradients.accumulate(batch.on(loader.device))
            gradients.finish(Step(0, [], ends_epoch=False, seed=0))
        finally:
            before.restore()
            run.model.zero_grad()

    size = 1
    while True:  # twice the examples never take more than twice the memory
        try:
            peak = peak_bytes(one_pass, size, loader.device)
        except torch.OutOfMemoryError:
            if size > 1 or ranks.world_size > 1 or not loader.buckets:
                raise
            return loader.limit  # The records may all be shorter than the longest allowed.
        fitting = -ranks.all_reduce_max(-int(size * free / peak))
        if fitting < 2 * size or fitting >= wanted:
            examples = max(min(fitting, wanted), 1)
            if loader.buckets and examples < wanted:  # the records themselves take a little memory
                examples = 1 << (examples.bit_length() - 1)
            if not loader.buckets and not loader.lengths.any():
                return MicroBatchLimit(examples)
            return replace(loader.limit, examples=_MOST_EXAMPLES, tokens=length * examples)
        size *= 2


def _largest_record(loader: MicroBatchLoader) -> tuple[int, BatchesOf]:
    """Returns the longest record's length, and passes that hold copies of it."""
    longest = int(loader.lengths.sum(1).argmax())
    length = max(int(loader.lengths.max(0).sum()), 1)
    return length, lambda size: loader.source.batches([longest] * size, loader.same_length, 0)


def _largest_public(run: Run) -> tuple[int, BatchesOf]:
    """Does the same for the longest dummy allowed, so that no record sets the size of a pass."""
    loader, dummy = run.train, run.train.dummy_batch()
    assert loader.buckets
    is_binding = loader.buckets.is_binding
    width = loader.buckets.limits[0] or defaults.MAX_LENGTH
    if not isinstance(run.settings, TrainSettings):  # a script's limit may be the model's own
        width = min(width, defaults.MAX_LENGTH)
    example = padded(dummy.tensors, loader.source.padding(dummy.tensors), lambda _: width)

    def batches_of(size: int) -> list[MicroBatch]:
        rows = pick(example, [0] * size)
        rows = loader.dummy_inputs(rows) if loader.dummy_inputs else rows
        shape = FixedShape(size, loader.dummy_inputs, is_binding)
        return [MicroBatch(rows, torch.ones(size, dtype=torch.long), [0] * size, shape)]

    return loader.tokens_of(example), batches_of


def free_bytes(device: torch.device, ranks_on_the_node: int) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or one without a limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - ranks_on_the_node * psutil.Process().memory_info().rss)
    return free / ranks_on_the_node


def peak_bytes(work: Callable[[int], None], size: int, device: torch.device) -> int:
    """Measures the most that `work(size)` holds in tensors, beyond what was held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work(size)
        return max(torch.cuda.max_memory_allocated(device) - before, 1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work(size)
    assert profile.kineto_results
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    in_order = sorted(events, key=lambda event: event.start_ns())
    return max(1, *accumulate(event.nbytes() for event in in_order))
