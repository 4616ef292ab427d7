"""Records are read and collated in runs, and each still has secret draws of its own."""

import random

import numpy as np
import pytest
import torch

from truetune.compat.opacus.intercept.collator import each_in_secret

GENERATORS = {
    "torch": (torch.manual_seed, lambda: torch.rand((), dtype=torch.float64).item()),
    "numpy": (np.random.seed, np.random.standard_normal),
    "python": (random.seed, lambda: random.gauss(0, 1)),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_seed_that_one_record_sets_reaches_neither_the_next_nor_the_user(name):
    seed, draw = GENERATORS[name]

    def read(record):
        value = draw()
        seed(7)
        return value

    seed(7)
    known = [draw(), draw()]
    seed(7)
    draw()
    found = [value for _ in range(2) for value in each_in_secret(read, range(4), is_secret=True)]
    assert len({*found, *known}) == 10
    assert draw() == known[1]
