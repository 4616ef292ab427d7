"""No record changes the rounding or the random draws of another."""

import random
from functools import partial

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import Dataset, default_collate, get_worker_info

from tests.compat.opacus.loops import (
    ALL_TRACED,
    BATCH,
    CLASSES,
    MAX_NORM,
    MAY_FALL_BACK,
    RECORDS,
    WIDTH,
    Job,
    assert_follows_the_definition,
    class_loss,
    epoch,
    padded,
    sequences,
    vectors,
)
from tests.compat.opacus.test_losses import LABELS, tokenised
from tests.models.tiny import MODELS
from truetune import PrivacyError
from truetune.opacus import PrivacyEngine

pytestmark = ALL_TRACED
NOISED = {"noise_multiplier": 1.0, "poisson_sampling": True}


def in_bf16(loss_of):
    return torch.autocast("cpu", torch.bfloat16)(loss_of)


def noiseless_sum(job):
    loader = job.loader(batch_size=len(job.records))
    epoch(job, *job.made_private(data_loader=loader, loss_reduction="sum"))
    return torch.cat([weight.grad.flatten() for weight in job.model.parameters()])


@MAY_FALL_BACK
def test_a_longer_record_moves_the_sum_by_one_norm_in_a_model_that_feels_padding():
    def job_of(rows):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32}
        config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
        return Job(transformers.BertForQuestionAnswering(config).eval(), rows, loss_of, collate)

    def collate(rows):
        answers = dict.fromkeys(["start_positions", "end_positions"], torch.ones(len(rows)).long())
        return {"input_ids": padded(rows), "attention_mask": padded(rows) > 0, **answers}

    loss_of = in_bf16(lambda model, batch: model(**batch).loss)
    copies, longer = [torch.arange(1, 21)] * 5, torch.arange(1, 25)
    moved = noiseless_sum(job_of([*copies, longer])) - noiseless_sum(job_of(copies))
    assert 0.999 * MAX_NORM <= moved.norm() <= 1.001 * MAX_NORM


def test_in_half_precision_each_example_is_rounded_as_alone():
    torch.manual_seed(0)
    loss_of = in_bf16(lambda model, batch: model(**batch).loss)
    job = Job(
        MODELS["gpt2"][0](),
        sequences()[:BATCH],
        loss_of,
        lambda rows: tokenised(rows, LABELS["gpt2"]),
    )
    alone = sum(
        noiseless_sum(Job(job.copy().model, [row], loss_of, job.collate)) for row in job.records
    )
    assert (noiseless_sum(job) - alone).norm() < 1e-5 * MAX_NORM


class Switchable(nn.Linear):
    is_on = True

    def forward(self, inputs):
        return super().forward(inputs) * (1.0 if self.is_on else 0.5)


def with_a_switch(model, batch):
    model.is_on = False
    loss = class_loss(model, batch)
    model.is_on = True
    return loss + class_loss(model, batch)


def with_a_size(model, batch):
    return class_loss(model, (batch[0].view(len(batch[0]), -1), batch[1]))


@pytest.mark.parametrize("loss_of", [with_a_switch, with_a_size])
def test_in_half_precision_a_replay_sets_the_loops_switches_and_sizes(loss_of):
    job = Job(Switchable(WIDTH, CLASSES), loss_of=in_bf16(loss_of))
    expected = sum(noiseless_sum(Job(job.copy().model, [row], job.loss_of)) for row in job.records)
    assert (noiseless_sum(job) - expected).norm() < 1e-5 * MAX_NORM


def test_autocast_may_enclose_the_whole_step():
    expected = noiseless_sum(Job(loss_of=in_bf16(class_loss)))
    assert torch.equal(in_bf16(noiseless_sum)(Job()), expected)


def test_in_half_precision_a_discarded_backward_pass_is_not_replayed():
    def discarding(model, batch):
        model(batch[0]).float().square().mean().backward()
        model.zero_grad()
        return class_loss(model, batch)

    expected = noiseless_sum(Job(loss_of=in_bf16(class_loss)))
    assert torch.equal(noiseless_sum(Job(loss_of=in_bf16(discarding))), expected)


def test_fp32_products_are_not_rounded_coarsely_in_a_private_pass(request):
    switch, seen = torch.backends.mkldnn.matmul, set()
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "tf32"

    def loss_of(model, batch):
        logits = model(batch[0])
        logits.grad_fn.register_prehook(lambda _: seen.add(switch.fp32_precision))
        return F.cross_entropy(logits, batch[1])

    job = Job(loss_of=loss_of)
    epoch(job, *job.made_private())
    assert seen == {"ieee"}
    assert switch.fp32_precision == "tf32"


def three_draws():
    return torch.tensor([torch.rand(()), np.random.rand(), random.random()], dtype=torch.float64)


class Drawing(Dataset):
    def __len__(self):
        return RECORDS

    def __getitem__(self, record):
        return (*vectors()[record], three_draws())


def drawing_collator(records):
    return default_collate([(*record, three_draws()) for record in records])


@pytest.mark.parametrize("place", ["data set", "worker", "collator", "loop"])
def test_draws_follow_no_seed_and_leave_the_users_generators_alone(place):
    def run(records):
        def loss_of(model, batch):
            inputs, labels = batch[0].flatten(1), batch[1]
            drawn = three_draws() if place == "loop" else batch[2]
            loss = class_loss(model, (inputs, labels))
            draws.extend(drawn.flatten().tolist())
            return loss

        job = Job(records=Drawing(), loss_of=loss_of)
        if place in ("collator", "loop"):
            job.records = vectors(count=records)
            job.collate = drawing_collator if place == "collator" else default_collate
        loader = job.loader(batch_size=RECORDS, num_workers=int(place == "worker"))
        transformers.set_seed(42)
        epoch(job, *job.made_private(data_loader=loader, **NOISED))
        return three_draws()

    draws = []
    afterwards = [run(RECORDS), run(RECORDS), run(RECORDS - 1)]
    assert len(set(draws)) == len(draws) >= 9
    transformers.set_seed(42)
    torch.empty((), dtype=torch.int64).random_()  # Every DataLoader draws this for its workers.
    assert all(torch.equal(each, afterwards[0]) for each in [*afterwards, three_draws()])


def test_looking_at_a_batch_leaves_the_users_generators_alone():
    job = Job()
    loader = job.made_private(**NOISED)[2]

    def after(look):
        transformers.set_seed(42)
        for inputs, _ in loader:
            look(inputs)
            break
        look(inputs)
        return three_draws()

    assert torch.equal(after(torch.mean), after(lambda inputs: None))


@pytest.mark.parametrize("seed", [42, None])
def test_the_stock_masking_collator_is_refused_only_with_a_seed_of_its_own(seed, workshop):
    tokenizer = transformers.AutoTokenizer.from_pretrained(workshop.model("bert"))
    tokenizer.mask_token = tokenizer.pad_token
    job = Job(
        records=[{"input_ids": ids.tolist()} for ids in sequences()],
        collate=transformers.DataCollatorForLanguageModeling(tokenizer, seed=seed),
    )
    fits = PrivacyEngine().is_compatible(module=job.model, data_loader=job.loader())
    assert fits == (seed is None)
    if not fits:
        with pytest.raises(PrivacyError, match=r"collate_fn keeps state.*`seed=`"):
            job.made_private(**NOISED)


def test_a_data_sets_transform_sees_one_record_at_a_time():
    def scaled(rows):
        inputs = torch.tensor(rows["inputs"])
        return {"inputs": inputs / inputs.abs().max(), "label": rows["label"]}

    rows = [{"inputs": inputs.tolist(), "label": label} for inputs, label in vectors()]
    records = datasets.Dataset.from_list(rows).with_transform(scaled)
    job = Job(records=records, loss_of=lambda m, b: class_loss(m, (b["inputs"], b["label"])))
    assert_follows_the_definition(job)


def test_a_worker_may_set_up_the_data_set():
    class Opened(list):
        shift = 0

        def __getitem__(self, record):
            return super().__getitem__(record)[0], self.shift

    def set_up(worker):
        dataset = get_worker_info().dataset
        dataset.shift = dataset.shift + len(dataset)

    job = Job(records=Opened(vectors()))
    loader = job.made_private(data_loader=job.loader(num_workers=1, worker_init_fn=set_up))[2]
    assert next(iter(loader))[1].tolist() == [RECORDS] * BATCH
