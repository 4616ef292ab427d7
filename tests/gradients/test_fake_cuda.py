"""The trace on tensors that have a GPU's shapes and strides, but no values.

A CPU build of torch aborts if autograd meets a CUDA device. So operators are called directly on
fake CUDA tensors, and whole backward passes run on fake CPU tensors.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from tests.gradients.tracing.perturbing import Recorder
from tests.gradients.tracing.stand_ins import ATTENTION, ATTENTION_OPERATORS, cuda_kernels
from truetune.gradients.factored.forms import materialize
from truetune.gradients.fused.kernels import FUSED_KERNELS
from truetune.gradients.tracing.dispatch_mode import TaintDispatchMode
from truetune.gradients.tracing.model_state import ModelState
from truetune.gradients.tracing.op_call import Call
from truetune.gradients.tracing.taint import NO_OWNER, Mixed, rows
from truetune.gradients.tracing.traced_pass import TracedPass
from truetune.gradients.verification.trial_modes import WithoutRandomness

aten = torch.ops.aten
# Flash attention's seed has two elements, and must not pass for a batch of two.
EXAMPLES, HEADS, LENGTH, WIDTH = 2, 4, 5, 8
OWN, MIXED, PUBLIC, EMPTY = "each example's own", "mixed", "nobody's", "empty"


@pytest.fixture
def trace():
    model = nn.Identity()
    with FakeTensorMode(), cuda_kernels():
        yield TaintDispatchMode(model, ModelState(model), EXAMPLES, FUSED_KERNELS)


def shared(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def data(trace, *shape, axis=0, dtype=torch.float32):
    tensor = shared(*shape, dtype=dtype)
    owners = np.arange(EXAMPLES).repeat(shape[axis] // EXAMPLES)
    trace.taint_store.assign(tensor, rows(axis, owners))
    return tensor


def heads(trace, count=HEADS):
    return data(trace, EXAMPLES, LENGTH, count, WIDTH, dtype=torch.bfloat16).transpose(1, 2)


def taints(trace, outputs):
    def kind(output):
        if not isinstance(output, torch.Tensor):
            return output
        taint = trace.taint_store.read(output)
        if isinstance(taint, Mixed):
            return MIXED
        if taint is None or (taint.owners == NO_OWNER).all():
            return PUBLIC if output.numel() else EMPTY
        each = len(output) // EXAMPLES
        return OWN if taint == rows(0, np.arange(EXAMPLES).repeat(each)) else taint

    return [kind(output) for output in outputs]


def flash(query, key, bias=None, debug=False, lengths=None):
    forward = aten._scaled_dot_product_flash_attention(query, key, key, 0.1, True, debug)
    out, logsumexp, _, _, *longest, seed, offset, _ = forward
    return forward, aten._scaled_dot_product_flash_attention_backward(
        out, query, key, key, out, logsumexp, lengths, lengths, *longest, 0.1, True, seed, offset
    )


def efficient(query, key, bias=None):
    forward = aten._scaled_dot_product_efficient_attention(query, key, key, bias, True, 0.1)
    return forward, aten._scaled_dot_product_efficient_attention_backward(
        forward[0], query, key, key, bias, *forward, 0.1, [True] * 4
    )


def cudnn(query, key, bias=None):
    forward = aten._scaled_dot_product_cudnn_attention(query, key, key, bias, True, 0.1)
    out, logsumexp, _, _, *longest, seed, offset, _ = forward
    return forward, aten._scaled_dot_product_cudnn_attention_backward(
        out, query, key, key, out, logsumexp, seed, offset, bias, None, None, *longest, 0.1, False
    )


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("key_heads", [HEADS, 1])
def test_flash_attention_taints_every_output(trace, key_heads, debug):
    query, key = heads(trace), heads(trace, key_heads)
    with trace:
        forward, backward = flash(query, key, debug=debug)
    rest = [None, None, LENGTH, LENGTH, PUBLIC, PUBLIC, OWN if debug else EMPTY]
    assert taints(trace, forward) == [OWN, OWN, *rest]
    assert taints(trace, backward) == [OWN] * 3


def test_efficient_attention_taints_every_output(trace):
    query, bias = heads(trace), shared(EXAMPLES, HEADS, LENGTH, LENGTH)
    with trace:
        forward, backward = efficient(query, query, bias)
    assert taints(trace, forward) == [OWN, OWN, PUBLIC, PUBLIC]
    assert taints(trace, backward) == [OWN] * 4
    assert not backward[3].is_contiguous()  # the bias gradient is cut from padded memory


def test_cudnn_attention_taints_every_output(trace):
    query, key, bias = heads(trace), heads(trace, 1), data(trace, EXAMPLES, 1, LENGTH, LENGTH)
    with trace:
        forward, backward = cudnn(query, key, bias)
    assert taints(trace, forward) == [OWN, OWN, None, None, LENGTH, LENGTH, PUBLIC, PUBLIC, None]
    assert taints(trace, backward) == [OWN] * 3


@pytest.mark.parametrize("attention", [flash, efficient, cudnn])
def test_attention_along_the_examples_mixes_them(trace, attention):
    query = data(trace, EXAMPLES, HEADS, EXAMPLES, WIDTH, axis=2)
    with trace:
        forward, backward = attention(query, query)
    assert taints(trace, [*forward[:2], *backward[:3]]) == [MIXED] * 5


def test_a_mask_without_a_batch_axis_shows_its_rows_to_every_example(trace):
    query, bias = shared(EXAMPLES, HEADS, EXAMPLES, WIDTH), data(trace, EXAMPLES, EXAMPLES)
    with trace:
        forward, _ = cudnn(query, query, bias)
    assert taints(trace, forward[:2]) == [MIXED] * 2


def test_sequences_cut_by_cumulative_lengths_are_mixed(trace):
    query, lengths = heads(trace), shared(EXAMPLES + 1, dtype=torch.int32)
    with trace:
        _, backward = flash(query, query, lengths=lengths)
    assert taints(trace, backward) == [MIXED] * 3


@pytest.mark.parametrize(
    ("operator", "training", "expected"),
    [
        (aten.cudnn_batch_norm, False, [OWN, EMPTY, EMPTY, EMPTY]),
        (aten.native_batch_norm, False, [OWN, PUBLIC, PUBLIC]),
        (aten.cudnn_batch_norm, True, [MIXED, MIXED, MIXED, EMPTY]),
        (aten.native_batch_norm, True, [MIXED] * 3),
    ],
)
def test_batch_norm_keeps_examples_apart_only_if_frozen(trace, operator, training, expected):
    images, weight, mean = data(trace, EXAMPLES, 2, 3, 3), shared(2), shared(2)
    mean = None if training else mean
    with trace:
        outputs = operator(images, weight, weight, mean, mean, training, 0.1, 1e-5)
    assert taints(trace, outputs) == expected


def test_dropout_rms_norm_and_convolution_taint_every_output(trace):
    images, weight, kernel = data(trace, EXAMPLES, 3, 4, 4), shared(4), shared(5, 3, 2, 2)
    with trace:
        dropped, kept = aten.native_dropout(images, 0.1, True)
        normalised, scale = aten._fused_rms_norm(dropped, [4], weight, 1e-5)
        outputs = [dropped, kept, normalised, scale, F.conv2d(normalised, kernel)]
        outputs.append(aten.native_dropout_backward(images, kept, 1.1))
        outputs += aten._fused_rms_norm_backward(images, dropped, [4], scale, weight, [True, True])
    # Outside a backward pass nothing defers the weight's gradient, so it is a plain sum.
    assert taints(trace, outputs) == [OWN] * 7 + [MIXED]


def test_frozen_batch_norm_without_cudnn_defers_its_weights(trace):
    """A GPU takes this way in bf16."""
    images, weight = data(trace, EXAMPLES, 3, 4, 4), shared(3)
    with trace, torch.no_grad():
        out, *saved = aten.native_batch_norm(images, *[weight] * 4, False, 0.1, 1e-5)
        trace.in_backward = True
        arguments = out, images, *[weight] * 3, *saved, False, 1e-5, [False, True, True]
        _, *gradients = aten.native_batch_norm_backward(*arguments)
    assert [materialize(each.forms).shape for each in gradients] == [(EXAMPLES, 3)] * 2


class Block(nn.Module):
    """Its head width and length both need padding."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.bias = kind, nn.Parameter(torch.ones(1, HEADS, LENGTH, LENGTH))
        self.convolution, self.norm = nn.Conv1d(3, HEADS * 6, 1), nn.BatchNorm1d(HEADS * 6).eval()
        self.bias.requires_grad_(kind == "efficient")

    def forward(self, signals):
        norm = self.norm
        statistics = norm.weight, norm.bias, norm.running_mean, norm.running_var
        states = aten.cudnn_batch_norm(self.convolution(signals), *statistics, False, 0.1, 1e-5)[0]
        states = aten.native_dropout(states, 0.1, True)[0].unflatten(1, (HEADS, -1)).mT
        bias = None if self.kind == "flash" else self.bias
        return ATTENTION[self.kind](states, states, states, bias, 0.1).sum((1, 2, 3))


@pytest.mark.parametrize("kind", ATTENTION)
def test_every_gradient_arrives_as_one_term_an_example(kind):
    with FakeTensorMode():
        model, signals = Block(kind), torch.empty(EXAMPLES, 3, LENGTH)
        with TracedPass(model, EXAMPLES, ModelState(model), FUSED_KERNELS) as current:
            current.backward(model(current.own(signals)))
        shapes = {name: materialize(forms).shape for name, forms in current.gradients.items()}
    assert current.reason is None, str(current.reason)
    weights = current.parameters
    assert shapes == {name: (EXAMPLES, *weight.shape) for name, weight in weights.items()}


def arguments_seen(recorder, name):
    calls = (Call(c.op, *c.structure.unflatten(c.leaves)) for c in recorder.calls)
    return {str(call.op.overloadpacket): call[name] for call in calls if name in call.info.names}


@pytest.mark.parametrize("attention", [flash, efficient, cudnn])
def test_attention_is_steady_in_both_directions(trace, attention):
    query, name = heads(trace), f"aten.{ATTENTION_OPERATORS[attention.__name__]}"
    with Recorder() as recorder, WithoutRandomness():
        attention(query, query)
    assert arguments_seen(recorder, "dropout_p") == {name: 0, f"{name}_backward": 0}


def test_a_recurrent_layer_in_cudnn_is_steady(trace):
    states, hidden, weight = shared(LENGTH, EXAMPLES, 4), shared(2, EXAMPLES, 4), shared(4, 4)
    with Recorder() as recorder, WithoutRandomness():
        sizes = 1, 4, 0, 2, False
        aten._cudnn_rnn(
            states, [weight], 2, weight, hidden, None, *sizes, 0.5, True, False, [], None
        )
    assert arguments_seen(recorder, "dropout") == {"aten._cudnn_rnn": 0}


def test_steady_fused_dropout_changes_neither_values_nor_gradients():
    values = torch.randn(50, requires_grad=True)
    with WithoutRandomness():
        dropped, _ = aten.native_dropout(values, 0.5, True)
        dropped.sum().backward()
    assert torch.equal(dropped, values)
    assert torch.equal(values.grad, torch.ones(50))


def test_steady_convolutions_run_without_tf32():
    class Watching(Recorder):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.calls.append(torch.backends.cudnn.conv.fp32_precision)
            return op(*args, **kwargs or {})

    images = torch.ones(1, 1, 2, 2)
    with Watching() as watching, WithoutRandomness():
        F.conv2d(images, images)
    assert watching.calls == ["ieee"]
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert torch.backends.cudnn.allow_tf32
