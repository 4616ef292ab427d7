"""The fused output layer against logits written out, alone and in the trace."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.gradients.measuring import TOLERANCE, by_truetune, plain_loop
from truetune import backward_clipped
from truetune.gradients.fused import cross_entropy
from truetune.gradients.fused.cross_entropy import token_losses

VOCABULARY = 23


@pytest.fixture(autouse=True, params=[0, 150, 10**6], ids=["recomputed", "partly kept", "kept"])
def narrow_spans(request, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_NARROWEST_SPAN", 5)
    monkeypatch.setitem(cross_entropy._ELEMENTS_AT_A_TIME, "cpu", 1)
    monkeypatch.setattr(cross_entropy, "_MOST_KEPT_ELEMENTS", request.param)


class Writer(nn.Module):
    def __init__(self, tied=True, bias=False, cap=None, frozen=False, reused=False):
        super().__init__()
        self.table, self.mix = nn.Embedding(VOCABULARY, 6), nn.Linear(6, 6)
        self.out, self.cap, self.reused = nn.Linear(6, VOCABULARY, bias), cap, reused
        self.out.weight = self.table.weight if tied else self.out.weight
        self.out.requires_grad_(not frozen)

    def hidden(self, batch):
        hidden = self.mix(self.table(batch["ids"])).cumsum(1) * batch["scale"][:, None, None]
        return hidden + self.out(hidden)[..., :6] if self.reused else hidden


def materialize(model, batch):
    logits = model.out(model.hidden(batch))
    logits = model.cap * (logits / model.cap).tanh() if model.cap else logits
    return F.cross_entropy(logits.mT, batch["labels"], reduction="none").sum(1)


def fused(model, batch):
    out = model.out
    return token_losses(model.hidden(batch), out.weight, out.bias, batch["labels"], model.cap).sum(
        1
    )


@pytest.fixture
def batch():
    torch.manual_seed(0)
    ids, labels = torch.randint(VOCABULARY, (2, 5, 7))
    labels[torch.rand(5, 7) < 0.4] = -100
    return {"ids": ids, "labels": labels, "scale": torch.ones(5)}


FORMS = [{}, {"tied": False, "bias": True}, {"cap": 2.0}, {"frozen": True}, {"reused": True}]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_plain_gradients_and_clipped_sums_are_those_of_the_logits(form, batch):
    model = Writer(**form)
    weights, scales = [w for w in model.parameters() if w.requires_grad], torch.randn(5)
    found, expected = (way(model, batch) for way in (fused, materialize))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(e, weights, scales) for e in (found, expected))
    )
    ours = by_truetune(model, fused, batch, plain_loop(model, materialize, batch))
    assert (ours.method, ours.reason) == ("trace", None)
    assert ours.error < TOLERANCE


def test_an_example_that_is_not_finite_or_has_no_target_adds_nothing(batch):
    model, rest = Writer(), {name: tensor[2:] for name, tensor in batch.items()}
    batch["scale"][0], batch["labels"][1] = torch.nan, -100
    backward_clipped(model, materialize, rest, 0.5)
    expected = model.table.weight.grad
    model.zero_grad()
    assert backward_clipped(model, fused, batch, 0.5).method == "trace"
    torch.testing.assert_close(model.table.weight.grad, expected)


@pytest.mark.parametrize("what", ["ids", "labels", "weights"])
def test_what_comes_from_another_example_is_seen(batch, what):
    def mixing(model, batch):
        if what == "weights":
            return fused(model, batch) * batch["scale"].roll(1)
        return fused(model, {**batch, what: batch[what][torch.arange(len(batch[what])).flip(0)]})

    result = backward_clipped(Writer(), mixing, batch)
    assert result.method == "loop"
    assert "another result" not in result.reason  # by the taints, not by the comparison


@pytest.mark.parametrize("label", [VOCABULARY, -1])
def test_a_label_beyond_the_vocabulary_is_an_error(batch, label):
    batch["labels"][0, 0] = label
    with pytest.raises(RuntimeError, match="out of bounds"):
        fused(Writer(), batch)
