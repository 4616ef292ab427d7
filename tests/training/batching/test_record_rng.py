"""A record's random draws are its own, and code that keeps state is refused."""

import itertools
import random

import numpy as np
import pytest
import torch
import transformers

from truetune.errors import PrivacyError
from truetune.training.batching.record_rng import require_stateless, seeded_for_record


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def draws_of(secret, record):
    with seeded_for_record(secret, record):
        return draws()


def test_draws_follow_the_secret_and_the_record_alone():
    first = draws_of(7, 1)
    transformers.set_seed(3)
    assert draws_of(7, 1) == first
    assert len({*first, *draws_of(7, 2), *draws_of(8, 1)}) == 9


def test_the_callers_generators_are_put_back():
    transformers.set_seed(0)
    expected = draws()
    transformers.set_seed(0)
    draws_of(7, 1)
    assert draws() == expected


def test_code_that_draws_from_the_global_generators_is_accepted():
    def read(record):
        return {"draws": draws(), "gaps": [torch.tensor([torch.nan]), np.array([np.nan]), "text"]}

    require_stateless(read, 5, "The collator")


@pytest.mark.parametrize("kind", ["generator", "counter", "longest so far"])
def test_code_that_keeps_state_is_refused(kind):
    own, counter, seen = random.Random(42), itertools.count(), []
    read = {
        "generator": lambda record: own.random() < 0.2,
        "counter": lambda record: next(counter) % 2,
        "longest so far": lambda record: seen.append(record) or torch.zeros(max(seen)),
    }[kind]
    with pytest.raises(PrivacyError, match="The collator keeps state"):
        require_stateless(read, 5, "The collator")
