"""What a view is said to see, against a map that records the owners of every byte."""

import random

import numpy as np
import pytest
import torch

from truetune.backend.views import View
from truetune.gradients.tracing.strided_taint import StorageTaint, taint_of_view
from truetune.gradients.tracing.taint import NO_OWNER, Mixed, PerExample, rows
from truetune.gradients.tracing.taint_store import TaintStore

UNWRITTEN = 9


def bytes_of(view):
    """[*shape, item]: the position in the storage of each byte that the view shows."""
    places = np.indices(view.shape, dtype=int).reshape(len(view.shape), -1)
    elements = view.offset + np.array(view.strides, int) @ places
    return elements.reshape(*view.shape, 1) * view.item + np.arange(view.item)


def claimed(taint, shape):
    """[*shape, 1]: the one owner that the taint allows for each element."""
    owners = np.array(NO_OWNER) if taint is None else taint.owners
    if taint is not None and taint.axis is not None:
        owners = owners.reshape(-1, *[1] * (len(shape) - 1 - taint.axis))
    return np.broadcast_to(owners, shape)[..., None]


def random_view(draw):
    shape = tuple(draw.randint(1, 4) for _ in range(draw.randint(1, 3)))
    strides = tuple(draw.choice([0, 1, 1, 2, 3, 4, 6, 8, 12, 24]) for _ in shape)
    return View(shape, strides, draw.choice([0, 0, 1, 2, 4, 12]), draw.choice([1, 2, 4, 8]))


def test_a_view_is_given_exactly_the_owners_of_its_bytes():
    draw, with_an_axis = random.Random(0), 0
    for _ in range(4000):
        owners = np.array([draw.randint(NO_OWNER, 2) for _ in range(draw.randint(2, 4))], np.int32)
        block, view = draw.choice([1, 2, 4, 6, 8, 12, 16, 24, 48]), random_view(draw)
        taint = taint_of_view(StorageTaint(block, owners.tobytes()), view)
        if not isinstance(taint, Mixed):
            truth = owners[bytes_of(view) // block % len(owners)]
            assert (truth == claimed(taint, view.shape)).all(), (block, owners, view)
            with_an_axis += taint is not None and taint.axis is not None
    assert with_an_axis > 400


def random_part(draw, tensor):
    if draw.random() < 0.2:
        tensor = tensor.view(draw.choice([torch.int16, torch.float64]))
    if draw.random() < 0.3:
        tensor = tensor.view(draw.choice([(-1,), (2, -1), (-1, 2), (4, -1)]))
    for axis, size in enumerate(tensor.shape):
        if draw.random() < 0.4:
            start = draw.randrange(size)
            kept = slice(start, draw.randint(start + 1, size), draw.randint(1, 2))
            tensor = tensor[(slice(None),) * axis + (kept,)]
    return tensor.permute(draw.sample(range(tensor.ndim), tensor.ndim))


def random_mark(draw, part):
    axis = draw.choice([None, None, *range(part.ndim)])
    count = 1 if axis is None else part.shape[axis]
    return rows(axis, [draw.randint(NO_OWNER, 2) for _ in range(count)])


@pytest.mark.parametrize("starts_unwritten", [False, True])
def test_no_series_of_partial_writes_hides_an_owner_or_unwritten_memory(starts_unwritten):
    draw, followed = random.Random(1), 0
    for _ in range(400):
        taint_store, tensor = TaintStore(), torch.zeros(4, 3, 4)
        truth = np.full(tensor.nbytes, UNWRITTEN if starts_unwritten else NO_OWNER)
        if starts_unwritten:
            taint_store.assign_unwritten(tensor)
        for _ in range(4):
            part = random_part(draw, tensor)
            taint = random_mark(draw, part)
            taint_store.overwrite(part, taint, replaces=True)
            truth[bytes_of(View.of(part))] = claimed(taint, part.shape)
            for view in (tensor, part, random_part(draw, tensor)):
                seen = taint_store.read(view)
                if not isinstance(seen, Mixed):
                    held = truth[bytes_of(View.of(view))]
                    assert ((held == NO_OWNER) | (held == claimed(seen, view.shape))).all()
                    followed += isinstance(seen, PerExample)
    assert followed > 400
