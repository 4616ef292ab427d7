"""Simulates the first rank's part of one step, through the code that training uses."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist

from truetune.backend.batch import pick
from truetune.backend.parameters import gathered_weights, gradient_totals
from truetune.data.batching.collate import longest_first
from truetune.distributed.mesh import Mesh
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError, PrivacyError, TrainingError
from truetune.models.for_training import ModelSpec, set_up_model
from truetune.planning.fake_tensors import FakeDeviceMode
from truetune.planning.memory_tracker import SHARDED, Kind, MemoryTracker
from truetune.settings.options import AUTO
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.optim.build import build_optimizer
from truetune.training.optim.loss_scale import LossScale
from truetune.training.optim.weight_averaging import WeightAverage
from truetune.training.run import Run
from truetune.training.samplers import Step
from truetune.training.setup import defaults
from truetune.training.setup.engine import gradients_for
from truetune.training.setup.fixed_shapes import rounds_coarsely, with_fixed_shapes
from truetune.training.step import clip_whole_gradient


@dataclass(frozen=True)
class MemoryEstimate:
    """What one rank needs. Sizes are in bytes."""

    at_the_peak: Counter[Kind]  # on the device, by kind
    offloaded: int
    sent: float  # in a step
    passes: int  # in a step
    examples: int  # in the pass that was taken
    remarks: tuple[str, ...]

    @property
    def peak(self) -> int:
        return self.at_the_peak.total()


def simulate_step(planned: Run, spec: ModelSpec) -> MemoryEstimate:
    """Takes a pass over the longest records, as in a later step. `planned` has no weights."""
    assert planned.task_info
    settings, tracker, device = planned.settings, MemoryTracker(), FakeDeviceMode()
    remarks: list[str] = []
    with _fake_process_group(planned.mesh.ranks) as ranks:
        mesh = Mesh.of(ranks, settings.distributed.sharding)
        limit = defaults.micro_batch_limit(settings.steps, replace(mesh, ranks=planned.mesh.ranks))
        if settings.steps.per_device_train_batch_size is AUTO:
            limit = replace(limit, examples=1)
        is_fixed = planned.is_private and rounds_coarsely(planned)
        loader = with_fixed_shapes(planned) if is_fixed else planned.train
        loader = replace(loader, mesh=mesh, limit=limit)
        records, rows = _fullest_pass(loader, planned)
        passes = _passes_in_a_step(loader, planned)
        with device, _naming_faults():
            labels = planned.task_info.labels
            model, losses_of = set_up_model(spec, labels, settings, mesh, remarks.append)
            run = replace(planned, model=model, losses_of=losses_of, mesh=mesh, train=loader)
            sent = _step(_without_noise(run), records, passes, device, tracker, remarks)
    offloads = settings.distributed.sharding and settings.distributed.sharding.offloads
    on_host = SHARDED if offloads and planned.mesh.ranks.device.type != "cpu" else ()
    offloaded = tracker.peak(set(Kind) - set(on_host)).total() if on_host else 0
    return MemoryEstimate(tracker.peak(on_host), offloaded, sent, passes, rows, tuple(remarks))


def _step(
    run: Run,
    records: list[int],
    passes: int,
    device: FakeDeviceMode,
    tracker: MemoryTracker,
    remarks: list[str],
) -> float:
    """Returns the bytes that a whole step would send."""
    model, optimizer = run.model, build_optimizer(run.model, run.optimizer_config)
    average = WeightAverage(model, run.settings.optimizer.average_weights)
    gradients = gradients_for(run, LossScale(), remarks.append)
    gradient_totals(model)
    optimizer.step()  # which makes its state
    if passes == 1:  # else an earlier pass has left gradients
        model.zero_grad()
    slots = [slot for state in optimizer.state.values() for slot in state.values()]
    tracker.declare(Kind.WEIGHTS, [*model.parameters(), *model.buffers()])
    tracker.declare(Kind.OPTIMIZER, [*filter(torch.is_tensor, slots), *average.means.values()])
    tracker.declare(Kind.GATHERED, gathered_weights(model))
    tracker.declare(Kind.GRADIENTS, [weight.grad for weight in model.parameters()])
    device.watch = tracker.watch
    for batch in run.train.batches_of(records, 0):
        gradients.accumulate(batch)
    in_a_pass = tracker.sent
    gradients.finish(Step(1, records, ends_epoch=False, seed=0))
    tracker.declare(Kind.GRADIENTS, [weight.grad for weight in model.parameters()])
    if max_norm := run.optimizer_config.max_grad_norm:
        clip_whole_gradient(model, run.mesh, max_norm)
    optimizer.step()
    return tracker.sent + (passes - 1) * in_a_pass


def _without_noise(run: Run) -> Run:
    """Noise takes no memory on the device, since it is made on the host and added in place."""
    if run.privacy is None:
        return run
    mechanism = replace(run.privacy.mechanism, noise_multiplier=0.0)
    return replace(run, privacy=replace(run.privacy, mechanism=mechanism))


def _fullest_pass(loader: MicroBatchLoader, run: Run) -> tuple[list[int], int]:
    """Returns the records and rows of the largest pass of a step of the longest records."""
    size = run.sampler.batch_size
    if run.is_private:  # a Poisson draw can be four standard deviations larger
        size += math.ceil(4 * math.sqrt(size))
    longest = longest_first(range(len(loader)), loader.lengths)[:size]
    shares = filter(None, loader.shares_of(longest.tolist()))
    if loader.buckets is None:
        share = max(shares, key=lambda share: len(share) * loader.lengths[share].max(0).sum())
        return share, len(share)
    passes = []
    for batch in loader.batches_of(next(shares), 0):
        if batch.shape:
            tokens = batch.shape.rows * loader.tokens_of(pick(batch.tensors, [0]))
            passes.append((tokens, batch.records, batch.shape.rows))
    _, records, rows = max(passes)
    return list(records), rows


def _passes_in_a_step(loader: MicroBatchLoader, run: Run) -> int:
    usual = np.linspace(0, len(loader) - 1, run.sampler.batch_size).astype(int)
    shares = loader.shares_of(usual.tolist())
    return sum(1 for _ in loader.batches_of(shares[0], 0)) if loader.buckets else len(shares)


@contextmanager
def _naming_faults() -> Iterator[None]:
    try:
        yield
    except (InputError, PrivacyError):
        raise
    except Exception as error:
        raise TrainingError(
            f"The simulated step failed: {type(error).__name__}: {error} A real one will too, "
            "unless the model needs values that a simulation lacks. Check its config."
        ) from error


@contextmanager
def _fake_process_group(ranks: Ranks) -> Iterator[Ranks]:
    """Its collectives return at once. It computes on the CPU, whatever the real ranks would."""
    import torch.testing._internal.distributed.fake_pg  # registers the back end

    dist.init_process_group("fake", rank=0, world_size=ranks.world_size, store=dist.HashStore())
    try:
        yield replace(ranks, device=torch.device("cpu"), is_simulated=False)
    finally:
        dist.destroy_process_group()
