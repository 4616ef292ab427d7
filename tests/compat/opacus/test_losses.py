"""However the user's code reduces its loss, each example is normalised as it would be alone."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.compat.opacus.loops import (
    ALL_TRACED,
    CLASSES,
    WIDTH,
    WORDS,
    Job,
    assert_follows_the_definition,
    falls_back,
    padded,
    sequences,
    vectors,
)
from tests.gradients.small import collector
from tests.models.tiny import MODELS

pytestmark = ALL_TRACED

OF_CLASSES, of_classes = collector()


def each(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


@of_classes
def module_mean(model, logits, labels):
    return nn.CrossEntropyLoss(label_smoothing=0.1)(logits, labels)


@of_classes
def summed(model, logits, labels):
    return F.cross_entropy(logits, labels, reduction="sum")


@of_classes
def equal_class_weights(model, logits, labels):
    return F.cross_entropy(logits, labels, torch.full((CLASSES,), 0.3))


@of_classes
def own_mean(model, logits, labels):
    return each(logits, labels).mean()


@of_classes
def two_terms(model, logits, labels):
    return 0.1 * F.cross_entropy(logits, labels) + 0.02 * logits.square().mean()


@of_classes
def added_in_place(model, logits, labels):
    loss = F.cross_entropy(logits, labels)
    loss += F.l1_loss(logits, torch.zeros_like(logits))
    loss /= 8
    return loss


@of_classes
def root_of_a_mean(model, logits, labels):
    return F.mse_loss(logits, F.one_hot(labels, CLASSES).float()).sqrt()


@of_classes
def weight_penalty(model, logits, labels):
    return F.cross_entropy(logits, labels) + 0.1 * sum(w.square().sum() for w in model.parameters())


@of_classes
def distilled(model, logits, labels):
    teacher = F.one_hot(labels, CLASSES).float().softmax(1)
    return F.kl_div(logits.log_softmax(1), teacher, reduction="batchmean")


@of_classes
def logged_before_backward(model, logits, labels):
    loss = F.cross_entropy(logits, labels)
    accuracy = (logits.argmax(1).numpy() == labels.numpy()).mean()
    assert 0 <= accuracy <= 1
    assert loss.item() > 0
    return loss


def classifying(reduce):
    return Job(loss_of=lambda model, batch: reduce(model, model(batch[0]), batch[1]))


@pytest.mark.parametrize("name", OF_CLASSES)
def test_a_reduced_loss_is_traced(name):
    assert_follows_the_definition(classifying(OF_CLASSES[name]))


def test_a_sum_divided_by_the_batch_size_gives_what_it_would_alone():
    job = classifying(lambda model, logits, labels: each(logits, labels).sum() / len(labels))
    with pytest.warns(UserWarning, match="uses the size of the batch"):
        assert_follows_the_definition(job)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.recurrent = nn.Embedding(WORDS, WIDTH), nn.GRU(WIDTH, WIDTH)
        self.tags = nn.Linear(WIDTH, 2)

    def forward(self, ids):
        return self.tags(self.recurrent(self.words(ids.T))[0]).transpose(0, 1)


OF_POSITIONS, of_positions = collector()


@of_positions
def ignored_label(logits, tags, mask):
    return F.cross_entropy(logits.flatten(0, 1), tags.masked_fill(~mask, -100).flatten())


@of_positions
def sum_over_count(logits, tags, mask):
    return (each(logits.mT, tags) * mask).sum() / mask.sum()


@of_positions
def selected_by_index(logits, tags, mask):
    return F.binary_cross_entropy_with_logits(logits[..., 0][mask], tags[mask].float())


@of_positions
def masked_select(logits, tags, mask):
    return nn.BCELoss()(logits[..., 0].sigmoid().masked_select(mask), tags.float()[mask])


@of_positions
def mean_of_selected(logits, tags, mask):
    return each(logits.mT, tags)[mask].mean()


@pytest.mark.parametrize("name", OF_POSITIONS)
def test_a_mean_over_masked_positions_counts_each_examples_own(name):
    def loss_of(model, ids):
        return OF_POSITIONS[name](model(ids), ids % 2, ids > 0)

    assert_follows_the_definition(Job(Tagger(), sequences(), loss_of, padded))


def test_a_collator_may_put_the_examples_on_another_axis():
    def loss_of(model, ids):
        return ignored_label(model(ids.T), ids.T % 2, ids.T > 0)

    job = Job(Tagger(), sequences(), loss_of, nn.utils.rnn.pad_sequence)
    assert_follows_the_definition(job)


def tokenised(rows, labels_of):
    mask = padded(map(torch.ones_like, rows))
    tensors = {"input_ids": padded(rows), "attention_mask": mask, "labels": labels_of(rows)}
    return transformers.BatchEncoding(tensors)


LABELS = {
    "gpt2": lambda rows: padded(rows, -100),
    "llama": lambda rows: padded(rows, -100),
    "t5": lambda rows: padded([row[: 1 + row[0] % 3] for row in rows], -100),
    "bert": lambda rows: padded([row.masked_fill(row < row.median(), -100) for row in rows], -100),
}


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
@pytest.mark.parametrize("name", LABELS)
def test_a_hugging_face_models_own_loss_is_traced(name, checkpointing):
    torch.manual_seed(0)
    model = MODELS[name][0]().train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    job = Job(
        model,
        sequences(),
        lambda model, batch: model(**batch.to("cpu")).loss,
        lambda rows: tokenised(rows, LABELS[name]),
    )
    assert_follows_the_definition(job)


def test_unmasked_padding_is_avoided_by_taking_one_length_at_a_time():
    job = Job(Tagger(), sequences(), lambda model, ids: model(ids).square().mean(), padded)
    with falls_back("one length at a time.*padding"):
        assert_follows_the_definition(job)


def test_names_may_travel_with_a_batch():
    records = [(*record, f"name {k}") for k, record in enumerate(vectors())]
    job = Job(records=records, loss_of=lambda m, batch: F.cross_entropy(m(batch[0]), batch[1]))
    assert_follows_the_definition(job)


def test_a_model_that_the_trace_cannot_follow_is_slower_but_right():
    class Branching(nn.Linear):
        def forward(self, inputs):
            assert inputs.isfinite().all()
            return super().forward(inputs)

    with pytest.warns(UserWarning, match=r"Branching.*test_losses.py:\d+"):
        assert_follows_the_definition(Job(Branching(WIDTH, CLASSES)))
