"""Whatever a model is composed of, an example's gradient is the one that it has alone."""

import pytest
import torch

import truetune
from tests.gradients.forbidding import without_fused_layers
from tests.gradients.random_models import APART, MIXING, random_case
from tests.gradients.tracing.raw_trace import (
    assert_equal_to_loop,
    by_plain_loop,
    by_raw_trace,
    flat,
)
from truetune.backend.parameters import trainable

SEEDS = range(400)
TOLERANCE = 1e-6  # norms carry a slack for rounding, and are added up in fp32


def is_traced_and_right(seed):
    case = random_case(seed)
    cause, gradients, norms = by_raw_trace(*case)
    if cause is None:
        try:
            assert_equal_to_loop(gradients, norms, by_plain_loop(*case), TOLERANCE)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {case[0].names}") from error
    return cause is None


def test_a_trace_that_reports_no_cause_equals_the_reference_and_most_do():
    traced = {seed for seed in SEEDS if is_traced_and_right(seed)}
    apart = {seed for seed in SEEDS if not random_case(seed)[0].mixes}
    assert len(traced & apart) >= 0.8 * len(apart)


def test_the_seeds_cover_every_step():
    assert {name for seed in SEEDS for name in random_case(seed)[0].names} == {*APART, *MIXING}


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_the_clipped_sum_equals_the_reference_by_either_method(seed, monkeypatch):
    if seed % 2:  # as PrivacyEngine traces linear layers
        without_fused_layers(monkeypatch)
    model, losses_of, batch = random_case(seed)
    gradients = by_plain_loop(model, losses_of, batch)
    norms = gradients.norm(dim=1)
    max_norm = float(norms.median())
    result = truetune.backward_clipped(model, losses_of, batch, max_norm)
    found = flat(weight.grad for weight in trainable(model).values())
    expected = (max_norm / norms).clamp(max=1) @ gradients
    assert (found - expected).norm() <= TOLERANCE * expected.norm()
    torch.testing.assert_close(result.norms.double(), norms, rtol=TOLERANCE, atol=0)
