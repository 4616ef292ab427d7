"""A loop as Opacus users write it, and the same steps by the definition."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

from truetune.opacus import PrivacyEngine

RECORDS, BATCH, WIDTH, CLASSES, WORDS = 12, 4, 6, 3, 17
MAX_NORM, RATE = 0.5, 0.3
STEPS = RECORDS // BATCH
ALL_TRACED = pytest.mark.filterwarnings("error:optimizer.step.. now takes")
MAY_FALL_BACK = pytest.mark.filterwarnings("ignore:optimizer.step.. now takes")


def class_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def vectors(*shape, count=RECORDS):
    generator = torch.Generator().manual_seed(1)
    shape = shape or (WIDTH,)
    return [(torch.randn(shape, generator=generator) * (1 + k % 3), k % 3) for k in range(count)]


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, CLASSES))


def sequences():
    generator = torch.Generator().manual_seed(2)
    lengths = [5, 2, 7, 3, 4, 4, 6, 2, 3, 7, 2, 5]
    return [torch.randint(4, WORDS, (length,), generator=generator) for length in lengths]


def padded(rows, filler=0):
    return nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=filler)


@dataclass
class Job:
    model: nn.Module = field(default_factory=perceptron)
    records: list = field(default_factory=vectors)
    loss_of: Callable = class_loss
    collate: Callable = default_collate

    def copy(self):
        return replace(self, model=copy.deepcopy(self.model))

    def loader(self, **options):
        return DataLoader(self.records, **{"batch_size": BATCH, **options}, collate_fn=self.collate)

    def made_private(self, engine=None, **options):
        """Unless told otherwise: the records in order, and no noise."""
        usual = {
            "module": self.model,
            "optimizer": torch.optim.SGD(self.model.parameters(), lr=RATE),
            "data_loader": self.loader(),
            "noise_multiplier": 0.0,
            "max_grad_norm": MAX_NORM,
            "poisson_sampling": False,
        }
        return (engine or PrivacyEngine()).make_private(**usual | options)


def epoch(job, model, optimizer, loader, after_step=lambda: None):
    turns = 0
    for batch in loader:
        optimizer.zero_grad()
        job.loss_of(model, batch).backward()
        optimizer.step()
        after_step()
        turns += 1
    assert turns == (len(loader) if isinstance(loader, DataLoader) else turns)


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def by_definition(job, steps=None, rate_at=lambda step: RATE, divisor=BATCH):
    """The weights after these steps, each a list of record numbers. `job` is left alone."""
    model = copy.deepcopy(job.model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    in_order = torch.arange(len(job.records)).view(-1, BATCH).tolist()
    for step, numbers in enumerate(in_order if steps is None else steps):
        sums = [torch.zeros_like(weight) for weight in weights]
        for number in numbers:
            loss = job.loss_of(model, job.collate([job.records[number]]))
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
            for total, gradient in zip(sums, gradients, strict=True):
                total += gradient * min(1, MAX_NORM / norm)
        with torch.no_grad():
            for weight, total in zip(weights, sums, strict=True):
                weight -= rate_at(step) * total / divisor
    return weights_of(model)


def assert_moved_alike(found, expected, start):
    assert (expected - start).norm() > 0.01
    assert (found - expected).norm() <= 2e-5 * (expected - start).norm()


def assert_follows_the_definition(job, **options):
    start, expected = weights_of(job.model), by_definition(job)
    epoch(job, *job.made_private(**options))
    assert_moved_alike(weights_of(job.model), expected, start)


def falls_back(cause):
    return pytest.warns(UserWarning, match=rf"step\(\) now takes.*{cause}")
