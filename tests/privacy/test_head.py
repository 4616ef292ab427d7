"""The private head stays within its budget, and comes close to a head fitted without privacy."""

import math
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from truetune.errors import PrivacyError
from truetune.privacy import noisy_sums
from truetune.privacy.head import Features, clipping_norm_for, fit_head
from truetune.privacy.noisy_sums import NoisySums, OuterProducts
from truetune.privacy.randomness import SecretKey

WIDTH = 24


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def sums(noise):
    return NoisySums(noise, SecretKey.insecure(0))


def test_a_release_is_the_sum_of_each_units_clipped_matrix():
    left, right = (
        torch.randn(6, 3, 4) * torch.logspace(-2, 2, 6)[:, None, None],
        torch.randn(6, 3, 2),
    )
    left[1, 0, 0], left[2], shares = math.nan, 0, torch.tensor([1, 1, 1, 0.5, 7, 0.25])
    expected = torch.zeros(4, 2)
    for unit in (0, 3, 4, 5):
        matrix = sum(a.outer(b) for a, b in zip(left[unit], right[unit], strict=True))
        expected += matrix * min(1, 2 * min(shares[unit], 1) / matrix.norm())
    found = sums(0).release([OuterProducts(left, right, shares)], (4, 2), 2, 1)
    torch.testing.assert_close(found.float(), expected)


@pytest.mark.parametrize("targets", list(permutations([1e15, 1e5, -1e15])))
def test_rows_that_nearly_cancel_stay_within_the_bound(targets):
    unit = OuterProducts(torch.randn(4).expand(1, 3, 4), torch.tensor(targets).view(1, 3, 1))
    assert sums(0).release([unit], (4, 1), 1, 1).norm() <= 1


def test_each_release_gets_fresh_noise_for_its_share_and_no_more_is_given():
    budget = sums(3)
    first, second = (budget.release([], (200, 200), 2, 0.36) for _ in range(2))
    assert first.std() == pytest.approx(2 * 3 / 0.6, rel=0.02)
    assert abs((first * second).mean()) < 0.02 * first.var()
    with pytest.raises(PrivacyError, match="more than its share"):
        budget.release([], (1, 1), 1, 0.36)


def features(count, chances, scale=1.0):
    """Far from the origin and stretched along a few directions, as a pretrained model's are."""
    draw = torch.Generator().manual_seed(1)
    means = 0.45 * torch.randn(len(chances), WIDTH, generator=draw)
    labels = torch.multinomial(torch.tensor(chances), count, True)
    values = (means[labels] + torch.randn(count, WIDTH)) * torch.logspace(0, -0.7, WIDTH) + 3
    return values * scale, labels


def fitted(values, targets, link, outputs, noise=1.0, has_bias=True, weights=None):
    part = Features(values[:, None], targets[:, None], torch.ones(len(values), 1, dtype=bool))
    head = fit_head([part], link, (outputs, WIDTH), has_bias, sums(noise), weights)
    return lambda rows: F.linear(rows, *head)


@pytest.mark.parametrize(("scale", "has_bias"), [(1e-3, True), (300, True), (1, False)])
def test_a_classifier_is_near_the_best_at_any_scale(scale, has_bias):
    chances = [0.5, 0.3, 0.15, 0.05]
    train, (values, labels) = features(4000, chances, scale), features(4000, chances, scale)
    logits = fitted(*train, "softmax", 4, has_bias=has_bias)(values)
    best = LogisticRegression(C=100, max_iter=1000).fit(train[0] / scale - 3, train[1])
    assert (logits.argmax(1) == labels).float().mean() > best.score(
        values / scale - 3, labels
    ) - 0.03
    best_loss = F.nll_loss(torch.tensor(best.predict_log_proba(values / scale - 3)), labels)
    assert F.cross_entropy(logits, labels) < best_loss + 0.08


@pytest.mark.parametrize("link", ["softmax", "sigmoid"])
def test_class_weights_raise_a_rare_classs_recall(link):
    (values, labels), recalls = features(6000, [0.95, 0.05]), []
    is_single = link == "softmax"
    targets = labels if is_single else labels[:, None].float()
    for weights in (None, [1.0, 19.0] if is_single else [19.0]):
        logits = fitted(values, targets, link, 1 + is_single, weights=weights)(values[labels == 1])
        recalls.append((logits.argmax(1) if is_single else logits[:, 0] > 0).float().mean())
    assert recalls[1] > max(recalls[0] + 0.15, 0.75)


@pytest.mark.parametrize(("offset", "scale"), [(2000, 10), (0, 1e5), (-0.01, 1e-3)])
def test_regression_finds_the_scale_of_its_targets(offset, scale):
    values, _ = features(4000, [1.0])
    signal = (values[:, :1] - values[:, :1].mean()) * scale + offset
    predicted = fitted(values, signal + scale * torch.randn(4000, 1), "identity", 1)(values)
    assert (predicted - signal).std() < 0.3 * scale
    assert abs((predicted - signal).mean()) < 0.15 * scale


def test_noise_is_not_taken_for_a_scale():
    for count in range(20, 320, 30):
        values, _ = features(count, [1.0])
        predicted = fitted(values, 3 + torch.randn(count, 1), "identity", 1, noise=3.7)(values)
        assert predicted.abs().max() < 30


@pytest.mark.parametrize("link", ["softmax", "sigmoid", "identity"])
@pytest.mark.parametrize("newcomer", [1e6, math.inf])
def test_all_releases_together_are_one_gaussian_mechanism(link, newcomer, monkeypatch):
    """A second fit has one more unit, and is given the first one's noised answers."""
    values, labels = features(901, [0.5, 0.5])
    values[900:] *= newcomer
    targets = labels if link == "softmax" else F.one_hot(labels).float()
    rows = torch.arange(903).clamp(max=900).view(301, 3)
    add_noise, asked, moves, heads = noisy_sums.add_noise, [], [], []

    def answer(totals, std, key, step):
        (total,) = totals.values()
        if not heads:
            exact = total.clone()
            add_noise(totals, std, key, step)
            asked.append((exact, std, total.clone()))
        else:
            exact, same_std, noised = asked[len(moves)]
            assert std == same_std
            moves.append(float((total - exact).norm()))
            total.copy_(noised)

    monkeypatch.setattr(noisy_sums, "add_noise", answer)
    for units in (rows[:-1], rows):
        part = Features(values[units], targets[units], units % 7 > 0)
        weights = None if link == "identity" else [1.0, 3.0]
        heads.append(fit_head([part], link, (2, WIDTH), True, sums(0.5), weights))
    assert 0.3 < max(moves) <= 1 + 1e-6
    assert 0.95 < sum((0.5 / std) ** 2 for _, std, _ in asked) <= 1
    assert all(map(torch.equal, *heads))


@pytest.mark.parametrize("octaves", [1, 2, 3])
def test_the_clipping_norm_is_above_most_norms_however_wide_their_spread(octaves):
    norms = 2 ** (4 + octaves * torch.randn(256))
    for seed in range(10):
        norm = clipping_norm_for(norms, NoisySums(7, SecretKey.insecure(seed)))
        assert 0.55 < (norms < norm).float().mean() < 0.95
    assert clipping_norm_for(norms, NoisySums(700, SecretKey.insecure(0))) is None
