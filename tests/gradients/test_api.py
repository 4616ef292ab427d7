"""The contract of backward_clipped: its result, its transaction, its memory and bad input."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import has_torch_function
from torch.testing import assert_close
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

from tests.gradients.small import (
    EXAMPLES,
    WIDTH,
    assert_equals_the_loop,
    first_rows,
    looped,
    losses_of,
    small,
    unchanged,
)
from tests.gradients.zoo import clipped_sum, example_gradients, flat_grad, relative_error
from truetune import PrivacyError, backward_clipped


def with_a_read(m, h, b):
    return h / h.abs().max().item()


both_paths = pytest.mark.parametrize("middle", [unchanged, with_a_read], ids=["trace", "loop"])


def counting(case):
    """A list that gains the size of each batch that the model is run on."""
    sizes = []
    case.model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]["y"])))
    return sizes


@both_paths
def test_the_result_holds_each_examples_loss_norm_and_metrics(middle):
    case = small(middle)

    def with_metrics(model, batch):
        return losses_of(model, batch), {"guess": model(batch).argmax(1)}

    result = backward_clipped(case.model, with_metrics, case.batch)
    rows = [{k: v[i, None] for k, v in case.batch.items()} for i in range(EXAMPLES)]
    assert_close(result.losses, torch.cat([losses_of(case.model, row) for row in rows]))
    assert_close(result.metrics["guess"], torch.cat([case.model(row).argmax(1) for row in rows]))
    assert_close(result.norms, looped(case).norm(dim=1))
    assert result.method == ("trace" if middle is unchanged else "loop")
    assert (result.reason is None) == (result.method == "trace")
    assert not result.losses.requires_grad


@both_paths
def test_the_sum_is_added_to_grad_and_unused_weights_get_zeros(middle):
    case = small(middle)
    case.model.first.bias.requires_grad_(False)
    case.model.last.weight.grad = torch.ones(WIDTH, 3).T
    expected = flat_grad(case.model) + clipped_sum(looped(case), 0.5)
    backward_clipped(*case, 0.5)
    assert_close(flat_grad(case.model), expected)
    assert_close(case.model.inner.weight.grad, torch.zeros(WIDTH, WIDTH))
    assert case.model.first.bias.grad is None


def test_a_sparse_grad_is_added_to():
    case = small(
        lambda m, h, b: h + m.table(b["y"])[:, None], table=nn.Embedding(9, 6, sparse=True)
    )
    clipped = clipped_sum(looped(case), 0.5)
    losses_of(case.model, case.batch).sum().backward()
    expected = flat_grad(case.model) + clipped
    backward_clipped(*case, 0.5)
    assert_close(flat_grad(case.model), expected)


@both_paths
def test_batches_of_none_and_one_are_ordinary(middle):
    case = small(middle)
    result = backward_clipped(*first_rows(case, 0))
    assert result.losses.shape == result.norms.shape == (0,)
    assert all(not weight.grad.any() for weight in case.model.parameters())
    assert_equals_the_loop(first_rows(case, 1))


@both_paths
def test_double_precision_is_kept(middle):
    case = small(middle)
    case.model.double()
    case.batch["x"] = case.batch["x"].double()
    assert assert_equals_the_loop(case, tolerance=1e-12).norms.dtype == torch.float64


@both_paths
@pytest.mark.parametrize("outer", [torch.no_grad, torch.inference_mode])
def test_gradients_are_taken_where_the_caller_has_switched_them_off(outer, middle):
    case = small(middle)
    with outer():
        backward_clipped(*case, 0.5)
    assert_close(flat_grad(case.model), clipped_sum(looped(case), 0.5))
    assert not case.model.last.weight.grad.is_inference()


@both_paths
def test_an_outer_autocast_rounds_the_model_but_not_the_clipping(middle):
    case = small(middle)
    exact = clipped_sum(looped(case), 0.01)
    with torch.autocast("cpu", torch.bfloat16):
        result = backward_clipped(*case, 0.01)
        assert 1e-4 < relative_error(flat_grad(case.model), exact) < 0.05
        case.model.zero_grad()
        case.batch["x"][1:] = torch.nan
        backward_clipped(*case, 0.01)
    assert result.method == ("trace" if middle is unchanged else "loop")
    assert float(flat_grad(case.model).norm()) == pytest.approx(0.01, rel=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_dropout(reentrant):
    def block(m, h):
        return m.inner(F.dropout(h, 0.5)).tanh()

    gradients = []
    for run in (lambda f, *args: f(*args), functools.partial(checkpoint, use_reentrant=reentrant)):
        case = small(lambda m, h, b, run=run: run(block, m, h))
        assert backward_clipped(*case, torch.inf).method == "trace"
        gradients.append(flat_grad(case.model))
    plain = small(lambda m, h, b: block(m, h))  # so the comparison used up no random numbers
    losses_of(plain.model, plain.batch).sum().backward()
    assert_close(gradients, [flat_grad(plain.model)] * 2)


NOISES = {
    "normal": lambda h: h + torch.normal(torch.zeros(h.shape), 0.5),
    "uniform": lambda h: h * torch.empty_like(h).uniform_(0.9, 1.1),
    "integers": lambda h: h + torch.empty_like(h).random_(1, 4),
    "choice": lambda h: h + torch.ones(len(h), 9).multinomial(1)[..., None],
    "beta": lambda h: h * torch.distributions.Beta(2.0, 2.0).sample((len(h), 1, 1)),
    "drop_path": lambda h: h * h.new_empty(len(h), 1, 1).bernoulli_(0.5) / 0.5,
}


@pytest.mark.parametrize("noise", NOISES)
def test_randomness_is_not_mistaken_for_mixing(noise):
    assert backward_clipped(*small(lambda m, h, b: NOISES[noise](h))).reason is None


@pytest.mark.parametrize(
    "hook",
    [
        lambda gradient: gradient.clamp(-0.01, 0.01),
        lambda gradient: gradient / gradient.norm() + 1,
        lambda gradient: gradient.mul_(2),
        lambda gradient: gradient * gradient.max().item(),
        lambda gradient: gradient * float(gradient.numpy().max()),
    ],
)
def test_a_hook_on_a_weight_sees_each_examples_gradient_alone(hook):
    case = small()
    case.model.last.weight.register_hook(hook)
    backward_clipped(*case, 0.5)
    assert_close(flat_grad(case.model), clipped_sum(example_gradients(*case), 0.5))


def fails_in_forward(m, h, b):
    m.calls += 1
    m.eval()
    if (b["y"] == 1).any():
        raise KeyError("the user's own")
    return h


def fails_in_backward(m, h, b):
    h.register_hook(lambda gradient: fails_in_forward(m, gradient, b))
    return h


def is_interrupted(m, h, b):
    m.calls += 1
    raise KeyboardInterrupt("the user's own")


@pytest.mark.parametrize("middle", [fails_in_forward, fails_in_backward, is_interrupted])
def test_an_error_leaves_gradients_buffers_hooks_and_modes_as_they_were(middle):
    case = small(middle, calls=torch.zeros(()))
    case.model.last.bias.grad = torch.ones(3)
    before = flat_grad(case.model)
    with pytest.raises((KeyError, KeyboardInterrupt), match="the user's own"):
        backward_clipped(*case)
    assert torch.equal(flat_grad(case.model), before)
    assert case.model.last.weight.grad is None
    assert (case.model.calls, case.model.training) == (0, True)
    assert _get_current_dispatch_mode() is None
    assert not has_torch_function((before,))
    case.model.middle = unchanged
    losses_of(case.model, case.batch).sum().backward()
    assert_close(flat_grad(case.model), before + looped(case).sum(0))


def test_the_callers_batch_is_not_written_to():
    case = small(lambda m, h, b: h + b["mask"].logical_not_()[..., None])
    before = case.batch["mask"].clone()
    backward_clipped(*case)
    assert torch.equal(case.batch["mask"], before)


def in_a_hook(m, h, b):
    h.register_hook(lambda gradient: gradient / gradient.norm().item())
    return h


def fails_in_a_batch(m, h, b):
    return h.view(1, 5, WIDTH)


@pytest.mark.parametrize("middle", [unchanged, with_a_read, in_a_hook, fails_in_a_batch])
def test_activations_are_freed_without_the_garbage_collector(middle):
    case, tensors = small(middle), []
    for layer in (case.model.first, case.model.last):
        layer.register_forward_hook(
            lambda _, args, out: tensors.extend(
                weakref.ref(t._base if t._is_view() else t) for t in (args[0], out)
            )
        )
    gc.disable()
    try:
        backward_clipped(*case)
        assert tensors
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()


@both_paths
def test_the_engine_does_not_keep_a_model_alive(middle):
    case = small(middle)
    backward_clipped(*case)
    model = weakref.ref(case.model)
    del case
    assert model() is None


@pytest.mark.parametrize(
    ("middle", "passes"), [(unchanged, [EXAMPLES]), (with_a_read, [1] * EXAMPLES)]
)
def test_a_second_call_does_not_pay_twice(middle, passes):
    case = small(middle)
    sizes, reasons = counting(case), []
    for weight in (0.1, 0.12):
        sizes.clear()
        made_anew = lambda m, b, weight=weight: weight * losses_of(m, b)  # noqa: E731
        reasons.append(backward_clipped(case.model, made_anew, case.batch).reason)
    assert sizes == passes
    assert reasons[0] == reasons[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda losses: losses / len(losses),
        lambda losses: losses * torch.arange(1, 1 + len(losses)),
        lambda losses: losses * (2 if len(losses) > 3 else 1),
    ],
    ids=["size", "position", "large_size"],
)
def test_dependence_on_batch_size_or_position_is_left_to_the_reference(change):
    case = small()._replace(losses_of=lambda m, b: change(losses_of(m, b)))
    backward_clipped(*first_rows(case, 2))
    assert "in a batch than alone" in assert_equals_the_loop(case).reason


class Losses:
    def __init__(self, divides):
        self.divides = divides

    def __call__(self, model, batch):
        return with_a_term(model, batch, self.divides)


def with_a_term(model, batch, weight):
    losses = losses_of(model, batch)
    return losses + weight * losses / len(losses)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (losses_of, lambda m, b: with_a_term(m, b, 1)),
        tuple(functools.partial(with_a_term, weight=weight) for weight in (0.0, 0.5)),
        tuple(lambda m, b, *, on=on: with_a_term(m, b, on) for on in (False, True)),
        (Losses(False), Losses(True)),
        (Losses(False).__call__, Losses(True).__call__),
    ],
    ids=["function", "partial", "keyword", "object", "method"],
)
def test_another_losses_of_is_verified_anew(first, second):
    case = small()
    assert assert_equals_the_loop(case._replace(losses_of=first)).method == "trace"
    assert assert_equals_the_loop(case._replace(losses_of=second)).method == "loop"


@pytest.mark.parametrize(("as_buffer", "noticed_at"), [(False, 2), (True, 8)])
def test_a_term_that_is_switched_on_later_is_verified_then(as_buffer, noticed_at):
    weight = torch.tensor if as_buffer else float
    case = small(lambda m, h, b: h + m.weight / len(h), weight=weight(0.0))
    methods = [backward_clipped(*case).method]
    case.model.weight = weight(1.0)
    methods += [backward_clipped(*case).method for _ in range(7)]
    assert methods.index("loop") + 1 == noticed_at


def test_another_set_of_trainable_weights_is_verified_anew():
    def middle(m, h, b):
        if h.requires_grad:
            h.register_hook(lambda gradient: gradient / len(gradient))
        return h

    case = small(middle)
    case.model.first.requires_grad_(False)
    assert assert_equals_the_loop(case).method == "trace"
    case.model.first.requires_grad_(True)
    assert assert_equals_the_loop(case).method == "loop"


def calls_backward(model, batch):
    losses_of(model, batch).sum().backward()
    return losses_of(model, batch)


OUTSIDE = nn.Parameter(torch.ones(()))
BAD_INPUT = {
    "zero_bound": ({"max_norm": 0.0}, ValueError, "max_norm"),
    "nan_bound": ({"max_norm": torch.nan}, ValueError, "max_norm"),
    "no_module": ({"model": print}, ValueError, "nn.Module"),
    "frozen": ({"model": nn.Linear(1, 1).requires_grad_(False)}, ValueError, "no trainable"),
    "lazy": ({"model": nn.LazyLinear(1)}, ValueError, "no shape yet"),
    "half": ({"model": nn.Linear(1, 1).bfloat16()}, PrivacyError, "float32"),
    "parallel": ({"model": nn.DataParallel(nn.Linear(1, 1))}, PrivacyError, "DataParallel"),
    "no_dict": ({"batch": [torch.ones(2)]}, ValueError, "dict of tensors"),
    "no_tensor": ({"batch": {"x": ["a"]}}, ValueError, r"batch\['x'\]"),
    "no_axis": ({"batch": {"x": torch.ones(())}}, ValueError, "axis 0"),
    "ragged": ({"batch": {"x": torch.ones(2), "y": torch.ones(3)}}, ValueError, "same size"),
    "mean": ({"losses_of": lambda m, b: losses_of(m, b).mean()}, ValueError, "reduction='none'"),
    "logits": ({"losses_of": lambda m, b: m(b)}, ValueError, r"shape \(4, 3\)"),
    "metric": ({"losses_of": lambda m, b: (losses_of(m, b), {"a": 1})}, ValueError, "metric 'a'"),
    "backward": ({"losses_of": calls_backward}, PrivacyError, "calls backward"),
    "outside": ({"losses_of": lambda m, b: losses_of(m, b) * OUTSIDE}, PrivacyError, "not part"),
}


@pytest.mark.parametrize("name", BAD_INPUT)
def test_bad_input_is_named_and_changes_nothing(name):
    change, error, message = BAD_INPUT[name]
    case = small()
    with pytest.raises(error, match=message):
        backward_clipped(**case._asdict() | change)
    assert all(weight.grad is None for weight in (*case.model.parameters(), OUTSIDE))


def test_running_out_of_memory_is_no_reason_for_the_reference():
    def losses_of(model, batch):
        if len(batch["x"]) > 1:
            raise torch.OutOfMemoryError
        return model(batch["x"]).sum(1)

    with pytest.raises(torch.OutOfMemoryError):
        backward_clipped(torch.nn.Linear(3, 2), losses_of, {"x": torch.ones(4, 3)})
