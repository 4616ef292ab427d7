"""Small models written as one function, and what the engine and the raw trace make of them."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.gradients.tracing.raw_trace import raw_pass, taken_apart
from tests.gradients.zoo import Case, clipped_sum, example_gradients, flat_grad, relative_error
from truetune import backward_clipped
from truetune.backend.batch import size_of

EXAMPLES, STEPS, WIDTH, CLASSES = 4, 5, 6, 3


class Small(nn.Module):
    """`middle(model, h, batch)` turns h, [examples, STEPS, WIDTH], into [examples, any, WIDTH]."""

    def __init__(self, middle, parts):
        super().__init__()
        self.middle = middle
        self.first, self.inner = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.last = nn.Linear(WIDTH, CLASSES)
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, batch):
        return self.last(self.middle(self, self.first(batch["x"]), batch).tanh().mean(1))


def losses_of(model, batch):
    return F.cross_entropy(model(batch), batch["y"], reduction="none")


def unchanged(model, h, batch):
    return h


def small(middle=unchanged, **parts):
    torch.manual_seed(0)
    batch = {
        "x": torch.randn(EXAMPLES, STEPS, WIDTH) * torch.tensor([1, 4, 0.3, 2])[:, None, None],
        "mask": torch.arange(STEPS) < torch.tensor([[3], [5], [2], [4]]),
        "y": torch.tensor([2, 0, 1, 0]),
    }
    return Case(Small(middle, copy.deepcopy(parts)), losses_of, batch)


def first_rows(case, count):
    return case._replace(batch={name: values[:count] for name, values in case.batch.items()})


def looped(case):
    """[examples, elements], each from its own copy of the model, since some models have state."""
    rows = [{k: v[i, None] for k, v in case.batch.items()} for i in range(size_of(case.batch))]
    return torch.cat([example_gradients(copy.deepcopy(case.model), case[1], row) for row in rows])


def materialize(finished):
    """[examples, elements]"""
    rows, _ = taken_apart(finished)
    return torch.stack([torch.cat([gradient.flatten() for gradient in row]) for row in rows])


def assert_traced_exactly(case):
    expected, finished = looped(case), raw_pass(case)
    assert finished.reason is None
    assert relative_error(materialize(finished), expected) < 1e-5


def assert_equals_the_loop(case, tolerance=1e-5):
    """Returns the engine's result."""
    gradients = looped(case)
    max_norm = float(gradients.norm(dim=1).median())
    case.model.zero_grad()
    result = backward_clipped(*case, max_norm)
    assert relative_error(flat_grad(case.model), clipped_sum(gradients, max_norm)) < tolerance
    return result


def assert_left_to_the_loop(case):
    assert raw_pass(case).reason is not None
    result = assert_equals_the_loop(case)
    assert result.method == "loop"
    return result


def collector():
    """A dict of functions by name, and a decorator that adds to it."""
    found = {}

    def collect(function):
        found[function.__name__] = function
        return function

    return found, collect
