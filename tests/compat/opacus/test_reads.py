"""What a loop reads from its batch into Python is followed, or the loop is refused."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.compat.opacus.loops import (
    ALL_TRACED,
    BATCH,
    CLASSES,
    MAY_FALL_BACK,
    WIDTH,
    Job,
    assert_follows_the_definition,
    assert_moved_alike,
    by_definition,
    class_loss,
    epoch,
    padded,
    sequences,
    vectors,
    weights_of,
)
from tests.compat.opacus.test_losses import Tagger
from tests.compat.opacus.test_refusals import assert_refused
from tests.gradients.small import collector
from truetune.opacus import BatchMemoryManager, PrivacyEngine

TRACED, traced = collector()
REPLAYED, replayed = collector()
REFUSED, refused = collector()
TEACHER = nn.Sequential(nn.Linear(WIDTH, CLASSES), nn.BatchNorm1d(CLASSES)).eval()


@traced
def flattened_by_size(model, x, y):
    return F.cross_entropy(model(x.view(x.size(0), -1)), y)


@traced
def unpacked_shape(model, x, y):
    rows, width = x.shape
    logits = model(x.view(rows, 2, width // 2).reshape(rows, -1))
    return F.cross_entropy(logits.view(-1, logits.size(-1)) / math.sqrt(logits.shape[1]), y)


@traced
def product_of_sizes(model, x, y):
    rows, width = x.shape
    return F.cross_entropy(model(x.view(rows * width).view(-1, WIDTH)), y)


@traced
def a_constant_that_equals_the_size(model, x, y):
    return F.cross_entropy(model((x * BATCH).view(len(x), -1)), y) / BATCH


@traced
def targets_made_by_size(model, x, y):
    count = len(x)
    return F.mse_loss(model(x), torch.full((count, CLASSES), 0.5))


@traced
def logged_between_terms(model, x, y):
    logits = model(x)
    first, seen = F.cross_entropy(logits, y), []
    accuracy = (logits.argmax(1) == y).float().mean().item()
    seen.append(first.item() * len(y))
    print(f"{first:.2f} {accuracy} {logits}")
    return first + 0.1 * logits.square().mean()


def loss_and_accuracy(logits, y):
    return F.cross_entropy(logits, y), (logits.argmax(1) == y).sum().item() / len(y)


@traced
def a_helper_returns_a_metric(model, x, y):
    loss, _ = loss_and_accuracy(model(x), y)
    return loss / 2


@traced
def checked_first(model, x, y):
    if len(x) == 0 or x.isnan().any():
        raise ValueError("a bad batch")
    assert x.shape[0] == y.shape[0]
    return F.cross_entropy(model(x), y) * 2


@traced
def distilled_from_a_teacher(model, x, y):
    with torch.no_grad():
        targets = TEACHER(x).softmax(1)
    return F.cross_entropy(model(x), targets)


@traced
def picked_by_a_range(model, x, y):
    return -model(x).log_softmax(1)[range(len(y)), y].mean()


@traced
def a_table_as_long_as_the_batch(model, x, y):
    print(len(x))
    return F.mse_loss(model(x), torch.eye(BATCH)[y, :CLASSES])


@traced
def a_size_after_an_equal_constant(model, x, y):
    return F.cross_entropy(model(x * torch.ones(BATCH, len(x), WIDTH).mean(0)), y)


@traced
def a_size_in_an_inner_loop(model, x, y):
    count, loss = len(x), 0
    for scale in (1, 2):
        loss = loss + F.cross_entropy(model(x.view(count, -1) * scale), y)
    return loss


@traced
def a_warning_between_terms(model, x, y):
    loss = F.cross_entropy(model(x), y)
    if loss.item() > 1.1:
        print("a large loss")
    return loss / 2


def summed_over(count, logits, y):
    return F.cross_entropy(logits.view(count, -1), y, reduction="sum") / count


@replayed
def a_helper_uses_the_size_twice(model, x, y):
    return summed_over(len(x), model(x), y)


class Targets:
    def loss(self, logits):
        self.count = len(logits)
        return self.error(logits)

    def error(self, logits):
        return (logits - torch.ones(self.count, CLASSES)).square().sum() / self.count


@replayed
def a_size_kept_on_self(model, x, y):
    return Targets().loss(model(x))


@replayed
def a_mean_plus_a_sum(model, x, y):
    logits = model(x)
    return F.cross_entropy(logits, y).sqrt() + 0.1 * logits.square().sum()


class Scaled(nn.Module):
    def __init__(self, factors=None):
        super().__init__()
        self.register_buffer("factors", torch.ones(CLASSES) if factors is None else factors)
        self.scale = 1

    def forward(self, logits, y):
        self.scale += 1
        return F.cross_entropy(logits * self.factors * self.scale, y)


@replayed
def a_criterion_with_state(model, x, y):
    criterion = Scaled()
    first, criterion.scale = criterion(model(x), y), 0.5
    return first + criterion(model(x), y)


@replayed
def a_criterion_built_from_the_batch(model, x, y):
    return Scaled(1.0 + F.one_hot(y, CLASSES))(model(x), y)


@replayed
def summed_into_a_tensor(model, x, y):
    total = torch.zeros(())
    for scale in (1.0, 2.0):
        total += F.cross_entropy(model(x * scale), y)
    return total


@replayed
def written_through_a_view(model, x, y):
    x = x.clone()
    x[:, :2].mul_(3)
    return F.cross_entropy(model(x), y)


@replayed
def divided_by_the_length(model, x, y):
    return (F.cross_entropy(model(x), y, reduction="none") * BATCH).sum() / len(y)


@replayed
def weighted_by_position(model, x, y):
    weights = torch.arange(len(y)) + 1.0
    return (F.cross_entropy(model(x), y, reduction="none") * weights).mean()


@replayed
def a_distribution(model, x, y):
    return -torch.distributions.Categorical(logits=model(x)).log_prob(y).mean()


@replayed
def through_the_models_parts(model, x, y):
    return F.cross_entropy(model[2](model[0](x).relu()), y)


@replayed
def a_branch_that_every_example_takes(model, x, y):
    if x.isfinite().all():
        x = x * 2
    return F.cross_entropy(model(x), y)


@replayed
def a_gradient_penalty(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


@refused
def scaled_by_a_statistic(model, x, y):
    largest = x.abs().max().item()
    return F.cross_entropy(model(x / math.sqrt(largest)), y)


@refused
def normalised_by_itself(model, x, y):
    loss = F.cross_entropy(model(x), y)
    return loss / float(loss.detach())


@refused
def a_statistic_by_way_of_a_list(model, x, y):
    means = []
    means.append(x.mean().item())
    return F.cross_entropy(model(x - torch.tensor(means)), y)


@refused
def a_statistic_from_a_helper(model, x, y):
    loss, accuracy = loss_and_accuracy(model(x), y)
    return loss * (1.5 - accuracy)


@refused
def centred_by_numpy(model, x, y):
    centred = torch.from_numpy(x.numpy() - x.numpy().mean(0))
    return F.cross_entropy(model(centred), y)


@refused
def changed_through_numpy(model, x, y):
    values = x.numpy()
    values -= np.mean(values)
    return F.cross_entropy(model(x), y)


@refused
def a_branch_on_the_batch(model, x, y):
    if (y == 1).any():
        x = x * 2
    return F.cross_entropy(model(x), y)


@refused
def a_branch_on_the_size(model, x, y):
    weight = 2.0 if len(y) > 1 else 0.5
    return F.cross_entropy(model(x), y) * weight


@refused
def arithmetic_on_the_size(model, x, y):
    weight = 0.1 / len(y)
    return F.cross_entropy(model(x), y, reduction="sum") * weight


@refused
def a_loop_over_the_examples(model, x, y):
    return sum(F.cross_entropy(model(row), label) for row, label in zip(x, y, strict=True))


@refused
def an_inner_loop_that_may_end_early(model, x, y):
    for _ in range(2):
        if (y == 1).any():
            break
        x = x * 2
    return F.cross_entropy(model(x), y)


@refused
def a_statistic_for_the_next_round(model, x, y):
    scale = 1.0
    for _ in range(2):
        x = x / scale
        scale = x.abs().max().item()
    return F.cross_entropy(model(x), y)


@refused
def a_statistic_in_a_closure(model, x, y):
    def scaled(inputs):
        return inputs / largest

    largest = x.abs().max().item()
    return F.cross_entropy(model(scaled(x)), y)


@refused
def a_name_that_becomes_a_tensor(model, x, y):
    counts = np.bincount(y.numpy(), minlength=CLASSES)
    counts = torch.tensor(counts)
    return (F.cross_entropy(model(x), y, reduction="none") / counts[y]).mean()


def averaged_over(count, logits, y):
    return F.cross_entropy(logits.view(count, -1), y, reduction="sum") * (1 / count)


@refused
def arithmetic_on_the_size_in_a_helper(model, x, y):
    return averaged_over(len(x), model(x), y)


@refused
def a_statistic_on_a_criterion(model, x, y):
    criterion = Scaled()
    criterion.scale = x.max().item()
    return criterion(model(x), y)


@refused
def a_criterion_built_from_a_statistic(model, x, y):
    criterion = nn.CrossEntropyLoss(label_smoothing=(y == 1).float().mean().item())
    return criterion(model(x), y)


class Peak:
    def observe(self, value):
        self.value = value


@refused
def a_statistic_through_a_method(model, x, y):
    peak = Peak()
    peak.observe(x.max().item())
    return F.cross_entropy(model(x) * peak.value, y)


@refused
def a_statistic_through_numpy_in_place(model, x, y):
    scales = np.ones(CLASSES)
    np.multiply(scales, x.max().item(), out=scales)
    return F.cross_entropy(model(x) * torch.from_numpy(scales).to(x), y)


def two_losses(model, x, y):
    logits = model(x)
    return F.cross_entropy(logits, y), logits.square().mean()


@refused
def one_of_two_losses_by_a_test(model, x, y):
    first, second = two_losses(model, x, y)
    if x[:, 0].mean() > 0:
        return first
    return second


@refused
def one_of_two_losses_by_a_number(model, x, y):
    first, second = two_losses(model, x, y)
    level = x[:, 0].mean().item()
    loss = first if level > 0 else second
    return loss  # noqa: RET504


@refused
def one_of_two_losses_by_an_index(model, x, y):
    losses = two_losses(model, x, y)
    return losses[int(x[:, 0].mean() > 0)]


@refused
def a_last_term_that_the_batch_leaves_out(model, x, y):
    loss, term = two_losses(model, x, y)
    if x[:, 0].std(correction=0) == 0:
        loss = loss + term
    return loss


@traced
def logged_if_it_is_high(model, x, y):
    loss, peak = F.cross_entropy(model(x), y), Peak()
    if loss.item() > 1:
        highest = loss.item()
        peak.observe(highest)
    return loss


FILLED = torch.ones(CLASSES)


@refused
def a_statistic_filled_in(model, x, y):
    FILLED.fill_(x.max().item())
    return F.cross_entropy(model(x) * FILLED, y)


@refused
def mapped_over_the_examples(model, x, y):
    return torch.vmap(lambda row: row.square().sum())(model(x)).mean()


class Largest(nn.Module):
    def forward(self, x):
        return x.abs().max().item()


@refused
def a_statistic_from_a_module(model, x, y):
    largest = Largest()(x)
    return F.cross_entropy(model(x / largest), y)


@refused
def a_statistic_from_a_hook(model, x, y):
    seen = []
    with model[0].register_forward_hook(lambda *call: seen.append(call[2])):
        loss = F.cross_entropy(model(x), y)
    return loss * seen[0].abs().max().item()


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


@refused
def a_custom_function(model, x, y):
    return F.cross_entropy(Doubling.apply(model(x)), y)


def job_of(loss_of):
    return Job(loss_of=lambda model, batch: loss_of(model, *batch))


@ALL_TRACED
@pytest.mark.parametrize("name", TRACED)
def test_sizes_and_logging_cost_no_speed(name):
    assert_follows_the_definition(job_of(TRACED[name]))


@MAY_FALL_BACK
@pytest.mark.parametrize("name", TRACED | REPLAYED)
@pytest.mark.parametrize("method", ["auto", "reference"])
def test_a_replay_gives_what_the_code_gives_alone(name, method):
    job = job_of((TRACED | REPLAYED)[name])
    assert_follows_the_definition(job, engine=PrivacyEngine(gradient_method=method))


@MAY_FALL_BACK
@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("method", ["auto", "reference"])
def test_what_cannot_be_replayed_is_refused_with_its_line(name, method):
    message = r"test_reads.py:\d+: .*max_physical_batch_size=1"
    assert_refused(job_of(REFUSED[name]), message, gradient_method=method)


@pytest.mark.filterwarnings("ignore:The loss uses the model on input")
@pytest.mark.parametrize("name", REFUSED)
def test_one_example_at_a_time_always_works(name):
    job = job_of(REFUSED[name])
    start, expected = weights_of(job.model), by_definition(job_of(REFUSED[name]))
    model, optimizer, loader = job.made_private()
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=1, optimizer=optimizer
    ) as singles:
        epoch(job, model, optimizer, singles)
    assert_moved_alike(weights_of(model), expected, start)


class WithSettings(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs * self.mask).view(self.count, -1)


@MAY_FALL_BACK
def test_what_the_loop_sets_on_the_model_is_set_in_a_replay():
    def loss_of(model, batch):
        model.mask, model.count = batch[0] > 0, len(batch[0])
        return class_loss(model, batch)

    job = Job(WithSettings(WIDTH, CLASSES), loss_of=loss_of)
    assert_follows_the_definition(job, engine=PrivacyEngine(gradient_method="reference"))


class WithState(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, CLASSES)
        self.register_buffer("gain", torch.ones(()))
        self.settings = {"gain": 1.0}

    def forward(self, inputs):
        return super().forward(inputs * self.gain * self.settings["gain"] * (1 + self.training))


CHANGES = {
    "a weight": lambda model: model.weight.data.clamp_(-0.2, 0.2),
    "a buffer": lambda model: model.gain.fill_(2),
    "a new buffer": lambda model: setattr(model, "gain", torch.tensor(2.0)),
    "a dict": lambda model: model.settings.update(gain=2.0),
    "a number": lambda model: setattr(model, "training", 0.5),
    "the mode": nn.Module.eval,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_replay_meets_the_model_as_the_loop_changed_it(name):
    def loss_of(model, batch):
        assert len(batch[0])
        CHANGES[name](model)
        with torch.no_grad():
            model(batch[0])  # No replay makes this call.
        return class_loss(model, batch)

    job = Job(WithState(), loss_of=loss_of)
    assert_follows_the_definition(job, engine=PrivacyEngine(gradient_method="reference"))


def under_a_hook(model, batch):
    with model[0].register_forward_hook(lambda *call: 2 * call[2]):
        return class_loss(model, batch)


def with_a_frozen_layer(model, batch):
    first = class_loss(model, batch)
    model[0].requires_grad_(False)
    second = model(batch[0]).square().mean()
    model[0].requires_grad_(True)
    return first + second


@pytest.mark.parametrize("loss_of", [under_a_hook, with_a_frozen_layer])
def test_a_switch_that_a_replay_cannot_set_is_refused(loss_of):
    assert_refused(Job(loss_of=loss_of), "hook.*requires_grad", gradient_method="reference")


class Denoiser(nn.Linear):
    def forward(self, inputs, level):
        return super().forward(inputs + level[:, None])


def test_a_draw_that_is_used_twice_is_one_draw():
    def loss_of(model, batch):
        level = torch.randint(1, 5, (len(batch[0]),)).float()
        return F.cross_entropy(model(batch[0] - level[:, None], level), batch[1])

    job = Job(Denoiser(WIDTH, CLASSES), loss_of=loss_of)
    assert_follows_the_definition(job, engine=PrivacyEngine(gradient_method="reference"))


def test_skipping_one_of_several_backward_passes_is_a_branch():
    def loop(job, model, optimizer, loader):
        for inputs, labels in loader:
            for scale in (1, 2):
                if not (labels == 1).any():
                    continue
                class_loss(model, (inputs * scale, labels)).backward()
            optimizer.step()

    assert_refused(Job(), "read into Python", loop)


class Remembering(nn.Linear):
    def __init__(self, is_used):
        super().__init__(WIDTH, CLASSES)
        self.is_used, self.largest = is_used, [1.0]

    def forward(self, inputs):
        logits = super().forward(inputs / self.largest[-1] if self.is_used else inputs)
        self.largest.append(inputs.abs().max().item())
        return logits


@MAY_FALL_BACK
def test_a_model_may_log_a_number_but_not_use_it_in_the_next_batch():
    assert_follows_the_definition(Job(Remembering(is_used=False)))
    assert_refused(Job(Remembering(is_used=True)), "keeps `largest` from one batch")


def test_a_statistic_that_the_loop_sets_on_the_model_is_refused():
    def loss_of(model, batch):
        model.mask, model.count = batch[0].std().item(), -1
        return model(batch[0]).sum()

    job = Job(WithSettings(WIDTH, CLASSES), loss_of=loss_of)
    job.model.forward = lambda inputs: F.linear(inputs * job.model.mask, job.model.weight)
    assert_refused(job, "read into Python")


@MAY_FALL_BACK
def test_a_padded_length_is_each_examples_own():
    def loss_of(model, ids):
        rows, length = ids.shape
        logits = model(ids).reshape(rows * length, 2)
        return F.cross_entropy(logits, (ids % 2).masked_fill(ids == 0, -100).view(-1))

    job = Job(Tagger(), sequences(), loss_of, padded)
    assert_follows_the_definition(job, engine=PrivacyEngine(gradient_method="reference"))


@pytest.mark.parametrize(
    ("extra", "weights", "message"),
    [
        (str, lambda names: torch.tensor([len(name) for name in names]), "text that the batch"),
        (int, sum, "values of type int"),
    ],
)
def test_a_loss_made_from_more_than_tensors_is_refused(extra, weights, message):
    def collate(rows):
        return (*torch.utils.data.default_collate(rows), [extra(row[1]) for row in rows])

    def loss_of(model, batch):
        return (
            F.cross_entropy(model(batch[0]), batch[1], reduction="none") * weights(batch[2])
        ).sum()

    assert_refused(Job(records=vectors(), loss_of=loss_of, collate=collate), message)


def test_code_with_no_source_file_is_told_so():
    loss_of = eval("lambda m, b: class_loss(m, (b[0].view(len(b[0]), -1), b[1]))")
    assert_refused(Job(loss_of=loss_of), "no source file")


class Penalised(nn.Linear):
    def forward(self, inputs):
        logits = super().forward(inputs)
        self.penalty = logits.square().mean()
        return logits


@ALL_TRACED
def test_a_term_that_the_model_leaves_on_itself_is_followed():
    job = Job(Penalised(WIDTH, CLASSES), loss_of=lambda m, b: class_loss(m, b) + m.penalty)
    assert_follows_the_definition(job)


class Squeezing(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs[:, None]).squeeze().log_softmax(1)


def test_a_model_that_cannot_take_one_example_is_told_so():
    assert_refused(Job(Squeezing(WIDTH, CLASSES)), r"test_reads.py:\d+.*batch of one.*squeeze")
