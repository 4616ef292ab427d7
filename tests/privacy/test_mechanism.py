import math
from dataclasses import replace

import pytest
import torch

from truetune.errors import InputError
from truetune.privacy.accounting import Phase, epsilon_of_phases
from truetune.privacy.ledger import Ledger
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.private_step import private_step
from truetune.privacy.randomness import SecretKey

MECHANISM = Mechanism(sample_rate=0.2, expected_batch_size=100, noise_multiplier=2, max_grad_norm=3)


def test_the_draw_the_noise_and_epsilon_derive_from_the_fields():
    assert len(MECHANISM.sample(SecretKey.insecure(0), 1, 100_000)) == pytest.approx(2e4, rel=0.03)
    assert MECHANISM.noise_std == 6
    spent = epsilon_of_phases([MECHANISM.phase(100)], 1e-6)
    assert spent == pytest.approx(5.672056, abs=0.02)  # microsoft/prv_accountant


@pytest.mark.parametrize("loss_scale", [1, 64])
def test_a_private_step_is_charged_noised_and_divided(loss_scale):
    sums, charges = {"w": torch.full((100_000,), 50.0 * loss_scale)}, []
    key = SecretKey.insecure(0)
    private_step(sums, MECHANISM, key, 1, charges.append, loss_scale=loss_scale)
    assert charges == [Phase(2, 0.2, 1)]
    assert sums["w"].mean() == pytest.approx(0.5, abs=1e-3)
    assert sums["w"].std() == pytest.approx(0.06, rel=0.01)


def test_epsilon_grows_from_zero_with_each_step_to_within_the_target():
    noise = Ledger().noise_for(3, 0.1, 12, 1e-5)
    spent = [Ledger().plus(Phase(noise, 0.1, steps)).epsilon(1e-5) for steps in range(13)]
    assert spent == sorted(set(spent))
    assert spent[0] == 0
    assert 2.99 < spent[-1] <= 3


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("sample_rate", 1.5),
        ("expected_batch_size", 0),
        ("noise_multiplier", -1),
        ("noise_multiplier", math.nan),
        ("max_grad_norm", 0),
        ("max_grad_norm", math.inf),
    ],
)
def test_a_senseless_mechanism_cannot_be_made(field, value):
    with pytest.raises(InputError):
        replace(MECHANISM, **{field: value})
