"""Loops that other people wrote take the reference's steps, and as many as an ordinary run."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from opacus.validators import ModuleValidator
from torch import nn
from torch.utils.data import DataLoader
from transformers import ResNetConfig, ResNetForImageClassification

from tests.compat.opacus.loops import (
    ALL_TRACED,
    BATCH,
    MAX_NORM,
    MAY_FALL_BACK,
    RATE,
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
from tests.compat.opacus.test_steps import JOBS
from truetune.opacus import BatchMemoryManager, PrivacyEngine

EITHER_PATH = pytest.mark.parametrize(
    "kind", [pytest.param("traced", marks=ALL_TRACED), pytest.param("singles", marks=MAY_FALL_BACK)]
)


class Lit(lightning.LightningModule):
    def __init__(self, job, optimizer_of):
        super().__init__()
        self.net, self.optimizer_of, self.calls = job.model, optimizer_of, 0

    def training_step(self, batch, index):
        self.calls += 1
        logits = self.net(batch[0].view(batch[0].size(0), -1))
        accuracy = (logits.argmax(1) == batch[1]).float().mean().item()
        self.log("accuracy", accuracy, on_epoch=True)
        loss = F.cross_entropy(logits, batch[1])
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return {"loss": loss, "accuracy": accuracy}

    def configure_optimizers(self):
        optimizer = self.optimizer_of(self)
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": halving, "interval": "step"}]


def fit(module, loader, folder, epochs=2, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, default_root_dir=folder, **quiet
    )
    trainer.fit(module, loader, **options)
    return trainer


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.parametrize("place", ["before fit", "in configure_optimizers", "with a manager"])
@EITHER_PATH
def test_lightning_takes_every_step(kind, place, tmp_path):
    job, engine, turns = JOBS[kind](), PrivacyEngine(), 2 if place == "with a manager" else 1
    in_order = 2 * torch.arange(STEPS * BATCH).view(-1, BATCH).tolist()
    expected = by_definition(job, in_order, lambda step: RATE * 0.5 ** (turns * (step + 1) - 1))
    start, loader = weights_of(job.model), job.loader()
    if place == "in configure_optimizers":
        module = Lit(job, lambda lit: job.made_private(engine, module=lit, data_loader=loader)[1])
    else:
        _, optimizer, loader = job.made_private(engine)
        module = Lit(job, lambda _: optimizer)
    if place == "with a manager":
        manager = BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=2, optimizer=optimizer
        )
        loader = manager.__enter__()
    trainer = fit(module, loader, tmp_path)
    assert len(engine.accountant) == 2 * STEPS
    assert trainer.global_step == module.calls == 2 * STEPS * turns
    assert_moved_alike(weights_of(job.model), expected, start)


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_lightnings_own_checkpoint_keeps_the_steps_taken(tmp_path):
    def run(epochs, **options):
        job, engine = Job(), PrivacyEngine()
        private = {"noise_multiplier": 1.0, "poisson_sampling": True}
        module = Lit(job, lambda lit: job.made_private(engine, module=lit, **private)[1])
        return fit(module, job.loader(), tmp_path, epochs, **options), engine

    trainer, _ = run(1)
    _, engine = run(2, ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert engine.accountant.history == [(1.0, 1 / STEPS, 2 * STEPS)]


@pytest.mark.parametrize("order", ["make_private first", "prepare first"])
@EITHER_PATH
def test_accelerate_takes_every_step(kind, order, request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(True))
    job, engine, accelerator = JOBS[kind](), PrivacyEngine(), Accelerator(cpu=True)
    start, expected = weights_of(job.model), by_definition(job)
    if order == "make_private first":
        model, optimizer, loader = accelerator.prepare(*job.made_private(engine))
    else:
        plain = job.model, torch.optim.SGD(job.model.parameters(), lr=RATE), job.loader()
        given = zip(
            ("module", "optimizer", "data_loader"), accelerator.prepare(*plain), strict=True
        )
        model, optimizer, loader = job.made_private(engine, **dict(given))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(class_loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    assert len(engine.accountant) == STEPS
    assert_moved_alike(weights_of(model), expected, start)


class CheckingCritic(nn.Sequential):
    def forward(self, inputs):
        assert inputs.isfinite().all()
        return super().forward(inputs)


def gan(kind):
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid(), nn.Flatten(0)
    critic = (nn.Sequential if kind == "traced" else CheckingCritic)(*layers)
    return nn.Sequential(nn.Linear(BATCH, WIDTH), nn.Tanh()), critic


def train_gan(generator, critic, loader, critics_step, generator_goes_first):
    """The noise is as wide as the batch is long, so the two sizes could be confused."""
    optimizer, criterion = torch.optim.SGD(generator.parameters(), lr=RATE), nn.BCELoss()

    def generators_step(fake):
        optimizer.zero_grad()
        criterion(critic(fake), torch.ones(len(fake))).backward()
        optimizer.step()

    noise_seeds = iter(range(STEPS))  # One more iteration would exhaust it.
    for real, _ in loader:
        torch.manual_seed(next(noise_seeds))
        count = real.size(0)
        fake = generator(torch.randn(count, BATCH))
        if generator_goes_first:
            generators_step(fake)
        critics_step(real, fake.detach())
        if not generator_goes_first:
            generators_step(fake)
    assert next(noise_seeds, None) is None
    return weights_of(generator), weights_of(critic)


def critics_loss(critic, real, fake):
    count = real.size(0)
    ones = torch.full((count,), 1.0)
    output = critic(real)
    on_real = F.binary_cross_entropy(output, ones)
    belief = output.mean().item()
    on_fake = F.binary_cross_entropy(critic(fake), torch.zeros(count))
    assert 0 < belief < 1
    return on_real + on_fake


@pytest.mark.parametrize("generator_goes_first", [False, True])
@EITHER_PATH
def test_a_gan_takes_the_references_steps(kind, generator_goes_first):
    def by_hand(real, fake):
        weights = list(critic.parameters())
        rows = zip(real.split(1), fake.split(1), strict=True)
        for parts in [torch.autograd.grad(critics_loss(critic, *row), weights) for row in rows]:
            factor = min(1, MAX_NORM / torch.cat([part.flatten() for part in parts]).norm())
            for weight, part in zip(weights, parts, strict=True):
                weight.data -= RATE * factor * part / BATCH

    def private(real, fake):
        optimizer.zero_grad()
        critics_loss(critic, real, fake).backward()
        optimizer.step()

    generator, critic = gan(kind)
    start = weights_of(generator), weights_of(critic)
    expected = train_gan(generator, critic, Job().loader(), by_hand, generator_goes_first)
    generator, critic = gan(kind)
    critic, optimizer, loader = Job(critic).made_private()
    found = train_gan(generator, critic, loader, private, generator_goes_first)
    for each in zip(found, expected, start, strict=True):
        assert_moved_alike(*each)


@pytest.mark.parametrize("size", [1, BATCH])
def test_the_usual_fp16_loop_clips_unscaled_gradients_and_skips_no_step(size):
    job, engine, scaler = Job(), PrivacyEngine(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    job.loss_of = lambda model, batch: class_loss(model, batch) / 4  # Only some are clipped.
    steps = torch.arange(len(job.records)).view(-1, size).tolist()
    start, expected = weights_of(job.model), by_definition(job, steps, divisor=size)
    model, optimizer, loader = job.made_private(engine, data_loader=job.loader(batch_size=size))
    for batch in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = job.loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert len(engine.accountant) == len(steps)
    assert (weights_of(model) - expected).norm() < 0.01 * (expected - start).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_was_loaded_in_bf16_trains_in_fp32(dtype):
    job = Job(records=[(inputs.to(dtype), label) for inputs, label in vectors()])
    job.model.bfloat16()
    plain = Job(copy.deepcopy(job.model).float(), [(x.float(), y) for x, y in job.records])
    start, expected = weights_of(plain.model), by_definition(plain)
    with pytest.warns(UserWarning, match="converted to float32"):
        made = job.made_private()
    epoch(job, *made)
    assert_moved_alike(weights_of(job.model), expected, start)


@ALL_TRACED
def test_a_resnet_is_made_compatible_as_opacus_does_it():
    config = ResNetConfig(embedding_size=8, hidden_sizes=[48], depths=[1], layer_type="basic")
    model = ResNetForImageClassification(config).train()
    ours, theirs = PrivacyEngine.get_compatible_module(model), ModuleValidator.fix(model)
    assert str(ours) == str(theirs) != str(model)
    job = Job(ours, vectors(3, 16, 16, count=4), lambda m, b: m(b[0], labels=b[1] % 2).loss)
    start, expected = weights_of(ours), by_definition(job)
    epoch(job, *job.made_private(data_loader=DataLoader(job.records, BATCH)))
    assert (weights_of(ours) - expected).norm() < 1e-3 * (expected - start).norm()
