import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from truetune.errors import PrivacyError
from truetune.privacy.noise import add_noise, gaussian_pairs
from truetune.privacy.randomness import SecretKey

KEY = SecretKey.insecure(0)


def noise(count, *, std=1.0, key=KEY, step=0, name="w", dtype=torch.float32, offset=0):
    values = torch.zeros(count, dtype=dtype)
    add_noise({name: values}, std, key, step, offsets={name: offset})
    return values


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_is_gaussian_with_the_stated_deviation(dtype):
    count = 2_000_000
    standard = noise(count, std=0.3, dtype=dtype).double().numpy() / 0.3
    assert abs(standard.mean()) < 4 / math.sqrt(count)
    assert abs(standard.std() - 1) < 4 / math.sqrt(2 * count)
    assert stats.kstest(standard, "norm").pvalue > 1e-3
    for sigmas in (3, 4):
        beyond = int((np.abs(standard) > sigmas).sum())
        assert stats.binomtest(beyond, count, 2 * stats.norm.sf(sigmas)).pvalue > 1e-3


@pytest.mark.parametrize("other", [{"name": "v"}, {"step": 1}, {"key": SecretKey.insecure(1)}])
def test_noise_is_independent_across_names_steps_and_keys(other):
    first, second = noise(200_000), noise(200_000, **other)
    for power in (1, 2):  # squares would show a shared radius
        assert stats.pearsonr(first**power, second**power).pvalue > 1e-3


@pytest.mark.parametrize("power", [1, 2])
def test_coordinates_are_uncorrelated_at_every_distance(power):
    count = 1 << 20
    values = stats.zscore(noise(count).double().numpy() ** power)
    autocorrelation = np.fft.irfft(np.abs(np.fft.rfft(values)) ** 2) / count
    assert np.abs(autocorrelation[1 : count // 2]).max() < 6 / math.sqrt(count)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_tails_are_accurate_out_to_nine_sigma(dtype):
    words = [0, 1, -1, 2**10, 2**20 + 1, -(2**40), 2**62, -(2**63), 2**63 - 1]
    out = np.empty((3, len(words)), dtype)
    gaussian_pairs(np.array(words), np.zeros(len(words), np.int32), out)
    expected = [stats.rayleigh.isf((abs(word) + 0.5) / 2**63) for word in words]
    assert out[0] == pytest.approx(expected, rel=1e-6)
    assert out[0, 0] > 9.4


def test_shards_together_get_the_noise_of_the_whole():
    cuts = [0, 0, 1, 2047, 4096, 4099, 250_001, 500_000]
    shards = [noise(stop - start, offset=start) for start, stop in pairwise(cuts)]
    assert torch.equal(torch.cat(shards), noise(500_000))


def test_the_number_of_threads_changes_nothing():
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(noise(700_001))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_noise_is_added_in_place_by_index_whatever_the_shape_or_strides():
    storage = torch.ones(6, 10)
    gradients = {
        "transposed": torch.ones(5, 6).T,
        "strided": storage[:, ::2],
        "scalar": torch.tensor(1.0),
        "empty": torch.ones(0, 3),
        "parameter": torch.nn.Parameter(torch.ones(2, 3)),
    }
    add_noise(gradients, 2.0, KEY, 0)
    for name, gradient in gradients.items():
        assert torch.equal(gradient.flatten(), 1 + noise(gradient.numel(), std=2.0, name=name))
    assert (storage[:, 1::2] == 1).all()


def test_fp64_noise_is_the_fp32_noise_with_its_low_bits_filled():
    wide = noise(10_000, dtype=torch.float64)
    assert_close(wide.float(), noise(10_000), rtol=0, atol=1e-4)
    assert (wide != wide.float()).all()


def test_torchs_seed_neither_decides_the_noise_nor_is_disturbed():
    results = []
    with torch.random.fork_rng(devices=[]):
        for _ in range(2):
            state = torch.manual_seed(42).get_state()
            results.append(noise(100, key=SecretKey.fresh()))
            assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(*results)


@pytest.mark.parametrize("bad", [torch.zeros(3, dtype=torch.bfloat16), torch.zeros(3).to_sparse()])
def test_a_gradient_that_would_lose_noise_is_refused_before_any_is_added(bad):
    good = torch.zeros(3)
    with pytest.raises(PrivacyError, match="gradient of bad"):
        add_noise({"good": good, "bad": bad}, 1.0, KEY, 0)
    assert not good.any()


@pytest.mark.parametrize("std", [-1, math.nan, math.inf])
def test_a_senseless_deviation_is_refused(std):
    with pytest.raises(PrivacyError, match="deviation"):
        noise(3, std=std)
