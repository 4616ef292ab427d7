"""What people really write in their loops and collators."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate
from transformers import LlamaConfig, LlamaModel

from tests.compat.opacus.loops import (
    ALL_TRACED,
    BATCH,
    CLASSES,
    WIDTH,
    WORDS,
    Job,
    assert_follows_the_definition,
    assert_moved_alike,
    by_definition,
    class_loss,
    epoch,
    falls_back,
    padded,
    sequences,
    vectors,
    weights_of,
)
from truetune.opacus import BatchMemoryManager, PrivacyEngine

pytestmark = ALL_TRACED


def test_a_collator_that_mixes_records_only_now_and_then_mixes_none():
    def rescaled(records):
        inputs, labels = default_collate(records)
        return inputs / max(1, inputs.abs().max() / 20), labels

    job = Job(collate=rescaled)
    job.records[9] = (job.records[9][0] * 100, 0)
    assert_follows_the_definition(job)


def test_a_random_collator_is_traced():
    def jittered(records):
        inputs, labels = default_collate(records)
        return inputs + torch.randn_like(inputs), labels

    job = Job(collate=jittered)
    epoch(job, *job.made_private())


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.recurrent = nn.Embedding(WORDS, WIDTH), nn.LSTM(WIDTH, CLASSES)

    def forward(self, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.words(ids), lengths, batch_first=True)
        return self.recurrent(packed)[1][0][-1]


@pytest.mark.parametrize("sorted_already", [False, True])
def test_a_collator_may_sort_by_length_for_packing(sorted_already):
    def longest_first(rows):
        rows = sorted(rows, key=len, reverse=True)
        return padded(rows), torch.tensor([len(row) for row in rows])

    def loss_of(model, batch):
        return F.cross_entropy(model(*batch), batch[0][:, 0] % CLASSES)

    records = sorted(sequences(), key=len, reverse=True) if sorted_already else sequences()
    with falls_back("collator does more"):
        assert_follows_the_definition(Job(Packing(), records, loss_of, longest_first))


def test_padding_on_the_left_is_traced_where_it_changes_nothing():
    def on_the_left(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")

    def loss_of(model, ids):
        return F.cross_entropy(model(ids), ids[:, -1] % CLASSES)

    job = Job(nn.EmbeddingBag(WORDS, CLASSES, padding_idx=0), sequences(), loss_of, on_the_left)
    assert_follows_the_definition(job)


def test_a_batch_may_be_an_object_of_ones_own():
    class Batch:
        def __init__(self, records):
            self.inputs, self.labels = default_collate(records)

    job = Job(loss_of=lambda model, b: class_loss(model, (b.inputs, b.labels)), collate=Batch)
    assert_follows_the_definition(job)


def test_a_record_with_no_target_counts_as_zero_and_costs_no_speed():
    job = Job()
    start, expected = (
        weights_of(job.model),
        by_definition(job, [range(1, 4), range(4, 8), range(8, 12)]),
    )
    job.records[0] = (job.records[0][0], -100)
    epoch(job, *job.made_private())
    assert_moved_alike(weights_of(job.model), expected, start)


def test_a_term_divided_by_the_batch_size_may_be_warmed_up_from_zero():
    def loss_of(model, batch, weight):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1]) + weight * logits.square().sum() / len(logits)

    records = [(*record, k // BATCH) for k, record in enumerate(vectors())]  # each with its step
    job, engine = Job(records=records), PrivacyEngine()
    job.loss_of = lambda model, batch: loss_of(model, batch, int(batch[2]) / 2)
    start, expected = weights_of(job.model), by_definition(job)
    job.loss_of = lambda model, batch: loss_of(model, batch, len(engine.accountant) / 2)
    with falls_back("size of the batch"):
        epoch(job, *job.made_private(engine))
    assert_moved_alike(weights_of(job.model), expected, start)


@pytest.mark.parametrize("owner", [0, 1], ids=["model", "optimizer"])
def test_adversarial_training_reads_the_inputs_gradient_and_discards_that_pass(owner):
    def attacked(model, batch, discard):
        inputs = batch[0].clone().requires_grad_()
        class_loss(model, (inputs, batch[1])).backward()
        discard()
        return class_loss(model, (inputs.detach() + 0.3 * inputs.grad.sign(), batch[1]))

    job = Job(loss_of=lambda model, batch: attacked(model, batch, model.zero_grad))
    start, expected = weights_of(job.model), by_definition(job)
    made = job.made_private()
    job.loss_of = lambda model, batch: attacked(model, batch, made[owner].zero_grad)
    epoch(job, *made)
    assert_moved_alike(weights_of(job.model), expected, start)


def test_an_attack_may_learn_a_perturbation_that_starts_from_zeros():
    def loss_of(model, batch):
        shift = torch.zeros_like(batch[0], requires_grad=True)
        for _ in range(2):
            class_loss(model, (batch[0] + shift, batch[1])).backward()
            shift.data = shift + 0.5 * shift.grad.sign()
            shift.grad.zero_()
        model.zero_grad()
        return class_loss(model, (batch[0] + shift.detach(), batch[1]))

    with falls_back("a tensor that it made"):
        assert_follows_the_definition(Job(loss_of=loss_of))


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_model_may_be_frozen_between_its_steps_as_a_gans_critic_is(reads_first):
    def loss_of(model, batch):
        assert not reads_first or len(batch[0])
        return class_loss(model.requires_grad_(True), batch)

    job = Job(loss_of=loss_of)
    start, expected = weights_of(job.model), by_definition(job)
    epoch(job, *job.made_private(), after_step=lambda: job.model.requires_grad_(False))
    assert_moved_alike(weights_of(job.model), expected, start)


def test_a_default_device_may_be_set(request):
    request.addfinalizer(lambda: torch.set_default_device(None))
    job = Job(loss_of=lambda model, b: class_loss(model, (b[0].view(b[0].size(0), -1), b[1])))
    torch.set_default_device("cpu")
    assert_follows_the_definition(job)


@pytest.mark.parametrize("most", [2, BATCH])
def test_a_loss_may_use_the_hidden_states_of_a_hugging_face_model(most):
    def loss_of(model, ids):
        return model(ids, output_hidden_states=True).hidden_states[2][..., 0].mean()

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = LlamaModel(LlamaConfig(vocab_size=WORDS, num_hidden_layers=3, **sizes))
    job = Job(model, [row[:2] for row in sequences()], loss_of)
    start, expected = weights_of(model), by_definition(job)
    model, optimizer, loader = job.made_private()
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=most, optimizer=optimizer
    ) as pieces:
        epoch(job, model, optimizer, pieces)
    assert_moved_alike(weights_of(model), expected, start)


def test_squeeze_may_take_the_axis_of_examples_from_a_batch_of_one():
    def loss_of(model, batch, *axis):
        scores = model(batch[0]).squeeze(*axis)
        return F.binary_cross_entropy_with_logits(scores, (batch[1] > 0).float())

    job = Job(nn.Linear(WIDTH, 1), loss_of=lambda model, batch: loss_of(model, batch, 1))
    start, expected = weights_of(job.model), by_definition(job)
    job.loss_of = loss_of
    epoch(job, *job.made_private())
    assert_moved_alike(weights_of(job.model), expected, start)


def test_a_discriminator_also_sees_made_up_input_and_is_told_so():
    def loss_of(model, batch):
        fake = torch.ones(len(batch[0]), WIDTH)
        return F.softplus(-model(batch[0])).mean() + F.softplus(model(fake)).mean()

    with pytest.warns(UserWarning, match="from this batch or from public data"):
        assert_follows_the_definition(Job(nn.Linear(WIDTH, 1), loss_of=loss_of))


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:The loss uses the model on input")
def test_a_copy_that_loses_its_mark_goes_one_example_at_a_time():
    job = Job(loss_of=lambda model, batch: class_loss(model, (torch.tensor(batch[0]), batch[1])))
    with falls_back("not the batch's"):
        assert_follows_the_definition(job)


def test_a_penalty_may_have_a_backward_pass_of_its_own():
    def penalty(model):
        return 0.1 * model[0].weight.square().sum()

    job = Job(loss_of=lambda model, batch: class_loss(model, batch) + penalty(model))
    start, expected = weights_of(job.model), by_definition(job)
    job.loss_of = lambda model, batch: class_loss(model, batch).backward() or penalty(model)
    with falls_back("no mean or sum"):
        epoch(job, *job.made_private())
    assert_moved_alike(weights_of(job.model), expected, start)


def test_trying_the_model_on_a_batch_disturbs_no_later_training():
    tried = Job()
    model, optimizer, loader = tried.made_private()
    tried.loss_of(model, next(iter(loader))).backward()
    optimizer.zero_grad()

    ordinary = Job()
    ordinary.loss_of(ordinary.model, ordinary.collate(ordinary.records)).backward()
    assert all(weight.grad.any() for weight in ordinary.model.parameters())
    assert_follows_the_definition(Job())

    tried.loss_of(model, next(iter(loader))).backward()
    optimizer.zero_grad()
    epoch(tried, model, optimizer, loader)
    assert_moved_alike(weights_of(model), by_definition(Job()), weights_of(Job().model))
