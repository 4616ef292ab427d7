"""Class weights act after clipping, as a share of the largest."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import truetune
from tests.compat.opacus.loops import (
    ALL_TRACED,
    BATCH,
    MAX_NORM,
    RATE,
    RECORDS,
    WIDTH,
    WORDS,
    Job,
    assert_moved_alike,
    epoch,
    padded,
    sequences,
    vectors,
    weights_of,
)
from tests.distributed import crew
from tests.training.by_hand import assert_same_update
from truetune.distributed.mesh import full_tensor
from truetune.opacus import PrivacyEngine

WEIGHTS = torch.tensor([1.0, 7.0])
pytestmark = ALL_TRACED


def by_hand(model, losses_and_shares, style="flat"):
    """Each loss has its weights over the largest, and is clipped to its share of the norm."""
    total = 0
    for loss, share in losses_and_shares:
        parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        parts, bound = [part.flatten() for part in parts], share * MAX_NORM
        norm = torch.cat(parts).norm()
        if style == "by_layer":
            bound /= math.sqrt(len(parts))
            total += torch.cat([part * min(1, bound / part.norm()) for part in parts])
        else:
            total += torch.cat(parts) * min(1, bound / norm)
    return total


def update_of(job, engine=None, **options):
    """The noiseless sum of one step over all the records."""
    start, loader = weights_of(job.model), job.loader(batch_size=len(job.records))
    epoch(job, *job.made_private(engine, data_loader=loader, loss_reduction="sum", **options))
    return (start - weights_of(job.model)) / RATE


def assert_same(found, expected):
    assert_moved_alike(found, expected, 0)


def binary(logits, labels, **options):
    odds = logits[..., 1] - logits[..., 0]
    return F.binary_cross_entropy_with_logits(odds, labels.float(), **options)


def only_logged(logits, labels):
    F.cross_entropy(logits, labels, WEIGHTS.flip(0))
    return F.cross_entropy(logits, labels, WEIGHTS)


SPELLINGS = {
    "mean": lambda x, y: F.cross_entropy(x, y, WEIGHTS),
    "sum": lambda x, y: F.cross_entropy(x, y, weight=WEIGHTS, reduction="sum"),
    "none": lambda x, y: F.cross_entropy(x, y, WEIGHTS, reduction="none").mean(),
    "module": nn.CrossEntropyLoss(WEIGHTS / 1000),
    "nll": lambda x, y: nn.NLLLoss(WEIGHTS * 30, reduction="sum")(x.log_softmax(1), y),
    "probabilities": lambda x, y: F.cross_entropy(x, F.one_hot(y, 2).float(), WEIGHTS),
    "pos_weight": lambda x, y: binary(x, y, pos_weight=WEIGHTS[1:]),
    "beside one that is only logged": only_logged,
}


def two_classes():
    torch.manual_seed(0)
    return nn.Linear(WIDTH, 2), [(inputs / 4, label % 2) for inputs, label in vectors()]


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("method", ["auto", "reference"])
def test_every_spelling_of_class_weights_gives_the_same_step(name, method):
    model, records = two_classes()
    each = [
        (F.cross_entropy(model(x), torch.tensor(y)) * WEIGHTS[y] / 7, WEIGHTS[y] / 7)
        for x, y in records
    ]
    expected = by_hand(model, each)
    job = Job(model, records, lambda m, b: SPELLINGS[name](m(b[0]), b[1]))
    assert_same(update_of(job, PrivacyEngine(gradient_method=method)), expected)


@pytest.mark.parametrize("name", ["mean", "none"])
def test_the_ratio_of_two_classes_is_that_of_their_weights_clipped_or_not(name):
    def added(label, max_norm):
        model = nn.Linear(1, 2, bias=False)
        nn.init.zeros_(model.weight)
        job = Job(model, [(torch.ones(1), label)] * 2, lambda m, b: SPELLINGS[name](m(b[0]), b[1]))
        return update_of(job, max_grad_norm=max_norm).norm().item() / 2

    assert [added(0, 0.01), added(1, 0.01)] == pytest.approx([0.01 / 7, 0.01], rel=1e-4)
    assert [added(0, 100), added(1, 100)] == pytest.approx([0.5**0.5 / 7, 0.5**0.5], rel=1e-4)


def tags_of(ids):
    """Padding has the heavy class, which must give no example a larger share."""
    return (ids % 5 == 0).long()


def masked_afterwards(logits, ids):
    each = F.cross_entropy(logits.mT, tags_of(ids), WEIGHTS, reduction="none")
    each *= ids > 0
    return each.sum() / (ids > 0).sum()


OF_TAGS = {
    "ignored": lambda x, ids: F.cross_entropy(
        x.flatten(0, 1), tags_of(ids).masked_fill(ids == 0, -100).flatten(), WEIGHTS
    ),
    "masked afterwards": masked_afterwards,
    "selected": lambda x, ids: F.cross_entropy(x[ids > 0], tags_of(ids)[ids > 0], WEIGHTS),
    "binary, masked by weight": lambda x, ids: (
        binary(x, tags_of(ids), weight=(ids > 0).float(), pos_weight=WEIGHTS[1], reduction="sum")
        / (ids > 0).sum()
    ),
}


@pytest.mark.parametrize("name", OF_TAGS)
@pytest.mark.parametrize("most", [1, RECORDS], ids=["loop", "trace"])
def test_an_example_with_several_targets_gets_the_share_of_its_heaviest(name, most):
    torch.manual_seed(0)
    model, each = nn.Embedding(WORDS, 2), []
    for ids in sequences():
        weights = WEIGHTS[tags_of(ids)] / 7
        losses = F.cross_entropy(model(ids), tags_of(ids), reduction="none")
        each.append(((losses * weights).mean(), weights.max()))
    assert len({float(share) for _, share in each}) == 2
    start, expected = weights_of(model), by_hand(model, each)

    job = Job(model, sequences(), lambda m, ids: OF_TAGS[name](m(ids), ids), padded)
    model, optimizer, loader = job.made_private(data_loader=job.loader(batch_size=RECORDS))
    epoch(job, model, optimizer, loader.in_micro_batches_of(most))
    assert_same((start - weights_of(model)) / RATE * RECORDS, expected)


def test_an_example_with_no_weighted_target_still_learns_from_the_other_terms():
    def loss_of(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1], WEIGHTS, reduction="sum") + logits.square().sum()

    model, records = two_classes()
    expected = by_hand(model, [(model(x).square().sum(), 1) for x, _ in records])
    assert_same(update_of(Job(model, [(x, -100) for x, _ in records], loss_of)), expected)


@pytest.mark.parametrize("scale", [1e-30, 1e15, -1, math.inf, math.nan])
def test_no_weights_let_an_example_add_more_than_the_norm(scale):
    def loss_of(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], WEIGHTS * scale, reduction="sum")

    model, _ = two_classes()
    job = Job(model, [(torch.full((WIDTH,), 100.0), 1), (torch.full((WIDTH,), -100.0), 1)], loss_of)
    assert update_of(job)[0].norm() <= 1.001 * MAX_NORM  # one of the two is right already


def test_backward_clipped_clips_the_losses_as_they_are_given():
    def losses_of(model, batch):
        return F.cross_entropy(model(batch["x"]), batch["y"], WEIGHTS, reduction="none")

    model, _ = two_classes()
    batch = {"x": torch.ones(BATCH, WIDTH), "y": torch.zeros(BATCH, dtype=torch.long)}
    truetune.backward_clipped(model, losses_of, batch, max_norm=0.01)
    total = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert total.norm().item() == pytest.approx(BATCH * 0.01, rel=1e-4)


class TwoHeads(nn.Module):
    """The second head's gradient is complete before the backward pass comes to the first loss."""

    def __init__(self, is_traceable=True):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.ModuleList([nn.Linear(WIDTH, 4)])
        self.first, self.second, self.is_traceable = nn.Linear(4, 2), nn.Linear(4, 2), is_traceable

    def forward(self, points, labels, weights=WEIGHTS):
        assert self.is_traceable or points.isfinite().all()
        hidden = self.body[0](points).tanh()
        first = F.cross_entropy(self.first(hidden), labels[:, 0], weights, reduction="sum")
        second = F.cross_entropy(self.second(hidden), labels[:, 1], weights, reduction="sum")
        return {"loss": first + second}


def labelled_twice():
    labels = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]).repeat(3, 1)
    return [{"points": x / 4, "labels": y} for (x, _), y in zip(vectors(), labels, strict=True)]


def one_step(folder, **fields):
    return truetune.TrainingArguments(
        str(folder),
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="no",
        optim="sgd",
        learning_rate=1.0,
        max_steps=1,
        max_grad_norm=0,
        noise_multiplier=0,
        per_example_max_grad_norm=MAX_NORM,
        global_batch_size=RECORDS,
        **fields,
    )


def trainers_sum(model, folder, **fields):
    start, collator = weights_of(model), transformers.default_data_collator
    truetune.Trainer(model, one_step(folder, **fields), collator, labelled_twice()).train()
    end = torch.cat([full_tensor(weight.detach()).flatten() for weight in model.parameters()])
    return (start - end) * RECORDS


def two_heads_by_hand(style="flat"):
    model, each = TwoHeads(), []
    for row in labelled_twice():
        loss = model(row["points"][None], row["labels"][None], WEIGHTS / 7)["loss"]
        each.append((loss, WEIGHTS[row["labels"]].max() / 7))
    return by_hand(model, each, style)


@pytest.mark.parametrize(
    "fields",
    [{}, {"clipping": "by_layer"}, {"clipping_memory": 1e-9}],
    ids=["flat", "by_layer", "two passes"],
)
@pytest.mark.parametrize("is_traceable", [True, False], ids=["trace", "loop"])
def test_a_trainer_applies_them_in_every_style(fields, is_traceable, tmp_path, capsys):
    found = trainers_sum(TwoHeads(is_traceable), tmp_path / "out", **fields)
    assert ("one example at a time" not in capsys.readouterr().out) == is_traceable
    assert_same(found, two_heads_by_hand(fields.get("clipping", "flat")))


def test_a_subclass_of_trainer_weights_padded_texts(workshop, tmp_path, capsys):
    class Weighted(truetune.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            labels = inputs.pop("labels")
            return nn.CrossEntropyLoss(WEIGHTS)(model(**inputs).logits, labels)

    path, auto = workshop.model("bert"), transformers.AutoModelForSequenceClassification
    model, rows, each = auto.from_pretrained(path, num_labels=2), [], []
    for number, ids in enumerate(sequences()):
        label, share = number % 2, WEIGHTS[number % 2] / 7
        rows.append({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": label})
        each.append((model(ids[None], labels=torch.tensor([label])).loss * share, share))
    start, expected = weights_of(model), by_hand(model, each)
    Weighted(model, one_step(tmp_path / "out"), transformers.default_data_collator, rows).train()
    assert "one example at a time" not in capsys.readouterr().out
    assert_same_update((start - weights_of(model)) * RECORDS, expected)


def save_a_sharded_sum(arguments):
    folder = Path(arguments[0])
    sharding = {"fsdp": "full_shard", "fsdp_transformer_layer_cls_to_wrap": "Linear"}
    found = trainers_sum(TwoHeads(), folder / "out", **sharding)
    if torch.distributed.get_rank() == 0:
        torch.save(found, folder / "sum.pt")


def as_a_sharded_script(rank):
    return save_a_sharded_sum


def test_a_sharded_trainer_applies_them(tmp_path):
    crew.run([tmp_path], 2, before=as_a_sharded_script)
    assert_same(torch.load(tmp_path / "sum.pt"), two_heads_by_hand())
