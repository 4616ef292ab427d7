"""No value and no data-dependent size reaches Python without the trace giving up."""

import copy
import math
import pickle
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.gradients.small import (
    assert_left_to_the_loop,
    assert_traced_exactly,
    small,
)
from tests.gradients.tracing.raw_trace import raw_pass

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:__array_wrap__")


@torch.library.custom_op("truetune_tests::largest", mutates_args=())
def largest_in_a_kernel(values: torch.Tensor) -> float:
    return float(values.max())


def whether_it_fails(v):
    try:
        torch.linalg.cholesky((v - 8)[:, None, None].neg())
    except torch.linalg.LinAlgError:
        return 2.0
    return 1.0


def in_inference_mode(v):
    with torch.inference_mode():
        return v.max().item()


def in_a_callback(v):
    seen = []

    def distance(a, b):
        seen.append(max(v.tolist()))
        return a - b

    F.triplet_margin_with_distance_loss(v, v, v, distance_function=distance, reduction="none")
    return seen[0]


def in_an_inner_backward_pass(v):
    seen, leaf = [], v.clone().requires_grad_()
    doubled = leaf * 2
    doubled.register_hook(lambda gradient: seen.append(max(v.tolist())))
    torch.autograd.grad(doubled, leaf, torch.ones_like(v))
    return seen[0]


# Each turns v, one positive number an example, into a scale that carries no taint.
VALUE_READS = {
    "item": lambda v: v.max().item(),
    "float": lambda v: math.sqrt(v[0]),
    "branch": lambda v: 2.0 if (v > 8).any() else 1.0,
    "tolist": lambda v: max(v.tolist()),
    "numpy": lambda v: float(v.numpy().max()),
    "numpy_function": lambda v: float(np.median(v)),
    "numpy_of_a_list": lambda v: float(np.max([*v])),
    "numpy_operator": lambda v: float(np.maximum(v, 0).max()),
    "dlpack": lambda v: torch.from_dlpack(v).max(),
    "numpy_dlpack": lambda v: float(np.from_dlpack(v).max()),
    "text": lambda v: float(f"{v[0]:.2f}"),
    "repr": lambda v: len(str(v)),
    "pickle": lambda v: pickle.loads(pickle.dumps(v)).max(),
    "deepcopy": lambda v: copy.deepcopy(v).max(),
    "equal": lambda v: 1 + torch.equal(v, v.flip(0)),
    "allclose": lambda v: 1 + torch.allclose(v, v.flip(0)),
    "contains": lambda v: 1 + (2 in v.long()),
    "tensor_of_a_list": lambda v: torch.tensor([*v]).max(),
    "tensor_of_a_deque": lambda v: torch.tensor(deque(v)).max(),
    "new_tensor": lambda v: v.new_tensor([[v[0]]]),
    "legacy_float": lambda v: torch.FloatTensor([*v]).max(),
    "legacy_long": lambda v: torch.LongTensor([*v.long()]).max(),
    "legacy_tensor": lambda v: torch.Tensor([v[0]]),
    "index_list": lambda v: torch.arange(1.0, 99)[..., [v[0].long(), v[-1].long()]].sum(),
    "slice_bound": lambda v: torch.ones(99)[: v.max().long()].sum(),
    "scalar_argument": lambda v: torch.full((), v.max()),
    "size_argument": lambda v: torch.ones(v.max().long()).sum(),
    "split_sizes": lambda v: len(torch.ones(99).split(v.max().long() + 1)),
    "tensor_split": lambda v: len(torch.ones(99).tensor_split(v.long()[:1])[0]),
    "unique": lambda v: len(v.long().unique()),
    "nonzero": lambda v: 1 + len((v > 3).nonzero()),
    "bincount": lambda v: len(v.long().bincount()),
    "one_hot": lambda v: F.one_hot(v.long()).shape[1],
    "repeat_interleave": lambda v: len(v.repeat_interleave(v.long())),
    "one_example_masked": lambda v: 1 + len(v[:1][v[:1] > 3]),
    "custom_operator": largest_in_a_kernel,
    "exception": whether_it_fails,
    "inference_mode": in_inference_mode,
    "callback": in_a_callback,
    "inner_backward_pass": in_an_inner_backward_pass,
}


def peaks(tensor):
    return tensor.detach().abs().flatten(1).amax(1)


@pytest.mark.parametrize("read", VALUE_READS)
def test_a_value_read_in_the_forward_pass_leaves_the_batch_to_the_reference(read):
    assert_left_to_the_loop(small(lambda m, h, b: h / (1 + VALUE_READS[read](peaks(b["x"])))))


def in_a_function(scale):
    class Rescaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * scale(gradient)

    return lambda m, h, b: Rescaled.apply(h)


def in_a_hook(scale):
    def middle(m, h, b):
        h.register_hook(lambda gradient: gradient * scale(gradient))
        return h

    return middle


def in_a_reentrant_checkpoint(scale):
    return lambda m, h, b: checkpoint(in_a_function(scale), m, h, b, use_reentrant=True)


def in_recomputation(scale):
    def middle(m, h, b):
        calls = []

        def block(h):
            calls.append(None)
            return (h * (scale(h) if calls[1:] else 1.0)).tanh()

        return checkpoint(block, h, use_reentrant=False)

    return middle


@pytest.mark.parametrize("read", ["item", "tolist", "numpy", "tensor_of_a_list", "legacy_float"])
@pytest.mark.parametrize(
    "place", [in_a_function, in_a_hook, in_a_reentrant_checkpoint, in_recomputation]
)
def test_a_value_read_in_the_backward_pass_leaves_the_batch_to_the_reference(place, read):
    assert_left_to_the_loop(small(place(lambda t: float(VALUE_READS[read](peaks(t))))))


# Each turns the rows that a mask selected, [count, WIDTH], into something that tells their count.
COUNT_READS = {
    "len": len,
    "shape": lambda rows: rows.shape[0],
    "size": lambda rows: rows.size(0),
    "numel": torch.numel,
    "nelement": lambda rows: rows.nelement(),
    "nbytes": lambda rows: rows.nbytes,
    "stride": lambda rows: rows.T.contiguous().stride(0),
    "storage_offset": lambda rows: rows[-1].storage_offset(),
    "iteration": lambda rows: len([*rows]),
    "split": lambda rows: len(rows.split(2)),
    "split_with_keywords": lambda rows: len(torch.unbind(dim=0, input=rows)),
    "ones_like": lambda rows: torch.ones_like(rows).sum(),
    "filled": lambda rows: rows.clone().fill_(1).sum(),
    "copied_over": lambda rows: torch.empty_like(rows).copy_(torch.tensor(1.0)).sum(),
    "expand_as": lambda rows: torch.ones(1).expand_as(rows).sum(),
    "broadcast": lambda rows: torch.broadcast_tensors(torch.ones(1), rows)[0].sum(),
    "meshgrid": lambda rows: torch.meshgrid(torch.ones(1), rows[:, 0], indexing="ij")[0].sum(),
    "resize_as": lambda rows: len(torch.ones(1).resize_as_(rows)),
    "of_a_sum": lambda rows: len(rows.cumsum(0)),
}


@pytest.mark.parametrize("read", COUNT_READS)
def test_the_count_of_selected_rows_cannot_be_used(read):
    assert_left_to_the_loop(small(lambda m, h, b: h / COUNT_READS[read](b["x"][b["mask"]])))


def on_selected_rows(change):
    def middle(m, h, b):
        result = torch.zeros_like(h)
        result[b["mask"]] = change(m.inner(h[b["mask"]]))
        return result

    return small(middle)


POSITION_USES = {
    "first": lambda rows: rows - rows[0],
    "last": lambda rows: rows * rows[-1:],
    "roll": lambda rows: rows.roll(1, 0),
    "flip": lambda rows: rows.flip(0),
    "numbered": lambda rows: rows / torch.ones_like(rows).cumsum(0),
    "every_other": lambda rows: rows.index_fill(0, torch.tensor([1]), 0),
    "leading_part": lambda rows: (rows[:2].mul_(2), rows)[1],
    "leading_part_zeroed": lambda rows: (rows[:2].zero_(), rows)[1],
    "leading_part_assigned": lambda rows: (rows[1].copy_(torch.ones(6)), rows)[1],
    "assigned_by_index": lambda rows: rows.index_put((torch.tensor([1]),), torch.tensor(0.0)),
}


@pytest.mark.parametrize("use", POSITION_USES)
def test_the_positions_of_selected_rows_cannot_be_used(use):
    assert_left_to_the_loop(on_selected_rows(POSITION_USES[use]))


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.softmax(1),
        lambda rows: rows.view(-1, 2, 3).flip(1).flatten(1),
        lambda rows: rows + torch.empty_like(rows).fill_(2),
        lambda rows: (rows[:, :2].zero_(), rows)[1],
        lambda rows: rows * rows[:, :1].expand_as(rows),
    ],
)
def test_selected_rows_that_are_each_treated_alone_are_traced(change):
    assert_traced_exactly(on_selected_rows(change))


@pytest.mark.parametrize("count", [0, 1])
def test_a_mask_that_selects_next_to_nothing_costs_only_that_batch(count):
    case = on_selected_rows(torch.tanh)
    case.batch["mask"].zero_()[1, :count] = True
    assert not raw_pass(case).reason.recurs


def test_reading_what_is_the_same_for_all_examples_is_traced():
    def middle(m, h, b):
        classes = F.one_hot(b["y"], 6)[:, None]
        return h * m.inner.weight.norm().item() / math.sqrt(h.shape[-1]) + classes

    assert_traced_exactly(small(middle))


def test_the_reason_names_the_module_the_operator_and_the_line():
    def middle(m, h, b):
        return h / h.abs().max().item()

    reason = assert_left_to_the_loop(small(middle)).reason
    assert "the model (Small)" in reason
    assert f"test_python_reads.py:{middle.__code__.co_firstlineno + 1}: item" in reason
