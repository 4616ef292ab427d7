"""With no noise and the same batches, both engines give the same weights."""

import numpy as np
import opacus
import pytest
import torch
from opacus.layers import DPLSTM, DPMultiheadAttention
from opacus.schedulers import ExponentialGradClip, ExponentialNoise, LambdaNoise
from torch import nn

from tests.compat.opacus.loops import (
    ALL_TRACED,
    CLASSES,
    WIDTH,
    WORDS,
    Job,
    assert_moved_alike,
    class_loss,
    epoch,
    perceptron,
    vectors,
    weights_of,
)
from truetune.opacus import PrivacyEngine

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    ALL_TRACED,
]
FORTY = 40  # ten steps


class Around(nn.Module):
    def __init__(self, layer, use):
        super().__init__()
        self.words, self.layer = nn.Embedding(WORDS, WIDTH), layer
        self.norm, self.head, self.use = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES), use

    def forward(self, ids):
        return self.head(self.norm(self.use(self.layer, self.words(ids))).mean(1))


def on_words(layer, use):
    return Job(Around(layer, use), [(torch.randint(WORDS, (5,)), k % 3) for k in range(FORTY)])


def convolutional():
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(16, CLASSES)
    return Job(nn.Sequential(*layers), vectors(2, 4, 4, count=FORTY))


JOBS = {
    "perceptron": lambda: Job(perceptron(), vectors(count=FORTY)),
    "convolutional": convolutional,
    "DPLSTM": lambda: on_words(DPLSTM(WIDTH, WIDTH, batch_first=True), lambda f, h: f(h)[0]),
    "DPMultiheadAttention": lambda: on_words(
        DPMultiheadAttention(WIDTH, 2, batch_first=True), lambda f, h: f(h, h, h)[0]
    ),
}


def assert_both_agree(job, train):
    start, theirs = weights_of(job.model), job.copy()
    train(theirs, opacus.PrivacyEngine())
    train(job, PrivacyEngine())
    assert_moved_alike(weights_of(job.model), weights_of(theirs.model), start)


@pytest.mark.parametrize("name", JOBS)
def test_ten_steps_give_the_same_weights(name):
    def train(job, engine):
        optimizer = torch.optim.SGD(job.model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
        epoch(job, *job.made_private(engine, optimizer=optimizer))

    torch.manual_seed(0)
    assert_both_agree(JOBS[name](), train)


@pytest.mark.parametrize("mode", ["hooks", "functorch", "ew", "ghost"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_each_mode_returns_what_opacus_returns(mode, reduction):
    def train(job, engine):
        criterion = nn.CrossEntropyLoss(reduction=reduction)
        options = {"grad_sample_mode": mode, "criterion": criterion, "loss_reduction": reduction}
        optimizer = torch.optim.Adam(job.model.parameters(), lr=0.01)
        model, optimizer, *rest, loader = job.made_private(engine, optimizer=optimizer, **options)
        assert len(rest) == (mode == "ghost")
        criterion = rest[0] if rest else criterion
        job.loss_of = lambda model, batch: criterion(model(batch[0]), batch[1])
        epoch(job, model, optimizer, loader)

    assert_both_agree(JOBS["perceptron"](), train)


def test_an_unwrapped_model_gets_hooks_that_can_be_cleaned_up():
    def train(job, engine):
        hooks, optimizer, loader = job.made_private(engine, wrap_model=False)
        epoch(job, job.model, optimizer, loader)
        hooks.cleanup()
        assert not any(module._forward_hooks for module in job.model.modules())

    assert_both_agree(JOBS["perceptron"](), train)


def test_schedulers_of_the_rate_and_the_clipping_norm_act_alike():
    def train(job, engine):
        model, optimizer, loader = job.made_private(engine)
        schedulers = [
            torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=11),
            ExponentialGradClip(optimizer, gamma=0.8),
        ]
        epoch(job, model, optimizer, loader, lambda: [each.step() for each in schedulers])

    assert_both_agree(JOBS["perceptron"](), train)


def test_a_noise_schedule_is_accounted_as_opacus_accounts_it():
    def spent(engine):
        job = JOBS["perceptron"]()
        made = job.made_private(engine, noise_multiplier=2.0, poisson_sampling=True)
        scheduler = ExponentialNoise(made[1], gamma=0.7)
        for _ in range(3):
            epoch(job, *made)
            scheduler.step()
        return engine.accountant.history, engine.get_epsilon(1e-5)

    (our_history, ours), (history, theirs) = spent(PrivacyEngine()), spent(opacus.PrivacyEngine())
    assert our_history == history
    assert ours == pytest.approx(theirs, abs=0.02)


def decay(epoch):
    return np.exp(-epoch / 10)


def test_a_checkpoint_of_opacus_loads_with_its_optimizer_and_schedulers(tmp_path):
    def started(job, engine):
        adam = torch.optim.Adam(job.model.parameters())
        made = job.made_private(engine, optimizer=adam, noise_multiplier=1.0, poisson_sampling=True)
        return made, {
            "path": tmp_path / "c.pt",
            "module": made[0],
            "optimizer": made[1],
            "noise_scheduler": LambdaNoise(made[1], noise_lambda=decay),
            "grad_clip_scheduler": ExponentialGradClip(made[1], gamma=0.8),
        }

    theirs, engine = Job(), opacus.PrivacyEngine()
    made, parts = started(theirs, engine)
    parts["noise_scheduler"].step()
    epoch(theirs, *made)
    engine.save_checkpoint(**parts)

    job, ours = Job(loss_of=class_loss), PrivacyEngine()
    (model, optimizer, _), parts = started(job, ours)
    ours.load_checkpoint(**parts)
    assert torch.equal(weights_of(model), weights_of(theirs.model))
    assert parts["noise_scheduler"].last_epoch == 1
    assert optimizer.state_dict()["state"][0]["step"] == 3
    assert ours.get_epsilon(1e-5) == pytest.approx(engine.get_epsilon(1e-5), abs=0.02)
