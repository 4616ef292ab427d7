import numpy as np
import pytest
from scipy import stats

from truetune.privacy.randomness import SecretKey
from truetune.privacy.sampling import poisson_draw

KEY = SecretKey.insecure(0)
STEPS, RECORDS, RATE = 4000, 40, 0.1


@pytest.fixture(scope="module")
def drawn():
    table = np.zeros((STEPS, RECORDS), bool)
    for step in range(STEPS):
        table[step, poisson_draw(KEY, step, RECORDS, RATE)] = True
    return table


def test_batch_sizes_are_binomial_and_may_be_zero(drawn):
    sizes = np.bincount(np.minimum(drawn.sum(1), 10))
    binomial = stats.binom(RECORDS, RATE)
    expected = STEPS * np.append(binomial.pmf(range(10)), binomial.sf(9))
    assert sizes[0] > 0
    assert stats.chisquare(sizes, expected).pvalue > 1e-3


def test_every_record_is_drawn_at_the_rate(drawn):
    scores = (drawn.sum(0) - STEPS * RATE) / np.sqrt(STEPS * RATE * (1 - RATE))
    assert 1e-3 < stats.chi2(RECORDS).sf((scores**2).sum()) < 1 - 1e-3


def test_draws_are_uncorrelated_across_records_and_steps(drawn):
    this_step_and_next = np.hstack([drawn[:-1], drawn[1:]])
    correlations = np.corrcoef(this_step_and_next.T) - np.eye(2 * RECORDS)
    assert np.abs(correlations).max() < 5 / np.sqrt(STEPS)


def test_a_large_draw_is_sorted_distinct_and_spread_over_all_records():
    indices = poisson_draw(KEY, 0, 1_000_000, 0.01)
    assert (np.diff(indices) > 0).all()
    assert stats.binomtest(len(indices), 1_000_000, 0.01).pvalue > 1e-3
    assert stats.kstest(indices / 1_000_000, "uniform").pvalue > 1e-3


def test_adding_a_record_changes_no_other_records_draw():
    larger = poisson_draw(KEY, 0, 70_001, 0.5)
    assert np.array_equal(poisson_draw(KEY, 0, 70_000, 0.5), larger[larger < 70_000])


def test_the_true_rate_is_rounded_down():
    class LowestTickets:
        def stream(self, purpose, step):
            return self

        def fill(self, tickets):
            tickets[:] = np.arange(len(tickets))

    # Two of the 2^64 tickets win, where rounding to nearest would let three.
    assert poisson_draw(LowestTickets(), 0, 10, 2.9 * 2.0**-64).tolist() == [0, 1]


def test_rates_of_zero_and_one_draw_none_and_all():
    assert poisson_draw(KEY, 0, 5, 0).tolist() == []
    assert poisson_draw(KEY, 0, 5, 1).tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="sample_rate"):
        poisson_draw(KEY, 0, 5, 1.5)
