"""Noise that was drawn ahead is the noise of its own step, or is not used."""

import pytest
import torch

from truetune.privacy.noise import add_noise
from truetune.privacy.noise_ahead import NoiseAhead
from truetune.privacy.randomness import SecretKey

KEY = SecretKey.insecure(1)
USUAL = {"std": 0.5, "key": KEY, "offsets": {"a": 7, "b": 0}}
OTHERWISE = [{}, {"std": 2.0}, {"key": SecretKey.insecure(2)}, {"step": 9}, {"offsets": None}]


@pytest.mark.parametrize("change", OTHERWISE, ids=lambda change: next(iter(change), "nothing"))
def test_each_step_gets_what_add_noise_gives(change):
    ahead = NoiseAhead(1)
    for asked in ({"step": 1}, {"step": 2}, {"step": 3} | change, {"step": 4}):
        found = {"a": torch.randn(500_000), "b": torch.randn(3, 5).T}
        expected = {name: each.clone() for name, each in found.items()}
        ahead(found, **USUAL | asked)
        add_noise(expected, **USUAL | asked)
        assert all(torch.equal(found[name], expected[name]) for name in found)
