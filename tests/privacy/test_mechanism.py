import math
from dataclasses import replace

import pytest

from truetune.errors import InputError
from truetune.privacy.accounting import epsilon_of_phases
from truetune.privacy.mechanism import Mechanism

MECHANISM = Mechanism(
    records=500, expected_batch_size=100, steps=100, noise_multiplier=2, max_grad_norm=3, delta=1e-6
)


def epsilon_of(mechanism, steps=None):
    return epsilon_of_phases([mechanism.phase(steps)], mechanism.delta)


def test_rate_noise_and_epsilon_derive_from_the_fields():
    assert (MECHANISM.sample_rate, MECHANISM.noise_std) == (0.2, 6)
    assert epsilon_of(MECHANISM) == pytest.approx(5.672056, abs=0.02)  # microsoft/prv_accountant


def test_a_batch_larger_than_the_data_takes_every_record():
    assert replace(MECHANISM, expected_batch_size=2048).sample_rate == 1


def test_epsilon_grows_from_zero_with_each_step_to_within_the_target():
    mechanism = Mechanism.calibrated(
        records=200, expected_batch_size=20, steps=12, target_epsilon=3, max_grad_norm=1, delta=1e-5
    )
    spent = [epsilon_of(mechanism, steps) for steps in range(13)]
    assert spent == sorted(set(spent))
    assert spent[0] == 0
    assert 2.99 < spent[-1] == epsilon_of(mechanism) <= 3


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("records", 0),
        ("expected_batch_size", 0),
        ("steps", -1),
        ("noise_multiplier", -1),
        ("max_grad_norm", 0),
        ("max_grad_norm", math.inf),
        ("delta", math.nan),
    ],
)
def test_a_senseless_mechanism_cannot_be_made(field, value):
    with pytest.raises(InputError):
        replace(MECHANISM, **{field: value})
