"""Taints survive views, in-place writes and unusual operators: mixing is always noticed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.gradients.small import (
    STEPS,
    WIDTH,
    assert_equals_the_loop,
    assert_left_to_the_loop,
    assert_traced_exactly,
    collector,
    small,
)
from tests.gradients.zoo import clipped_sum, example_gradients, flat_grad, relative_error
from truetune import backward_clipped

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MIXING, mixes = collector()
APART, keeps_apart = collector()
HARD_TO_FOLLOW, hard_to_follow = collector()


def outside_kernel(target, source):
    """Like a C extension, it moves data with no operator or method that a mode could see."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        target.copy_(source.mean(0))


@mixes
def scaled_by_the_first_example(m, h, b):
    return h / b["x"][0].norm()


@mixes
def batch_statistic_as_a_keyword(m, h, b):
    mask = b["mask"].all(0)[None, None, None]
    return F.scaled_dot_product_attention(*[h[:, None]] * 3, attn_mask=mask)[:, 0]


@mixes
def weighted_by_rank(m, h, b):
    return h / (1 + b["x"].sum((1, 2)).argsort().argsort())[:, None, None]


@mixes
def neighbour_through_a_view(m, h, b):
    shifted = torch.zeros_like(h)
    shifted[1:] = h[:-1]
    return h + shifted


@mixes
def reshaped_instead_of_transposed(m, h, b):
    return h.reshape(STEPS, -1, WIDTH).transpose(0, 1)


@mixes
def written_through_an_alias(m, h, b):
    table = torch.zeros(2, WIDTH)
    row = table[1]
    table[:, :3] += b["x"][-1, 0, :3]
    return h + row


@mixes
def second_write_from_another_example(m, h, b):
    result = h.clone()
    result[0, 0] = h[-1, 1]
    return result


@mixes
def written_through_data(m, h, b):
    scale = torch.ones(())
    scale.data.copy_(b["x"].std())
    return h * scale


@mixes
def storage_swapped(m, h, b):
    return h * torch.ones(1).set_(b["x"].std()[None])


@mixes
def written_by_out(m, h, b):
    centre = torch.zeros(STEPS, WIDTH)
    torch.mean(b["x"], 0, out=centre)
    return h - centre


@mixes
def written_by_a_resized_second_out(m, h, b):
    values, places = torch.empty(0), torch.empty(0, dtype=torch.long)
    torch.max(b["x"], 0, out=(values, places))
    return h + places


@mixes
def written_by_foreach(m, h, b):
    totals = [torch.zeros(WIDTH), torch.zeros(WIDTH)]
    torch._foreach_add_(totals, [b["x"][0, 0], b["x"][-1, 0]])
    return h + totals[1]


@mixes
def through_a_view_of_another_dtype(m, h, b):
    last_bytes = b["x"].view(torch.uint8).flatten()[-4:]
    return h + last_bytes.view(torch.float32)


@mixes
def through_a_sparse_view(m, h, b):
    return h + b["x"][:, 0].to_sparse().t().to_dense().sum(1)


@mixes
def through_sparse_values(m, h, b):
    return h / b["x"].to_sparse().values().std()


@mixes
def through_a_copy_in_inference_mode(m, h, b):
    with torch.inference_mode():
        spread = b["x"].transpose(0, 1).reshape(-1).double().std()
    return h / spread.float()


@mixes
def through_an_inference_tensor(m, h, b):
    with torch.inference_mode():
        doubled = b["x"] * 2
    return h / doubled.double().std().float().clone()


@mixes
def by_an_outside_kernel(m, h, b):
    result = torch.empty_like(h)
    outside_kernel(result, b["x"])
    return h + result


@mixes
def by_an_outside_kernel_beside_a_part_written_twice(m, h, b):
    result = torch.empty_like(h)
    result[..., :3] = 0
    result[..., :3] = b["x"][..., :3]
    outside_kernel(result[..., 3:], b["x"][..., 3:])
    return h + result


@mixes
def by_an_outside_kernel_on_selected_rows(m, h, b):
    rows = b["x"][b["mask"]]
    result, placed = torch.empty_like(rows), torch.zeros_like(h)
    outside_kernel(result, rows)
    placed[b["mask"]] = result
    return h + placed


@mixes
def gradient_centred_by_a_hook(m, h, b):
    h.register_hook(lambda gradient: gradient + gradient.sum(0))
    return h


@mixes
def gradient_normalised_by_a_hook(m, h, b):
    h.register_hook(lambda gradient: gradient / gradient.norm())
    return h


@keeps_apart
def steps_written_into_empty_memory(m, h, b):
    states = torch.empty_like(h)
    states[:, 0] = h[:, 0]
    for step in range(1, STEPS):
        states[:, step] = m.inner(states[:, step - 1].clone()) + h[:, step]
    return states


@keeps_apart
def examples_written_one_by_one(m, h, b):
    result = torch.zeros_like(h)
    for index in range(len(h)):
        result[index] = b["x"][index].cos()
    return h * result


@keeps_apart
def columns_changed_in_place(m, h, b):
    h[..., ::2] *= 2
    h[:, 0] = 0
    return h


@keeps_apart
def elementwise_out(m, h, b):
    return h * torch.sin(b["x"], out=torch.empty(0))


@keeps_apart
def sign_bits(m, h, b):
    return h * (b["x"].view(torch.int32) < 0) + b["x"].view(torch.uint8)[..., ::4] / 255


@keeps_apart
def complex_view(m, h, b):
    return torch.view_as_real(torch.view_as_complex(h.unflatten(2, (-1, 2))) * 1j).flatten(2)


@keeps_apart
def teacher_in_inference_mode(m, h, b):
    with torch.inference_mode():
        target = m.inner(b["x"]).mT.contiguous().mT.softmax(-1)
    return h * target.clone()


@keeps_apart
def mapped_with_vmap(m, h, b):
    return torch.vmap(lambda one: m.inner(one) / one.shape[0])(h)


@keeps_apart
def gradient_clamped_by_a_hook(m, h, b):
    h.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return h


@hard_to_follow
def foreach_on_activations(m, h, b):
    return sum(torch._foreach_mul([h, b["x"]], 2.0))


@hard_to_follow
def nested_tensor(m, h, b):
    nested = torch.nested.as_nested_tensor(b["x"]).clone().mul_(2)
    return h + torch.nested.to_padded_tensor(nested, 0.0)


@hard_to_follow
def jagged_tensor(m, h, b):
    nested = torch.nested.as_nested_tensor([*b["x"]], layout=torch.jagged)
    return h + (nested * 2).values().view_as(h)


@hard_to_follow
def functional_gradient(m, h, b):
    return h + torch.func.grad(lambda x: x.sin().sum() / x.shape[1])(b["x"])


@hard_to_follow
def gradient_penalty(m, h, b):
    (slope,) = torch.autograd.grad(m.inner(h).tanh().sum(), h, create_graph=True)
    return h + slope


@hard_to_follow
def packed_sequences(m, h, b):
    packed = nn.utils.rnn.pack_padded_sequence(h, b["mask"].sum(1), True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(packed, True, total_length=STEPS)[0]


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_examples_is_left_to_the_reference(name):
    assert_left_to_the_loop(small(MIXING[name]))


@pytest.mark.parametrize("name", APART)
def test_a_model_that_keeps_examples_apart_is_traced_exactly(name):
    assert_traced_exactly(small(APART[name]))


@pytest.mark.parametrize("name", HARD_TO_FOLLOW)
def test_a_model_that_is_hard_to_follow_is_not_refused(name):
    assert_equals_the_loop(small(HARD_TO_FOLLOW[name]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_layer_equals_the_reference_on_both_paths():
    for middle in (lambda m, h, b: m.layer(h), lambda m, h, b: m.layer(h - h.mean(0) / 2)):
        case = small(middle)
        case.model.layer = torch.jit.script(nn.Linear(WIDTH, WIDTH))
        gradients = example_gradients(*case)  # a copy of a scripted layer has no leaves
        backward_clipped(*case, 0.1)
        assert relative_error(flat_grad(case.model), clipped_sum(gradients, 0.1)) < 1e-5
