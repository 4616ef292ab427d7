"""Rows of a batch, regrouped by the example that owns them."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from truetune.gradients.tracing.taint import NO_OWNER, Owners


def by_example(tensor: Tensor, owners: Owners, examples: int) -> Tensor:
    """[rows, ...] as [examples, most rows of one, ...], padded with zeros; a view where it can be.

    Rows that nobody owns are left out.
    """
    plan = _plan(owners.tobytes(), examples)
    if plan == "blocks":
        return torch.unflatten(tensor, 0, (examples, -1))
    if plan == "cycles":
        return torch.unflatten(tensor, 0, (-1, examples)).transpose(0, 1)
    assert isinstance(plan, tuple)
    most, places = plan
    source, example, slot = torch.from_numpy(places).to(tensor.device)
    grouped = tensor.new_zeros(examples, most, *tensor.shape[1:])
    grouped[example, slot] = tensor[source]
    return grouped


@lru_cache(maxsize=256)
def _plan(packed_owners: bytes, examples: int) -> str | tuple[int, np.ndarray]:
    owners, everyone = np.frombuffer(packed_owners, np.int32), np.arange(examples)
    each = len(owners) // examples
    if each and np.array_equal(owners, everyone.repeat(each)):
        return "blocks"
    if each and np.array_equal(owners, np.tile(everyone, each)):
        return "cycles"
    source = np.argsort(owners, kind="stable")
    source = source[owners[source] != NO_OWNER]
    counts = np.bincount(owners[source], minlength=examples)
    slot = np.arange(len(source)) - (counts.cumsum() - counts).repeat(counts)
    return max(int(counts.max()), 1), np.stack([source, owners[source], slot]).astype(np.int64)


def unowned_rows_are_zero(tensor: Tensor, owners: Owners) -> bool:
    """Whether leaving out the rows that nobody owns changes nothing."""
    if _all_are_owned(owners.tobytes()):
        return True
    return not tensor[torch.from_numpy(owners == NO_OWNER).to(tensor.device)].any()


@lru_cache(maxsize=256)
def _all_are_owned(packed_owners: bytes) -> bool:
    return NO_OWNER not in np.frombuffer(packed_owners, np.int32)
