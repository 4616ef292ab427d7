"""Whatever would make epsilon untrue is refused by name, before any weight moves."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

from tests.checking.faulty import MIXING, REMEMBERING
from tests.compat.opacus.loops import (
    CLASSES,
    MAY_FALL_BACK,
    RECORDS,
    WIDTH,
    Job,
    epoch,
    perceptron,
    weights_of,
)
from tests.gradients.small import losses_of
from truetune import PrivacyError
from truetune.opacus import BatchMemoryManager, PrivacyEngine

pytestmark = MAY_FALL_BACK


def assert_refused(job, message, loop=epoch, **options):
    engine, before = PrivacyEngine(**options), weights_of(job.model)
    with pytest.raises(PrivacyError, match=message):
        loop(job, *job.made_private(engine))
    assert torch.equal(weights_of(job.model), before)
    assert len(engine.accountant) == 0


@pytest.mark.parametrize("name", MIXING | REMEMBERING)
def test_a_model_that_mixes_examples_or_learns_from_them_is_refused(name):
    build, message = (MIXING | REMEMBERING)[name]
    model, _, batch = build()
    records = [{key: values[k] for key, values in batch.items()} for k in range(len(batch["y"]))]
    assert_refused(Job(model, records, lambda m, b: losses_of(m, b).mean()), message)


def test_a_loss_with_in_batch_negatives_is_refused_with_its_line():
    def loss_of(model, batch):
        vectors = model(batch[0])
        return F.cross_entropy(vectors @ vectors.flip(1).T, torch.arange(len(vectors)))

    assert_refused(Job(loss_of=loss_of), r"test_refusals.py:\d+.*influence one another")


def test_batch_norm_is_refused_until_it_is_frozen():
    job = Job(nn.Sequential(nn.BatchNorm1d(WIDTH), perceptron()))
    assert not PrivacyEngine().is_compatible(module=job.model)
    assert_refused(job, r"0 \(BatchNorm1d\).*GroupNorm")
    job.model[0].eval()
    made = job.made_private()
    epoch(job, *made)
    job.model.train()
    with pytest.raises(PrivacyError, match=r"0 \(BatchNorm1d\).*GroupNorm"):
        epoch(job, *made)
    assert not job.model[0].running_mean.any()


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(Job().records)


SAMPLERS = {
    "WeightedRandomSampler": lambda records: data.WeightedRandomSampler([1.0] * RECORDS, RECORDS),
    "SubsetRandomSampler": lambda records: data.SubsetRandomSampler(range(8)),
    "RandomSampler": lambda records: data.RandomSampler(records, num_samples=8),
    "DistributedSampler": lambda records: data.DistributedSampler(records, 2, 0),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_foreign_sampler_is_refused(name):
    job = Job()
    with pytest.raises(PrivacyError, match=name):
        job.made_private(data_loader=job.loader(sampler=SAMPLERS[name](job.records)))


def test_records_that_cannot_be_sampled_are_refused():
    with pytest.raises(PrivacyError, match="Stream is an IterableDataset"):
        Job().made_private(data_loader=data.DataLoader(Stream()))
    with pytest.raises(PrivacyError, match="poisson_sampling=False"):
        Job().made_private(noise_multiplier=1.0)


def test_an_optimizer_that_holds_other_parameters_is_refused():
    with pytest.raises(PrivacyError, match=r"Adam.*not the model's"):
        Job().made_private(optimizer=torch.optim.Adam(perceptron().parameters()))


def test_a_trainable_parameter_outside_the_model_is_refused():
    head = nn.Linear(CLASSES, CLASSES)
    job = Job(loss_of=lambda model, batch: F.cross_entropy(head(model(batch[0])), batch[1]))
    assert_refused(job, "not part of the model")


def on_the_original_loader(job, model, optimizer, loader):
    epoch(job, model, optimizer, job.loader())


def on_a_batch_of_ones_own(job, model, optimizer, loader):
    epoch(job, model, optimizer, (job.collate(job.records[:4]) for _ in loader))


def on_batches_listed_beforehand(job, model, optimizer, loader):
    epoch(job, model, optimizer, list(loader))


def without_backward(job, model, optimizer, loader):
    for _ in loader:
        optimizer.step()


@pytest.mark.parametrize(
    "loop",
    [
        on_the_original_loader,
        on_a_batch_of_ones_own,
        on_batches_listed_beforehand,
        without_backward,
    ],
)
@pytest.mark.parametrize("extra", [(), ("a name",)], ids=["tensors", "with text"])
@pytest.mark.filterwarnings("ignore:The loss uses the model on input")
def test_a_step_on_a_batch_that_our_loader_did_not_give_is_refused(loop, extra):
    job = Job(loss_of=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
    job.records = [(*record, *extra) for record in job.records]
    assert_refused(job, "private data loader gave last|skipped a batch", loop)


def test_a_second_step_on_one_batch_is_refused():
    job, engine = Job(), PrivacyEngine()
    model, optimizer, loader = job.made_private(engine)
    with pytest.raises(PrivacyError, match="private data loader gave last"):
        epoch(job, model, optimizer, (batch for batch in loader for _ in range(2)))
    assert len(engine.accountant) == 1


def test_accumulating_by_hand_is_refused():
    def accumulating(job, model, optimizer, loader):
        for batch in loader:
            job.loss_of(model, batch).backward()

    assert_refused(Job(), "BatchMemoryManager", accumulating)


def skipping_after_the_loss(job, model, optimizer, loader):
    for batch in loader:
        if not (loss := job.loss_of(model, batch)).isfinite():
            continue
        loss.backward()
        optimizer.step()


def skipping_before_the_model(job, model, optimizer, loader):
    epoch(job, model, optimizer, (b for b in loader if not math.isnan(b[0].sum().item())))


def ending_the_epoch(job, model, optimizer, loader):
    for _ in range(2):
        for batch in loader:
            if not job.loss_of(model, batch).isfinite():
                break


@pytest.mark.parametrize(
    "loop", [skipping_after_the_loss, skipping_before_the_model, ending_the_epoch]
)
def test_a_record_cannot_make_the_loop_skip_a_step(loop):
    job = Job()
    job.records[0][0][0] = math.nan
    assert_refused(job, "skipped a batch.*not finite counts as zero", loop)


def test_batches_may_be_passed_over_unseen_or_only_evaluated():
    job, engine = Job(), PrivacyEngine()
    model, optimizer, loader = job.made_private(engine)
    with torch.no_grad():
        assert all(job.loss_of(model, batch) > 0 for batch in loader)
    assert sum(len(inputs) for inputs, _ in loader) == RECORDS
    epoch(job, model, optimizer, itertools.islice(loader, 1, None))
    assert len(engine.accountant) == 2


def test_stepping_the_original_optimizer_moves_nothing_and_is_refused():
    def with_the_original(job, model, optimizer, loader):
        epoch(job, model, optimizer.original_optimizer, loader)

    assert_refused(Job(), "optimizer that make_private returned", with_the_original)


def test_only_our_own_memory_manager_splits_a_batch():
    from opacus.utils.batch_memory_manager import BatchMemoryManager as Theirs

    def split_by_opacus(job, model, optimizer, loader):
        with Theirs(data_loader=loader, max_physical_batch_size=2, optimizer=optimizer) as pieces:
            epoch(job, model, optimizer, pieces)

    assert_refused(Job(), "Import BatchMemoryManager from truetune.opacus", split_by_opacus)
    _, optimizer, _ = Job().made_private()
    with pytest.raises(PrivacyError, match="make_private returned"):
        BatchMemoryManager(
            data_loader=Job().loader(), max_physical_batch_size=2, optimizer=optimizer
        )


@pytest.mark.parametrize(
    "option",
    [
        {"clipping": "adaptive"},
        {"clipping": "per_layer"},
        {"max_grad_norm": 0},
        {"noise_multiplier": -1},
        {"loss_reduction": "none"},
        {"grad_sample_mode": "fast"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_cannot_be_honoured_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Job().made_private(**option)


def test_an_option_with_no_effect_says_so():
    with pytest.warns(UserWarning, match="noise_generator has no effect"):
        Job().made_private(noise_generator=torch.Generator())
    with pytest.warns(UserWarning, match="pin_memory has no effect"):
        Job().made_private(data_loader=Job().loader(pin_memory=True))
    with pytest.warns(UserWarning, match="'rdp' has no effect"):
        PrivacyEngine(accountant="rdp")
