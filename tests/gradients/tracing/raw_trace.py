"""Every example's gradient by the trace alone, and by one backward pass an example.

`backward_clipped` falls back to the reference when the two disagree, which would hide a wrong rule.
"""

import torch

from truetune.backend.batch import size_of
from truetune.backend.parameters import trainable
from truetune.gradients.clipping.clippers import FlatClipper, add_weighted
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.fused.kernels import FUSED_KERNELS
from truetune.gradients.tracing.model_state import ModelState
from truetune.gradients.tracing.traced_pass import TracedPass


def flat(gradients):
    parts = (torch.view_as_real(each) if each.is_complex() else each for each in gradients)
    return torch.cat([part.flatten() for part in parts])


def by_plain_loop(model, losses_of, batch):
    """[examples, trainable elements]"""
    weights, rows = list(trainable(model).values()), []
    for example in range(size_of(batch)):
        loss = losses_of(model, {name: value[[example]] for name, value in batch.items()}).sum()
        rows.append(flat(torch.autograd.grad(loss, weights, materialize_grads=True)))
    return torch.stack(rows)


def taken_apart(finished):
    """Each example's gradients, by the arithmetic that gives the clipped sum, and their norms."""
    unclipped, rows = FlatClipper(finished, Clipping(torch.inf)).clipped(), []
    for bucket in unclipped.buckets:
        unclipped.forms.update(bucket.by_name())
    for weights in torch.eye(finished.examples):
        totals = {name: torch.zeros_like(weight) for name, weight in finished.parameters.items()}
        for name, total in totals.items():
            add_weighted(total, unclipped.forms.get(name, ()), weights)
        rows.append(list(totals.values()))
    return rows, unclipped.norms


def raw_pass(case, state=None):
    """The trace on its own, without the verification that would hide its faults."""
    model, losses_of, batch = case
    traced = TracedPass(model, size_of(batch), state or ModelState(model), FUSED_KERNELS)
    return traced.run(losses_of, batch)


def by_raw_trace(model, losses_of, batch):
    """The cause for giving up, if any; or else the gradients and their norms."""
    finished = raw_pass((model, losses_of, batch))
    if finished.reason is not None:
        return finished.reason, None, None
    gradients, norms = taken_apart(finished)
    return None, torch.stack([flat(each) for each in gradients]), norms


def assert_equal_to_loop(gradients, norms, expected, tolerance):
    lengths = expected.norm(dim=1)
    assert lengths.max() > 0
    assert (gradients - expected).norm() <= tolerance * lengths.norm()
    assert (norms - lengths).norm() <= tolerance * lengths.norm()


def assert_traced_exactly(model, losses_of, batch, tolerance=1e-5):
    cause, gradients, norms = by_raw_trace(model, losses_of, batch)
    assert cause is None, str(cause)
    assert_equal_to_loop(gradients, norms, by_plain_loop(model, losses_of, batch), tolerance)
