import math
import subprocess
import sys

import pytest
from opacus.accountants import PRVAccountant
from scipy.optimize import brentq
from scipy.stats import norm

from truetune.errors import InputError
from truetune.privacy.accounting import Phase, epsilon_of, epsilon_of_phases, noise_for
from truetune.privacy.accounting.epsilon import default_delta

# noise multiplier, sample rate, steps, delta, epsilon
PUBLISHED = [
    # Opacus's tests (PRV); the figure includes 0.01 of slack.
    (1.5, 0.04, 2249, 1e-5, 6.777396),
    # microsoft/prv_accountant, by way of Opacus's tests; each includes 0.01 of slack.
    (0.8, 0.001, 1000, 1e-6, 0.477771),
    (0.8, 0.05, 100, 1e-6, 6.741052),
    (2.0, 0.2, 100, 1e-6, 5.672056),
    (1.5, 0.001, 20000, 1e-6, 0.437005),
    # TensorFlow Privacy's tests (PLD).
    (0.7, 0.01, 120, 1e-5, 2.461238),
    (0.7, 1, 2, 1e-5, 10.122495),
]


def exact_gaussian_epsilon(noise, steps, delta):
    """With every record in every step, the run is one Gaussian, whose curve has a closed form."""
    shift = math.sqrt(steps) / noise

    def excess(epsilon):
        discounted = math.exp(epsilon + norm.logcdf(-shift / 2 - epsilon / shift))
        return norm.cdf(shift / 2 - epsilon / shift) - discounted - delta

    return brentq(excess, 0, 1e5)


@pytest.mark.parametrize(("noise", "rate", "steps", "delta", "published"), PUBLISHED)
def test_epsilon_agrees_with_published_figures(noise, rate, steps, delta, published):
    assert epsilon_of(noise, rate, steps, delta) == pytest.approx(published, abs=0.02)


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(
    "history",
    [
        [(0.6, 0.003, 30)],
        [(1.1, 0.02, 400)],
        [(4.0, 0.5, 20)],
        [(0.9, 0.01, 100), (2.0, 0.1, 50), (1.2, 0.01, 1)],
    ],
)
def test_epsilon_agrees_with_a_second_accountant(history):
    prv = PRVAccountant()
    prv.history = history
    estimate = prv.get_epsilon(1e-5, eps_error=0.01) - 0.01
    assert epsilon_of_phases([Phase(*phase) for phase in history], 1e-5) == pytest.approx(
        estimate, abs=0.005
    )


@pytest.mark.parametrize("delta", [1e-3, 1e-9])
@pytest.mark.parametrize(
    ("noise", "steps"),
    # The last three give epsilons around and past 709, where exp() leaves the range of a float.
    [(40, 1), (1, 1), (5, 300), (200, 20_000), (0.03, 1), (0.29, 100), (0.02, 1)],
)
def test_epsilon_is_never_below_the_exact_one_and_close_to_it(noise, steps, delta):
    exact = exact_gaussian_epsilon(noise, steps, delta)
    assert exact <= epsilon_of(noise, 1, steps, delta) <= 1.003 * exact


def test_phases_of_very_different_noise_compose_like_one_gaussian():
    exact = exact_gaussian_epsilon(1, steps=2 / 0.5**2 + 900 / 30**2, delta=1e-6)
    assert exact <= epsilon_of_phases([Phase(0.5, 1, 2), Phase(30, 1, 900)], 1e-6) <= 1.003 * exact


def test_no_steps_give_zero_and_no_noise_gives_infinity():
    assert epsilon_of(1, 0.1, 0, 1e-5) == epsilon_of(0, 0.1, 0, 1e-5) == 0
    assert epsilon_of(1, 0, 10, 1e-5) == epsilon_of_phases([], 1e-5) == 0
    assert epsilon_of(0, 0.1, 1, 1e-5) == epsilon_of(1e-9, 0.1, 1, 1e-5) == math.inf
    assert epsilon_of_phases([Phase(1, 0.1, 5), Phase(0, 0.1, 1)], 1e-5) == math.inf


@pytest.mark.parametrize(
    ("target", "rate", "steps"),
    [(0.1, 1, 1), (0.1, 0.1, 300), (8, 0.02, 30), (1000, 0.1, 100_000), (1000, 1, 1)],
)
def test_calibration_spends_nearly_all_of_the_target_and_never_more(target, rate, steps):
    noise = noise_for(target, rate, steps, 1e-6)
    assert 0.998 * target <= epsilon_of(noise, rate, steps, 1e-6) <= target


def test_calibration_never_answers_with_no_noise():
    assert noise_for(1, 0.1, 0, 1e-5) > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((-1, 0.1, 1, 1e-5), "noise multiplier"),
        ((math.nan, 0.1, 1, 1e-5), "noise multiplier"),
        ((1, 1.1, 1, 1e-5), "sample rate"),
        ((1, math.nan, 1, 1e-5), "sample rate"),
        ((1, 0.1, -1, 1e-5), "steps"),
        ((1, 0.1, 2.5, 1e-5), "steps"),
        ((1, 0.1, 10**9, 1e-5), "steps"),
        ((1, 0.1, 1, 0), "Delta"),
        ((1, 0.1, 1, 1), "Delta"),
        ((1, 0.1, 100_000, 1e-12), "Use 1e-9 or more"),
    ],
)
def test_senseless_settings_are_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        epsilon_of(*arguments)


@pytest.mark.parametrize("target", [0, -1, math.inf, math.nan])
def test_senseless_targets_are_refused(target):
    with pytest.raises(InputError, match="target epsilon"):
        noise_for(target, 0.1, 10, 1e-5)


@pytest.mark.parametrize(
    ("records", "delta"), [(1, 1e-5), (10_000, 1e-5), (10_001, 9e-6), (42_061, 2e-6), (10**6, 1e-7)]
)
def test_default_delta_is_at_most_a_tenth_of_one_over_the_records(records, delta):
    assert default_delta(records) == delta


def test_accounting_and_the_statement_import_no_torch():
    check = "import sys, truetune.privacy.statement; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
