"""On several ranks, one draw is split and the noise is added once."""

import warnings
from pathlib import Path

import pytest
import torch
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel as OpacusWrapper
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, Subset

from tests.compat.opacus.loops import (
    BATCH,
    MAX_NORM,
    RATE,
    RECORDS,
    STEPS,
    Job,
    by_definition,
    class_loss,
    epoch,
)
from tests.compat.opacus.test_steps import JOBS
from tests.distributed import crew
from truetune import PrivacyError
from truetune.distributed.mesh import full_tensor
from truetune.distributed.process_group import join
from truetune.opacus import BatchMemoryManager, PrivacyEngine

NOISE = 1.5


def sharded(model):
    for part in (*model.children(), model):
        if list(part.parameters()):
            fully_shard(part)
    return model


WRAPPERS = {"opacus": OpacusWrapper, "ddp": DistributedDataParallel, "fsdp2": sharded}
CASES = [(wrapper, kind, most) for wrapper in WRAPPERS for kind in JOBS for most in (None, 1)]


def job_of(kind):
    torch.manual_seed(0)
    return JOBS[kind]()


def flat(model):
    return torch.cat([full_tensor(weight).flatten() for weight in model.parameters()])


def poisson_epochs(wrapper, kind, most):
    """Each record carries its number, so the loop can note what every step drew on this rank."""
    job, engine, drawn = job_of(kind), PrivacyEngine(), [[] for _ in range(2 * STEPS)]
    job.records = [(*record, number) for number, record in enumerate(job.records)]
    job.model = WRAPPERS[wrapper](job.model)
    model, optimizer, loader = job.made_private(engine, poisson_sampling=True)
    step_of = loader._step_of

    def noted(items):
        drawn[len(engine.accountant)] += [item[2] for item in items]
        return step_of(items)

    if most:
        loader = BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=most, optimizer=optimizer
        ).__enter__()
        step_of = loader._step_of
    loader._step_of, job.loss_of = noted, lambda model, batch: class_loss(model, batch[:2])
    for _ in range(2):
        epoch(job, model, optimizer, loader)
        with torch.no_grad():
            model(job.records[0][0][None])
    return flat(model), drawn


def in_order(wrapper, has_sampler):
    job = job_of("traced")
    job.model = WRAPPERS[wrapper](job.model)
    ranks, loader = torch.distributed.get_world_size(), job.loader(batch_size=6)
    if has_sampler:
        sampler = DistributedSampler(job.records, shuffle=False)
        loader = job.loader(batch_size=6 // ranks, sampler=sampler)
    epoch(job, *job.made_private(data_loader=loader))
    return flat(job.model)


def noise_of(wrapper):
    job = job_of("traced")
    job.model.unused = unused = nn.Parameter(torch.zeros(20_000, 2))
    job.model = WRAPPERS[wrapper](job.model)
    unused = next(weight for weight in job.model.parameters() if weight.shape == unused.shape)
    epoch(job, *job.made_private(noise_multiplier=NOISE, poisson_sampling=True))
    return full_tensor(unused).flatten()


def refusals(rank):
    job = Job(DistributedDataParallel(Job().model))
    job.records = Subset(job.records, range(rank, rank + 8))
    with pytest.raises(PrivacyError, match="differ in their choice of records"):
        job.made_private()
    job = Job()
    model, optimizer, loader = job.made_private()
    with pytest.raises(PrivacyError, match="after make_private"):
        epoch(job, DistributedDataParallel(model), optimizer, loader)


def on_a_rank(rank):
    def run(arguments):
        warnings.simplefilter("ignore")
        join(use_cpu=True)
        results = {case: poisson_epochs(*case) for case in CASES}
        results |= {(w, s): in_order(w, s) for w in WRAPPERS for s in (False, True)}
        results |= {wrapper: noise_of(wrapper) for wrapper in WRAPPERS}
        refusals(rank)
        torch.save(results, Path(arguments[0]) / f"{rank}.pt")
        return 0

    return run


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_give_the_weights_of_one_process_and_the_stated_noise(count, tmp_path):
    crew.run([tmp_path], count, before=on_a_rank)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(count)]
    sizes = []
    for case in CASES:
        own_draws = zip(*(each[case][1] for each in results), strict=True)
        draws = [[record for own in step for record in own] for step in own_draws]
        assert all(len(set(draw)) == len(draw) for draw in draws)
        expected = by_definition(job_of(case[1]), draws)
        for each in results:
            torch.testing.assert_close(each[case][0], expected, rtol=0, atol=1e-5, msg=str(case))
        sizes += map(len, draws)
    assert sum(sizes) / len(sizes) == pytest.approx(BATCH, abs=1)
    expected = by_definition(job_of("traced"), [range(6), range(6, RECORDS)], divisor=6)
    for wrapper in WRAPPERS:
        for each in results:
            for has_sampler in (False, True):
                torch.testing.assert_close(each[wrapper, has_sampler], expected, rtol=0, atol=1e-5)
            assert torch.equal(each[wrapper], results[0][wrapper])
        noise = results[0][wrapper]
        stated = RATE * NOISE * MAX_NORM / BATCH * STEPS**0.5
        assert noise.std().item() == pytest.approx(stated, rel=0.03)
        assert len(noise.unique()) > 0.99 * len(noise)
