"""Whatever would make the recorded code run otherwise must drop the recording, or prevent one."""

import itertools
import random
import time
from argparse import Namespace
from collections import UserDict
from functools import partial
from types import ModuleType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.gradients import zoo
from tests.gradients.replay.replaying import assert_exact, moved_on, recordings_of, warmed
from tests.gradients.small import WIDTH, losses_of, small
from truetune import backward_clipped
from truetune.gradients.replay import graph, guards

SCALE = 1.0
OPTIONS = Namespace(loss=Namespace(scales=[1.0]))


class Scaling(nn.Module):
    of_the_class = 1.0

    def __init__(self):
        super().__init__()
        self.number, self.table, self.array = 1.0, {"scale": 1.0}, np.ones(WIDTH, np.float32)
        self.wrapped = UserDict(scale=1.0)
        self.register_buffer("buffer", torch.ones(WIDTH))

    def forward(self, h):
        scale = self.number * self.table["scale"] * self.of_the_class * (1 + self.training)
        scale *= self.config.scale * self.wrapped["scale"] * SCALE * OPTIONS.loss.scales[0]
        return F.gelu(h) * scale * self.buffer * torch.from_numpy(self.array)


def scaled():
    case = small(lambda model, h, batch: model.scaling(h), scaling=Scaling())
    case.model.scaling.config = ModuleType("config")
    case.model.scaling.config.scale = 1.0
    return case


CHANGES = {
    "an attribute": lambda model, _: setattr(model.scaling, "number", 1.01),
    "an entry of a dict": lambda model, _: model.scaling.table.update(scale=1.01),
    "an array, in place": lambda model, _: model.scaling.array.fill(1.01),
    "a class attribute": lambda _, patch: patch.setattr(Scaling, "of_the_class", 1.01),
    "a global": lambda _, patch: patch.setitem(globals(), "SCALE", 1.01),
    "a list in a global": lambda _, patch: patch.setattr(OPTIONS.loss, "scales", [1.01]),
    "an attribute of a module": lambda model, _: setattr(model.scaling.config, "scale", 1.01),
    "a UserDict": lambda model, _: model.scaling.wrapped.update(scale=1.01),
    "the same weight, wrapped anew": lambda model, _: model.load_state_dict(
        model.state_dict(), assign=True
    ),
    "the mode": lambda model, _: model.eval(),
    "a new buffer": lambda model, _: setattr(model.scaling, "buffer", torch.rand(WIDTH)),
    "a weight's data": lambda model, _: setattr(model.last.bias, "data", torch.rand(3)),
    "a frozen weight": lambda model, _: model.first.bias.requires_grad_(False),
    "another layer": lambda model, _: setattr(model, "first", nn.Linear(WIDTH, WIDTH)),
    "a hook": lambda model, _: model.first.register_forward_hook(lambda *call: 2 * call[2]),
    "a method": lambda _, patch: patch.setattr(Scaling, "forward", lambda self, h: h.cos()),
    "a library's function": lambda _, patch: patch.setattr(F, "gelu", F.softplus),
    "a tensor's method": lambda _, patch: patch.setattr(torch.Tensor, "tanh", torch.Tensor.sin),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_drops_the_recording(change, monkeypatch):
    case = warmed(scaled())
    assert_exact(case, replayed=True, tolerance=1e-5)
    CHANGES[change](case.model, monkeypatch)
    assert_exact(case, replayed=False, tolerance=1e-5)


def test_a_buffer_that_is_written_between_passes_is_read_anew():
    case = warmed(scaled())
    case.model.scaling.buffer.mul_(3)
    assert_exact(case, replayed=True)


def test_a_new_closure_is_replayed_only_if_it_holds_the_same_values():
    def weighted(weight):
        return lambda model, batch: weight * losses_of(model, batch)

    case = small()
    for _ in range(4):
        backward_clipped(*case._replace(losses_of=weighted(1.0)))
    assert_exact(case._replace(losses_of=weighted(1.0)), replayed=True)
    assert_exact(case._replace(losses_of=weighted(1.01)), replayed=False, tolerance=1e-5)


@pytest.mark.parametrize("name", ["of_a", "late"])
def test_an_attribute_with_a_computed_name(name):
    config = ModuleType("config")
    config.of_a = 1.0
    case = small(
        lambda model, h, batch: h * getattr(config, f"of_{'a'}") * getattr(config, "late", 1)
    )
    assert_exact(warmed(case), replayed=True)
    setattr(config, name, 1.01)
    assert_exact(case, replayed=False, tolerance=1e-5)


def test_the_closure_of_a_patch_to_a_library(monkeypatch):
    options = {"scale": 1.0}
    monkeypatch.setattr(nn.GELU, "forward", lambda self, h: h * options["scale"])
    case = warmed(small(lambda model, h, batch: model.act(h), act=nn.GELU()))
    assert_exact(case, replayed=True)
    options["scale"] = 1.01
    assert_exact(case, replayed=False, tolerance=1e-5)


def test_one_examples_length_is_not_kept_for_the_next():
    def last_state(model, batch):
        packed = nn.utils.rnn.pack_padded_sequence(batch["x"], batch["length"], batch_first=True)
        return model(packed)[1][0][-1].sum(1)

    batch = {"x": torch.randn(1, 8, 4), "length": torch.tensor([3])}
    case = warmed(zoo.Case(nn.LSTM(4, 4), last_state, batch))
    batch["length"] = torch.tensor([8])
    assert_exact(case, replayed=False)


def test_the_result_says_why_nothing_is_replayed():
    case = warmed(small(NEVER_REPLAYED["the clock"]))
    assert backward_clipped(*case).replay_problem == "the pass's code can reach time"


def test_autocast_around_the_call_drops_the_recording():
    case = warmed(small())
    with torch.autocast("cpu", torch.bfloat16):
        assert not backward_clipped(*case).replayed


COUNTER, GENERATOR, SEEN = itertools.count(), np.random.default_rng(0), []


def counting(model, h, batch):
    model.calls = getattr(model, "calls", 0) + 1
    return h


def importing(model, h, batch):
    import os

    return h * len(os.environ.get("NO_SUCH_VARIABLE", "."))


NEVER_REPLAYED = {
    "the clock": lambda model, h, batch: h * (time.time() > 0),
    "an iterator": lambda model, h, batch: h * (next(COUNTER) >= 0),
    "Python's generator": lambda model, h, batch: h * (random.random() < 2),
    "NumPy's generator": lambda model, h, batch: h * (np.random.rand() < 2),
    "an own generator": lambda model, h, batch: h * (GENERATOR.random() < 2),
    "a new generator": lambda model, h, batch: h * (np.random.default_rng().random() < 2),
    "a seed": lambda model, h, batch: torch.manual_seed(0) and h + 0 * torch.rand(WIDTH),
    "printing": lambda model, h, batch: print() or h,
    "a list that grows": lambda model, h, batch: SEEN.append(1) or h,
    "a counter": counting,
    "an import": importing,
    "a write to a buffer": lambda model, h, batch: h + 0 * model.steps.add_(1),
    "a weight as a list": lambda model, h, batch: h * model.inner.bias.tolist()[0],
    "a weight in a list": lambda model, h, batch: h * torch.tensor([model.inner.bias.detach()[0]]),
    "a shape from a weight": lambda model, h, batch: h * len((model.inner.bias > 0).nonzero()),
}


@pytest.mark.parametrize("name", NEVER_REPLAYED)
def test_code_that_may_act_otherwise_or_has_effects_keeps_running(name):
    case = small(NEVER_REPLAYED[name], steps=torch.zeros(()))
    assert not any(backward_clipped(*case).replayed for _ in range(7))
    assert recordings_of(case.model).problem


def test_a_write_to_a_complex_tensor_is_traced():
    def turned(model, h, batch):
        return h * torch.ones(WIDTH, dtype=torch.complex64).mul_(1j).imag

    case = small(turned)
    assert {backward_clipped(*case).method for _ in range(7)} == {"trace"}


def test_a_number_that_was_read_is_checked_in_each_replay():
    def middle(model, h, batch):
        h = F.dropout(h, 0.3)
        return h.sin() if model.gate > 0 else h.cos()

    case = warmed(small(middle, gate=torch.ones(())))
    assert backward_clipped(*case).replayed
    case.model.gate.neg_()
    found = []
    for each in (case, small(middle, gate=-torch.ones(()))):
        torch.manual_seed(1)
        result = backward_clipped(*each)
        assert not result.replayed
        found.append(result.norms)
    assert torch.equal(*found)  # The replay that stopped half way took no random numbers.


def test_a_constant_from_the_recorded_batch_is_caught_before_it_is_used(monkeypatch):
    """The planted graph takes its first batch for good, in place of each new one."""
    usual, case = graph.Graph.function, small()

    def stale(self):
        function, first = usual(self), list(case.batch.values())
        return lambda *inputs: function(*inputs[:2], *first)

    monkeypatch.setattr(graph.Graph, "function", stale)
    warmed(case, 3)
    assert_exact(moved_on(case), replayed=False)
    assert "other gradients than the trace" in recordings_of(case.model).problem
    assert_exact(moved_on(case), replayed=False)


def test_a_constant_that_the_guard_missed_is_caught_by_the_reference(monkeypatch):
    case = warmed(scaled(), 7)
    state = recordings_of(case.model)._state
    monkeypatch.setattr(guards.Guard, "state", lambda *_: state)
    case.model.scaling.number = 1.5
    assert_exact(case, replayed=False)  # The eighth batch is verified.
    assert "differs from the reference" in recordings_of(case.model).problem


def test_code_that_keeps_changing_is_recorded_ever_more_rarely(monkeypatch):
    made, usual, case = [], graph.Graph.function, small()
    monkeypatch.setattr(graph.Graph, "function", lambda self: made.append(1) or usual(self))
    for step in range(40):
        annealed = partial(lambda w, model, batch: w * losses_of(model, batch), 1 + step / 100)
        assert not backward_clipped(*case._replace(losses_of=annealed)).replayed
    assert 1 <= len(made) <= 6


def test_a_mode_that_watches_sees_the_models_own_code():
    case = warmed(zoo.Case(*small()))
    with torch.overrides.BaseTorchFunctionMode():
        assert not backward_clipped(*case).replayed
    assert backward_clipped(*case).replayed


def test_a_default_device_does_not_prevent_replay():
    with torch.device("cpu"):
        assert_exact(moved_on(warmed(small())), replayed=True)
