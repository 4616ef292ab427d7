"""Random draws that belong to one record, for a script's transforms, collators and templates.

If records shared a stream of draws, one more record would shift the draws of all that follow it,
and so move their gradients too.
"""

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.errors import PrivacyError

_RECORDS_TRIED = 16


def seed_generators(secret: int, record: int) -> None:
    """Seeds the generators of torch, NumPy and Python from `secret` and `record` alone."""
    digest = hashlib.sha256(f"{secret} {record}".encode()).digest()
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(int.from_bytes(digest[:8], "little"))
    random.seed(int.from_bytes(digest[8:20], "little"))
    np.random.seed(np.frombuffer(digest[20:], "<u4"))


@contextmanager
def seeded_for_record(secret: int, record: int) -> Iterator[None]:
    """Puts the caller's generators back afterwards, so no other draw depends on this record."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    torchs = [generator.get_state() for generator in generators]
    pythons, numpys = random.getstate(), np.random.get_state()
    seed_generators(secret, record)
    try:
        yield
    finally:
        for generator, state in zip(generators, torchs, strict=True):
            generator.set_state(state)
        random.setstate(pythons)
        np.random.set_state(numpys)


def require_stateless(read: Callable[[int], Any], count: int, what: str) -> None:
    """Refuses a `read(record)` whose result depends on the calls that came before it.

    A few of the `count` records are each read twice in a row, in two rounds, under one seed each.
    `what` names the script's code that `read` runs.
    """
    first_results: dict[int, Any] = {}
    records = np.linspace(0, count - 1, _RECORDS_TRIED).astype(int).repeat(2).tolist()
    for record in [*records, *reversed(records)]:
        with seeded_for_record(0, record):
            result = read(record)
        if not _equal(first_results.setdefault(record, result), result):
            raise PrivacyError(
                f"{what} keeps state: record {record} came out in two ways under one seed. One "
                "record could then change the others, and epsilon would not hold. Remove its own "
                "seed, generator or counter (such as a collator's `seed=`), and draw from the "
                "global generator of torch, numpy.random or random."
            )


def _equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, Tensor | np.ndarray | np.generic | float):
        if np.shape(one) != np.shape(other):
            return False
        both_nan = (one != one) & (other != other)
        return bool(torch.as_tensor((one == other) | both_nan).all())
    if type(one).__eq__ is object.__eq__ or hasattr(one, "__dataclass_fields__"):
        return _equal(getattr(one, "__dict__", None), getattr(other, "__dict__", None))
    return bool(one == other)
