"""What the loader draws, what the optimizer adds and what the accountant counts belong together."""

import copy
import io
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.compat.opacus.loops import (
    BATCH,
    CLASSES,
    MAX_NORM,
    MAY_FALL_BACK,
    RATE,
    RECORDS,
    STEPS,
    WIDTH,
    Job,
    assert_moved_alike,
    by_definition,
    class_loss,
    epoch,
    vectors,
    weights_of,
)
from truetune.errors import InputError, PrivacyError
from truetune.opacus import BatchMemoryManager, PrivacyEngine
from truetune.privacy.mechanism import Mechanism

pytestmark = MAY_FALL_BACK


class Unfollowable(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, CLASSES)

    def forward(self, inputs):
        assert inputs.isfinite().all()
        return super().forward(inputs)


JOBS = {"traced": Job, "singles": lambda: Job(Unfollowable())}


@pytest.fixture
def draws(monkeypatch):
    """The Poisson draws as they are made. The second of a run is made empty."""
    made, draw = [], Mechanism.sample

    def noted(*arguments):
        numbers = draw(*arguments)[: 0 if len(made) == 1 else None]
        made.append(numbers.tolist())
        return numbers

    monkeypatch.setattr(Mechanism, "sample", noted)
    return made


@pytest.mark.parametrize("most", [None, 1, 3])
@pytest.mark.parametrize("kind", JOBS)
def test_poisson_steps_follow_the_definition_however_they_are_cut(kind, most, draws):
    job, engine = JOBS[kind](), PrivacyEngine()
    before, sizes = job.copy(), []
    job.loss_of = lambda model, batch: sizes.append(len(batch[1])) or class_loss(model, batch)
    model, optimizer, loader = job.made_private(engine, poisson_sampling=True)
    for _ in range(3):
        manager = BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=most or RECORDS, optimizer=optimizer
        )
        with manager as pieces:
            epoch(job, model, optimizer, pieces if most else loader)
    assert len(engine.accountant) == len(draws) == 3 * STEPS
    assert 1 <= min(sizes) <= max(sizes) <= (most or RECORDS)
    assert_moved_alike(weights_of(model), by_definition(before, draws), weights_of(before.model))


@pytest.mark.parametrize("held_by", ["private", "original"])
@pytest.mark.parametrize("kind", JOBS)
def test_a_scheduler_counts_steps_however_they_are_computed(kind, held_by):
    job = JOBS[kind]()
    start, expected = weights_of(job.model), by_definition(job, rate_at=lambda k: RATE * 0.5**k)
    original = torch.optim.SGD(job.model.parameters(), lr=RATE)
    if held_by == "original":
        scheduler = torch.optim.lr_scheduler.ExponentialLR(original, 0.5)
    model, optimizer, loader = job.made_private(optimizer=original)
    if held_by == "private":
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    epoch(job, model, optimizer, loader, scheduler.step)
    assert scheduler.last_epoch == STEPS
    assert_moved_alike(weights_of(model), expected, start)


@pytest.mark.parametrize("kind", JOBS)
def test_every_weight_gets_the_stated_noise_once_a_step(kind):
    job = JOBS[kind]()
    job.model.unused = nn.Parameter(torch.zeros(40_000))
    epoch(job, *job.made_private(noise_multiplier=1.5, poisson_sampling=True))
    expected = RATE * 1.5 * MAX_NORM / BATCH * STEPS**0.5
    assert job.model.unused.std().item() == pytest.approx(expected, rel=0.03)


def test_a_summed_loss_is_not_divided_and_noise_fits_the_norm_that_was_clipped_to():
    job, engine = Job(), PrivacyEngine()
    job.model.unused = nn.Parameter(torch.zeros(40_000))
    model, optimizer, loader = job.made_private(
        engine, noise_multiplier=1.5, poisson_sampling=True, loss_reduction="sum"
    )
    for batch in loader:
        optimizer.max_grad_norm = MAX_NORM / 100
        class_loss(model, batch).backward()
        optimizer.step()
        optimizer.max_grad_norm = MAX_NORM
    expected = RATE * 1.5 * MAX_NORM * STEPS**0.5
    assert job.model.unused.std().item() == pytest.approx(expected, rel=0.03)
    assert engine.accountant.history == [(1.5, 1 / STEPS, STEPS)]


def test_a_known_seed_fixes_neither_the_draws_nor_the_noise(draws):
    def run():
        job = Job(records=vectors(count=80))
        job.model.unused = nn.Parameter(torch.zeros(3))
        torch.manual_seed(42)
        epoch(job, *job.made_private(noise_multiplier=1.0, poisson_sampling=True))
        return job.model.unused

    assert not torch.equal(run(), run())
    assert draws[2:20] != draws[22:]


def test_the_target_epsilon_is_met_after_the_epochs_asked_for():
    job, engine = Job(), PrivacyEngine()
    made = engine.make_private_with_epsilon(
        module=job.model,
        optimizer=torch.optim.SGD(job.model.parameters(), lr=RATE),
        data_loader=job.loader(shuffle=True),
        target_epsilon=3,
        target_delta=1e-5,
        epochs=4,
        max_grad_norm=1.0,
    )
    assert engine.get_epsilon(1e-5) == 0
    for _ in range(4):
        epoch(job, *made)
    assert 2.97 < engine.get_epsilon(1e-5) <= 3


def test_the_target_epsilon_also_covers_the_steps_already_taken():
    job, engine = Job(), PrivacyEngine()
    epoch(job, *job.made_private(engine, noise_multiplier=2.0, poisson_sampling=True))
    options = {"module": job.model, "optimizer": torch.optim.SGD(job.model.parameters(), lr=RATE)}
    options |= {"data_loader": job.loader(), "epochs": 1, "max_grad_norm": 1.0}
    options |= {"target_epsilon": 2, "target_delta": 1e-5}
    epoch(job, *engine.make_private_with_epsilon(**options))
    assert 1.98 < engine.get_epsilon(1e-5) <= 2
    with pytest.raises(PrivacyError, match="leaves nothing of 2"):
        engine.make_private_with_epsilon(**options)


def with_a_target(job, engine):
    optimizer = torch.optim.SGD(job.model.parameters(), lr=RATE)
    options = {"target_epsilon": 1, "target_delta": 1e-5, "epochs": 2, "max_grad_norm": 1.0}
    return engine.make_private_with_epsilon(
        module=job.model, optimizer=optimizer, data_loader=job.loader(), **options
    )


@pytest.mark.parametrize("noise_factor", [1, 0.8])
def test_the_first_step_past_the_target_is_refused(noise_factor):
    job, engine = Job(), PrivacyEngine()
    made = with_a_target(job, engine)
    epoch(job, *made)
    made[1].noise_multiplier *= noise_factor
    weights = []
    with pytest.raises(PrivacyError, match="more than target_epsilon=1"):
        [epoch(job, *made, lambda: weights.append(weights_of(job.model))) for _ in range(2)]
    assert len(engine.accountant) == (2 * STEPS if noise_factor == 1 else STEPS + 1)
    assert engine.get_epsilon(1e-5) <= 1
    assert torch.equal(weights[-1], weights_of(job.model))


def test_an_optimizers_state_carries_the_steps_into_a_new_engine():
    job, engine, later = Job(), PrivacyEngine(), PrivacyEngine()
    made = with_a_target(job, engine)
    epoch(job, *made)
    with_a_target(Job(), later)[1].load_state_dict(made[1].state_dict())
    assert later.accountant.history == engine.accountant.history


@pytest.mark.parametrize("most", [1, 2])
def test_a_loop_that_stops_at_the_managers_length_takes_every_step(most):
    job, engine, sizes = Job(records=vectors(count=40)), PrivacyEngine(), []
    job.loss_of = lambda model, batch: sizes.append(len(batch[1])) or class_loss(model, batch)
    model, optimizer, loader = job.made_private(engine, poisson_sampling=True, noise_multiplier=1)
    manager = BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=most, optimizer=optimizer
    )
    counts = []
    with manager as parts:
        batches = itertools.islice(parts, len(parts))
        epoch(job, model, optimizer, batches, lambda: counts.append(len(engine.accountant)))
    assert max(sizes) <= most
    # Each step takes as many iterations as any other, so a scheduler cannot tell what was drawn.
    assert counts == [(turn + 1) * 10 // len(parts) for turn in range(len(parts))]


@pytest.mark.parametrize("method", ["auto", "reference"])
def test_each_tensor_may_have_a_norm_of_its_own(method):
    job, norms = Job(), [0.05, 0.2, 0.4, 0.1, 0.3]
    job.model.append(nn.Identity()).unused = nn.Parameter(torch.zeros(40_000))
    weights, expected = list(job.model.parameters())[::-1], []
    for record in job.records:
        loss = class_loss(job.model, job.collate([record]))
        parts = torch.autograd.grad(loss, weights, materialize_grads=True)
        expected.append([g * min(1, n / g.norm()) for g, n in zip(parts, norms, strict=True)])
    options = {"optimizer": torch.optim.SGD(weights, lr=0), "loss_reduction": "sum"}
    options |= {"data_loader": job.loader(batch_size=RECORDS), "poisson_sampling": True}
    options |= {"clipping": "per_layer", "max_grad_norm": norms}
    made = job.made_private(PrivacyEngine(gradient_method=method), **options)
    epoch(job, *made)
    for weight, *parts in zip(weights, *expected, strict=True):
        torch.testing.assert_close(weight.grad, sum(parts))
    made[1].noise_multiplier = 2.0
    epoch(job, *made)
    assert job.model.unused.grad.std().item() == pytest.approx(2 * np.linalg.norm(norms), rel=0.03)


def test_workers_fetch_the_same_steps():
    job = Job()
    start, expected = weights_of(job.model), by_definition(job)
    epoch(job, *job.made_private(data_loader=job.loader(num_workers=1)))
    assert_moved_alike(weights_of(job.model), expected, start)


@pytest.mark.parametrize("kind", JOBS)
def test_looking_at_a_batch_and_evaluating_between_steps_change_nothing(kind):
    job = JOBS[kind]()
    start, expected = weights_of(job.model), by_definition(job)
    model, optimizer, loader = job.made_private()
    inputs, _ = next(iter(loader))
    assert inputs.mean().item() != 0

    def evaluate():
        with torch.no_grad():
            assert F.softmax(model(torch.ones(5, WIDTH)), 1).sum().item() == pytest.approx(5)

    epoch(job, model, optimizer, loader, evaluate)
    assert_moved_alike(weights_of(model), expected, start)


def test_a_loop_left_in_the_middle_of_a_step_leaves_torch_as_it_was():
    job = Job()
    model, _, loader = job.made_private()
    for batch in loader:
        job.loss_of(model, batch)
        break
    other = Job()
    other.loss_of(other.model, other.collate(other.records)).backward()
    assert all(weight.grad is not None for weight in other.model.parameters())


def test_a_loop_that_counts_its_own_steps_gets_them():
    job = Job()
    start, expected = weights_of(job.model), by_definition(job, [range(4), range(4, 8)])
    model, optimizer, loader = job.made_private()
    epoch(job, model, optimizer, itertools.islice(loader, 2))
    assert_moved_alike(weights_of(model), expected, start)


def test_the_model_keeps_its_class_and_keys_and_can_be_copied():
    job = Job()
    keys = list(job.model.state_dict())
    model, optimizer, loader = job.made_private()
    epoch(job, model, optimizer, loader)
    assert model is job.model
    assert type(model) is nn.Sequential
    assert list(model.state_dict()) == keys
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(twin(torch.ones(1, WIDTH)), model(torch.ones(1, WIDTH)))


def test_a_run_resumed_from_a_checkpoint_equals_one_that_never_stopped(tmp_path):
    def started():
        job, engine = Job(), PrivacyEngine()
        optimizer = torch.optim.Adam(job.model.parameters(), lr=0.05)
        return job, engine, job.made_private(engine, optimizer=optimizer)

    job, engine, made = started()
    epoch(job, *made)
    parts = {"path": tmp_path / "c.pt", "module": made[0], "optimizer": made[1]}
    engine.save_checkpoint(**parts, checkpoint_dict={"epoch": 1})
    epoch(job, *made)

    resumed, later, again = started()
    extras = later.load_checkpoint(path=tmp_path / "c.pt", module=again[0], optimizer=again[1])
    epoch(resumed, *again)
    assert extras["epoch"] == 1
    assert torch.equal(weights_of(resumed.model), weights_of(job.model))
    assert later.accountant.history == engine.accountant.history


def test_going_back_to_a_checkpoint_forgets_no_step(tmp_path):
    job, engine = Job(), PrivacyEngine()
    made = job.made_private(engine, noise_multiplier=1.0, poisson_sampling=True)
    epoch(job, *made)
    engine.save_checkpoint(path=tmp_path / "best.pt", module=job.model)
    epoch(job, *made)
    engine.load_checkpoint(path=tmp_path / "best.pt", module=job.model)
    assert len(engine.accountant) == 2 * STEPS


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_runs_no_code_unless_the_caller_allows_it(tmp_path):
    marker, parts = tmp_path / "marker", {"path": tmp_path / "c.pt", "module": Job().model}
    PrivacyEngine().save_checkpoint(**parts, checkpoint_dict={"extra": MakesAFile(marker)})
    for options in (None, {"map_location": "cpu"}, {"weights_only": None}):
        with pytest.raises(InputError, match=r'c\.pt holds more.*"weights_only": False'):
            PrivacyEngine().load_checkpoint(**parts, torch_load_kwargs=options)
    assert not marker.exists()
    PrivacyEngine().load_checkpoint(**parts, torch_load_kwargs={"weights_only": False})
    assert marker.exists()


def test_a_checkpoint_may_hold_numpy_scalars(tmp_path):
    extras = {"accuracy": np.float32(0.5), "best": np.float64(0.25), "epoch": np.int64(3)}
    parts = {"path": tmp_path / "c.pt", "module": Job().model}
    PrivacyEngine().save_checkpoint(**parts, checkpoint_dict=extras)
    allowed = set(torch.serialization.get_safe_globals())
    loaded = PrivacyEngine().load_checkpoint(**parts)
    assert {key: loaded[key] for key in extras} == extras
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_file_of_weights_alone_or_of_a_later_format_is_refused(tmp_path):
    model, path = Job().model, tmp_path / "c.pt"
    torch.save(model.state_dict(), path)
    with pytest.raises(InputError, match="no record of the privacy spent"):
        PrivacyEngine().load_checkpoint(path=path, module=model)
    PrivacyEngine().save_checkpoint(path=path, module=model)
    torch.save(torch.load(path) | {"truetune_format_version": 2}, path)
    with pytest.raises(InputError, match="format 2"):
        PrivacyEngine().load_checkpoint(path=path, module=model)
