"""Poisson sampling: each record joins each step independently."""

import numpy as np

from truetune.privacy.randomness import SecretKey

_RECORDS_AT_A_TIME = 1 << 16


def poisson_draw(key: SecretKey, step: int, records: int, sample_rate: float) -> np.ndarray:
    """The sorted indices of the records in this step; there may be none.

    Each is drawn with `sample_rate` rounded down to a multiple of 2^-64, so never more often than
    the accountant is told, and whether it is does not depend on the other records.
    """
    if not 0 <= sample_rate <= 1:
        raise ValueError(f"sample_rate must be from 0 to 1, not {sample_rate}.")
    if sample_rate == 1:
        return np.arange(records, dtype=np.int64)
    threshold = np.uint64(int(sample_rate * 2.0**64))  # scaling by a power of two is exact
    stream = key.stream("sampling", step)
    drawn = [np.empty(0, dtype=np.int64)]
    for first in range(0, records, _RECORDS_AT_A_TIME):
        tickets = np.empty(min(_RECORDS_AT_A_TIME, records - first), dtype="<u8")
        stream.fill(tickets)
        drawn.append(first + np.flatnonzero(tickets < threshold))
    return np.concatenate(drawn)
