"""Brings a set-up to the point where it is replayed, and compares a replay with the plain loop."""

import torch

from tests.gradients import zoo
from truetune import backward_clipped
from truetune.backend.batch import pick, size_of
from truetune.gradients import api

# Verify, learn the code, record, and try the recording.
PASSES_BEFORE_A_REPLAY = 4


def warmed(case, passes=PASSES_BEFORE_A_REPLAY):
    for _ in range(passes):
        backward_clipped(*case)
    return case


def recordings_of(model):
    return api._ENGINES[model]["auto"].recordings


def moved_on(case):
    """Other weights, and each example in another row, so that nothing recorded may be kept."""
    with torch.no_grad():
        for weight in case.model.parameters():
            if weight.requires_grad:
                weight.add_(0.02 * torch.randn_like(weight))
    count = size_of(case.batch)
    return case._replace(batch=pick(case.batch, [*range(1, count), 1]))


def assert_exact(case, replayed, tolerance=1e-4):
    gradients = zoo.example_gradients(*case)
    max_norm = float(gradients.norm(dim=1).median())
    case.model.zero_grad()
    result = backward_clipped(*case, max_norm)
    assert result.method == "trace", result.reason
    assert result.replayed == replayed, recordings_of(case.model).problem
    expected = zoo.clipped_sum(gradients, max_norm)
    assert zoo.relative_error(zoo.flat_grad(case.model), expected) < tolerance
