"""The reference equals autograd by hand, runs no fast path, and guards the model on its own."""

import copy
import inspect
import subprocess
import sys
from collections import deque

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import truetune
from tests.checking.faulty import MIXING, REMEMBERING
from tests.gradients import zoo
from tests.gradients.forbidding import FastPathRan, forbid_fast_paths
from tests.gradients.small import STEPS, WIDTH, first_rows, looped, losses_of, small
from tests.gradients.tracing.raw_trace import raw_pass
from tests.gradients.zoo import clipped_sum, flat_grad, relative_error
from truetune import PrivacyError, backward_clipped
from truetune.errors import InputError
from truetune.gradients.api import build_engine
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.fused import cross_entropy
from truetune.gradients.reference import ReferencePass, per_example_losses
from truetune.gradients.tracing.model_state import ModelState
from truetune.models.objectives.task_loss import TaskLosses, with_head
from truetune.tasks.registry import task_named

METHODS = ("auto", "reference")


def by_reference(case, max_norm=1.0):
    return backward_clipped(*case, max_norm, gradient_method="reference")


def with_a_read(h):
    assert h.isfinite().all()
    return h


def test_importing_the_reference_imports_no_tracer():
    code = "import sys, truetune.gradients.engine; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "truetune.gradients.reference" in loaded
    fast = ("tracing", "factored", "fused", "verification")
    assert not {f"truetune.gradients.{name}" for name in fast} & set(loaded)


@pytest.mark.parametrize(("name", "lora"), [("gpt2", False), ("t5", True), ("mixtral", False)])
def test_forced_it_equals_autograd_by_hand_and_runs_no_fast_path(name, lora, monkeypatch):
    case = zoo.build(name, lora=lora, checkpointing=lora)
    gradients = zoo.example_gradients(*case)
    max_norm = float(gradients.norm(dim=1).median())
    forbid_fast_paths(monkeypatch)
    result = by_reference(case, max_norm)
    assert relative_error(flat_grad(case.model), clipped_sum(gradients, max_norm)) < 1e-5
    assert (result.method, result.reason) == ("loop", "gradient_method is 'reference'")
    with pytest.raises(FastPathRan):
        backward_clipped(*case)


def test_an_unknown_method_is_named():
    for function in (backward_clipped, truetune.check):
        with pytest.raises(ValueError, match="'auto' or 'reference', not 'loop'"):
            function(*small(), gradient_method="loop")


@pytest.mark.parametrize("examples", [1, 3])
def test_a_fault_in_the_fused_output_layer_is_caught_and_not_repeated(examples, monkeypatch):
    model, _, batch = first_rows(zoo.build("llama"), examples)
    plain = TaskLosses(task_named("causal_lm"))
    fused, right = with_head(plain, model), cross_entropy.OutputLayer.losses
    assert fused.head

    def wrong(*given, **named):
        losses, gradient = right(*given, **named)
        return losses, 2 * gradient

    monkeypatch.setattr(cross_entropy.OutputLayer, "losses", wrong)
    expected = clipped_sum(zoo.example_gradients(model, plain, batch), 0.5)
    assert (
        "another result in a batch than alone" in backward_clipped(model, fused, batch, 0.5).reason
    )
    assert relative_error(flat_grad(model), expected) < 1e-5


WEIGHTS = torch.tensor([1.0, 7.0, 3.0])
SHARES = {"first.weight": 0.6, "first.bias": 0.0, "last.weight": 0.64, "last.bias": 0.48}
STYLES = {
    "flat": Clipping(0.1),
    "by_layer": Clipping(0.1, "by_layer"),
    "by_layer_with_shares": Clipping(0.1, "by_layer", shares=SHARES),
}


def weighted(model, batch):
    return per_example_losses(lambda: F.cross_entropy(model(batch), batch["y"], WEIGHTS), batch)


def clipped_by_hand(model, row, style):
    names, weights = zip(*model.named_parameters(), strict=True)
    parts = torch.autograd.grad(losses_of(model, row)[0], weights, materialize_grads=True)
    whole = torch.cat([part.flatten() for part in parts])
    if style == "flat":
        return whole * min(1, 0.1 / whole.norm())
    shares = SHARES if "shares" in style else dict.fromkeys(names, len(names) ** -0.5)
    return torch.cat(
        [
            part.flatten() * min(1, 0.1 * shares.get(name, 0) / max(part.norm(), 1e-30))
            for name, part in zip(names, parts, strict=True)
        ]
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("style", STYLES)
def test_class_weights_act_after_clipping_and_nan_counts_as_zero(style, method):
    model, _, batch = small()
    batch["x"][3] = torch.nan
    rows = [{name: each[[row]] for name, each in batch.items()} for row in range(3)]
    expected = sum(clipped_by_hand(model, row, style) * WEIGHTS[row["y"]] / 7 for row in rows)
    result = build_engine(method).add_clipped(model, weighted, batch, STYLES[style])
    assert result.method == ("trace" if method == "auto" else "loop")
    assert result.norms.isfinite().tolist() == [True, True, True, False]
    assert relative_error(flat_grad(model), expected) < 1e-5


def test_shares_that_would_break_the_bound_are_refused():
    with pytest.raises(ValueError, match="at most 1"):
        Clipping(1.0, "by_layer", shares={"a": 0.8, "b": 0.8})


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pass_adds_up_its_backward_calls_and_touches_no_weights_grad(reentrant):
    model, points = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(1, 3)
    points.requires_grad_()

    def losses():
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        return checkpoint(model, points, use_reentrant=reentrant).sum(), slope.square().sum()

    twin_loss = model(points).sum() + losses()[1]
    *expected, of_points = torch.autograd.grad(twin_loss, [*model.parameters(), points])
    with ReferencePass(model) as current:
        current.backward(model(points.detach()).exp().sum())
        current.zero_grad()
        for loss in losses():
            current.backward(loss)
    assert_close([current.gradients[name] for name, _ in model.named_parameters()], expected)
    assert_close((current.loss, points.grad), (twin_loss.detach(), of_points))
    assert current.is_finite
    assert all(weight.grad is None for weight in model.parameters())


def test_a_loss_scale_keeps_small_half_precision_gradients():
    model, found = nn.Linear(1, 1, bias=False), []
    for scale in (1.0, 2.0**20):
        with ReferencePass(model) as current:
            current.backward(model(torch.ones(1, 1)).half().float().sum() * 1e-9, scale=scale)
        found.append(float(current.gradients["weight"]))
    assert found == [0, pytest.approx(1e-9, rel=1e-3)]


def test_a_state_set_aside_is_the_earlier_one_inside_and_the_later_one_after():
    def middle(m, h, b):
        m.calls += 1
        m.steps += 1
        return h

    case = small(middle, calls=0, steps=torch.zeros(()))
    raw_pass(case, state := ModelState(case.model))
    with state.set_aside():
        for _ in range(2):
            assert (case.model.calls, case.model.steps) == (0, 0)
            case.model(case.batch)
            state.restore()
    assert (case.model.calls, case.model.steps) == (1, 1)
    state.restore()
    assert (case.model.calls, case.model.steps) == (0, 0)


def test_every_example_meets_the_same_model_whose_state_advances_once():
    def middle(m, h, b):
        m.calls += 1
        m.inner.bias.data.mul_(0.5)
        return m.layer(m.inner(h)) / m.calls

    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
    case = small(middle, calls=0, layer=layer)
    for _ in range(2):
        plain, expected = copy.deepcopy(case.model), clipped_sum(looped(case), 0.1)
        plain(case.batch)
        case.model.zero_grad()
        by_reference(case, 0.1)
        assert relative_error(flat_grad(case.model), expected) < 1e-5
        assert_close(case.model.state_dict(), plain.state_dict())
    assert case.model.calls == 2


def test_a_buffer_of_random_draws_holds_no_data():
    case = small(lambda m, h, b: h + m.noise.normal_(), noise=torch.zeros(WIDTH))
    torch.manual_seed(1)
    expected = clipped_sum(looped(case), 0.1)
    torch.manual_seed(1)
    by_reference(case, 0.1)
    assert relative_error(flat_grad(case.model), expected) < 1e-5


def test_a_large_frozen_weight_that_learns_is_refused_and_put_back():
    def middle(m, h, b):
        m.codes.data[0, :WIDTH].lerp_(h.detach().mean((0, 1)), 0.1)
        return h

    case = small(middle, codes=nn.Parameter(torch.zeros(2, 1 << 20), requires_grad=False))
    with pytest.raises(PrivacyError, match="updates `codes`"):
        by_reference(case)
    assert not case.model.codes.any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", [list, deque])
@pytest.mark.parametrize("place", ["the model", "a closure"])
def test_a_queue_of_earlier_examples_is_refused(place, kind, method):
    outside = kind()

    def middle(m, h, b):
        queue = m.queue if place == "the model" else outside
        result = with_a_read(h) + sum(queue)
        queue.append(h.detach().mean(0))
        return result

    case = small(middle, queue=kind())
    with pytest.raises(PrivacyError, match="from one batch"):
        backward_clipped(*case, gradient_method=method)
    assert not case.model.queue
    assert all(weight.grad is None for weight in case.model.parameters())


def test_a_tensor_kept_for_inspection_is_put_back_and_costs_no_pass_later():
    passes = []

    def middle(m, h, b):
        passes.append(len(h))
        m.latest = h.detach()
        return h

    case = small(middle, latest=None)
    by_reference(case)
    passes.clear()
    by_reference(case)
    assert (case.model.latest, passes) == (None, [1, 1, 1, 1])


@pytest.mark.parametrize("name", [*MIXING, *REMEMBERING])
def test_check_finds_faults_without_the_tracer(name, monkeypatch):
    case = (MIXING | REMEMBERING)[name][0]()
    before = copy.deepcopy(case.model.state_dict())
    forbid_fast_paths(monkeypatch)
    (problem,) = truetune.check(*case, gradient_method="reference").problems
    assert ("influence one another" if name in MIXING else "no epsilon would hold") in problem
    assert_close(case.model.state_dict(), before, rtol=0, atol=0)


def squeezes(m, h, b):
    pooled = h.mean(1, keepdim=True).squeeze()
    return pooled.softmax(1)[:, None]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("examples", [1, 4])
def test_a_model_that_cannot_take_one_example_is_told_so_with_its_lines(examples, method):
    line = inspect.getsourcelines(squeezes)[1]
    message = (
        rf"fails on a batch of one.*IndexError at \S*test_reference.py:{line + 2}"
        rf".*`.squeeze\(\)` at \S*test_reference.py:{line + 1} "
    )
    with pytest.raises(InputError, match=message):
        backward_clipped(*first_rows(small(squeezes), examples), gradient_method=method)
    (problem,) = truetune.check(*small(squeezes), gradient_method=method).problems
    assert "fails on a batch of one" in problem


def test_batch_norm_that_rejects_one_example_is_refused_for_what_it_learns():
    case = small(lambda m, h, b: m.layer(h.mean(2))[..., None] * h, layer=nn.BatchNorm1d(STEPS))
    with pytest.raises(PrivacyError, match=r"layer \(BatchNorm1d\).*GroupNorm"):
        by_reference(case)
    assert case.model.layer.num_batches_tracked == 0
