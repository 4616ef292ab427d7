"""Layers of torch and Opacus are traced, and every example's gradient equals the reference's."""

import pytest
import torch
import torch.nn.functional as F
from opacus.layers import DPGRU, DPLSTM, DPMultiheadAttention
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations

from tests.gradients.tracing.raw_trace import assert_traced_exactly, by_raw_trace

N = 4  # of the batch and of every other axis, so that a wrong axis cannot hide
EVERY = torch.arange(N)
CAUSAL = torch.ones(N, N, dtype=torch.bool).triu(1)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Around(nn.Module):
    """A trainable scale comes first, so that the gradient of the layer's input is tested too."""

    def __init__(self, layer, use):
        super().__init__()
        self.scale, self.layer, self.use = nn.Parameter(torch.rand(N) + 0.5), layer, use
        with torch.no_grad():
            for weight in layer.parameters():
                weight += 0.1 * torch.randn_like(weight)

    def forward(self, batch):
        return self.use(self.layer, batch["x"] * self.scale, batch["ids"])


def losses_of(model, batch):
    output = model(batch).flatten(1).float()
    return (output + torch.linspace(-1, 1, output.shape[1])).sin().sum(1)


def build(rank, make, use=lambda layer, x, ids: layer(x)):
    torch.manual_seed(0)
    batch = {"x": torch.randn((N,) * rank), "ids": torch.randint(N, (N, N))}
    batch["ids"][1] = 0  # all padding, where a layer has any
    return Around(make(), use), losses_of, batch


def weight(*shape, **options):
    return lambda: nn.ParameterList([torch.randn(shape, **options)])


def function(rank, compute):
    return rank, nn.Identity, lambda layer, x, ids: compute(x)


def frozen(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm.eval()


def first_output(layer, x, ids):
    return layer(x)[0]


def sequence_first(layer, x, ids):
    return layer(x.transpose(0, 1))[0].transpose(0, 1)


def last_state(layer, x, ids):
    return layer(x)[1][0].transpose(0, 1)


def two_steps(cell, x, ids):
    state = cell(x[:, 1], cell(x[:, 0]))
    return state[0] if isinstance(state, tuple) else state


def padding_of(ids):
    return (ids == 0) & (EVERY > 0)


def attend(layer, x, ids, **options):
    batch_first = getattr(layer, "batch_first", False)
    x = x if batch_first else x.transpose(0, 1)
    output = layer(x, x.tanh(), x, key_padding_mask=padding_of(ids), **options)[0]
    return output if batch_first else output.transpose(0, 1)


def sdpa(backend, masked):
    def use(layer, x, ids):
        mask = ~padding_of(ids)[:, None, None] if masked else None
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                layer(x), x[:, :2], x[:, 2:], mask, is_causal=not masked, enable_gqa=True
            )

    return 4, lambda: nn.Linear(N, N), use


def bag(mode, weighted=False, **options):
    def use(layer, x, ids):
        return layer(ids, per_sample_weights=x if weighted else None) * x

    return 2, lambda: nn.EmbeddingBag(9, N, mode=mode, **options), use


def rotated(w, x, ids):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones(2), w[0]))


def twins(layer, x, ids):
    first, second = layer(torch.cat([x, x.flip(1)])).chunk(2)
    return first * second


def patched(layer, x, ids):
    return x.masked_scatter(F.one_hot(ids[:, 0], N).bool()[..., None], layer(x[:, 0]))


CONVOLUTIONS = {
    f"{kind.__name__} {options}": (
        rank,
        lambda kind=kind, options=options: kind(N, N, 3, **options),
    )
    for rank in (3, 4, 5)
    for kind in (getattr(nn, f"Conv{rank - 2}d"), getattr(nn, f"ConvTranspose{rank - 2}d"))
    for options in ({"bias": False}, {"groups": 2, "stride": 2, "padding": 1})
} | {
    "depthwise": (4, lambda: nn.Conv2d(N, 8, 2, groups=N, dilation=2, padding="same")),
    "circular": (4, lambda: nn.Conv2d(N, N, 3, padding=1, padding_mode="circular")),
    "frames": (5, lambda: nn.Conv2d(N, N, 3), lambda f, x, _: f(x.flatten(0, 1)).view(len(x), -1)),
}
NORMS = {
    "layer": (3, lambda: nn.LayerNorm(N)),
    "layer over two axes": (4, lambda: nn.LayerNorm([N, N], bias=False)),
    "layer, sequence first": (
        3,
        lambda: nn.LayerNorm(N),
        lambda f, x, _: f(x.mT.transpose(0, 1)).transpose(0, 1),
    ),
    "rms": (3, lambda: nn.RMSNorm(N)),
    "group": (4, lambda: nn.GroupNorm(2, N)),
    "instance 1-d": (3, lambda: nn.InstanceNorm1d(N, affine=True)),
    "instance 2-d": (4, lambda: nn.InstanceNorm2d(N)),
    "frozen instance": (
        4,
        lambda: frozen(nn.InstanceNorm2d(N, affine=True, track_running_stats=True)),
    ),
    "frozen batch 1-d": (2, lambda: frozen(nn.BatchNorm1d(N))),
    "frozen batch 3-d": (5, lambda: frozen(nn.BatchNorm3d(N))),
    "local response": (4, lambda: nn.LocalResponseNorm(3, alpha=1)),
}
RECURRENT = {
    "lstm": (3, lambda: nn.LSTM(N, N), sequence_first),
    "deep lstm": (3, lambda: nn.LSTM(N, N, 2, batch_first=True, bidirectional=True), last_state),
    "projected lstm": (3, lambda: nn.LSTM(N, 6, proj_size=N, batch_first=True), first_output),
    "gru": (3, lambda: nn.GRU(N, N, 2, bidirectional=True), sequence_first),
    "rnn tanh": (3, lambda: nn.RNN(N, N, bidirectional=True), sequence_first),
    "rnn relu": (3, lambda: nn.RNN(N, N, 2, "relu", batch_first=True), first_output),
    "lstm cell": (3, lambda: nn.LSTMCell(N, N), two_steps),
    "gru cell": (3, lambda: nn.GRUCell(N, N), two_steps),
    "rnn cell": (3, lambda: nn.RNNCell(N, N), two_steps),
    "opacus lstm": (3, lambda: DPLSTM(N, N, 2, bidirectional=True), sequence_first),
    "opacus lstm's state": (3, lambda: DPLSTM(N, N, batch_first=True), last_state),
    "opacus gru": (3, lambda: DPGRU(N, N, batch_first=True), first_output),
}
TABLES = {
    **{f"bag {mode}": bag(mode) for mode in ("sum", "mean", "max")},
    **{f"padded bag {mode}": bag(mode, padding_idx=0) for mode in ("sum", "mean", "max")},
    "weighted bag": bag("sum", weighted=True, padding_idx=-9),
    "embedding": (3, lambda: nn.Embedding(9, N, padding_idx=0), lambda f, x, ids: f(ids) * x),
    "index": (3, weight(9, N), lambda w, x, ids: w[0][ids - 2] * x),
    "index distinct rows": (2, weight(999, N), lambda w, x, ids: w[0][(ids * 4**EVERY).sum(1)] * x),
    "index two axes": (2, weight(N, N), lambda w, x, ids: w[0][ids, ids.flip(1)] * x),
    "index an inner axis": (3, weight(N, N), lambda w, x, ids: w[0][:, ids].movedim(0, 2) * x),
    "index axes apart": (3, weight(N, N, N), lambda w, x, ids: w[0][ids, :, ids.flip(1)] * x),
    "index later axes": (2, weight(N, 5, N), lambda w, x, i: w[0][:, i[:, 0], i[:, 1]].T * x),
    "index_select": (2, weight(9, N), lambda w, x, ids: w[0].index_select(0, ids[:, 0]) * x),
    "index_select columns": (2, weight(N, 9), lambda w, x, i: w[0].index_select(1, i[:, 0]).T * x),
    "gather": (2, weight(9, N), lambda w, x, ids: w[0].gather(0, ids) * x),
    "gather columns": (2, weight(5, 9), lambda w, x, ids: w[0].gather(1, ids.T).T * x),
    "gather expanded": (2, weight(9), lambda w, x, ids: w[0].expand(len(x), 9).gather(1, ids) * x),
}
RESAMPLING = {
    "max pool 1-d": function(3, nn.MaxPool1d(2)),
    "max pool 3-d": function(5, nn.MaxPool3d(3, 1)),
    "average pool": function(4, nn.AvgPool2d(3, 1, 1)),
    "adaptive pools": function(4, nn.Sequential(nn.AdaptiveMaxPool2d(3), nn.AdaptiveAvgPool2d(2))),
    "power pool": function(4, nn.LPPool2d(2, 2)),
    "pads": function(4, nn.Sequential(nn.ReflectionPad2d(1), nn.ReplicationPad2d(1))),
    "more pads": function(4, nn.Sequential(nn.CircularPad2d(1), nn.ConstantPad2d(1, 2.0))),
    **{m: function(4, nn.Upsample(7, mode=m)) for m in ("nearest", "bilinear", "bicubic", "area")},
    "linear": function(3, nn.Upsample(7, mode="linear")),
    "trilinear": function(5, nn.Upsample(3, mode="trilinear")),
    "fold": function(4, nn.Sequential(nn.Unfold(2), nn.Fold(N, 2), nn.PixelShuffle(2))),
}
ATTENTION = {
    "sdpa math, causal": sdpa(SDPBackend.MATH, masked=False),
    "sdpa math, padded": sdpa(SDPBackend.MATH, masked=True),
    "sdpa flash, causal": sdpa(SDPBackend.FLASH_ATTENTION, masked=False),
    "sdpa flash, padded": sdpa(SDPBackend.FLASH_ATTENTION, masked=True),
    "sdpa, examples as heads": (
        3,
        lambda: nn.Linear(N, N),
        lambda f, x, _: F.scaled_dot_product_attention(f(x)[None], x[None], f(x).cos()[None])[0],
    ),
    "sdpa, learnt bias": (
        4,
        weight(N, N, N),
        lambda w, x, _: F.scaled_dot_product_attention(x, x, x, w[0]),
    ),
    **{
        f"multi-head, {batch_first=}, {weights=}": (
            3,
            lambda batch_first=batch_first: nn.MultiheadAttention(N, 2, batch_first=batch_first),
            lambda *given, weights=weights: attend(*given, attn_mask=CAUSAL, need_weights=weights),
        )
        for batch_first in (True, False)
        for weights in (True, False)
    },
    "extra keys": (
        3,
        lambda: nn.MultiheadAttention(N, 2, add_bias_kv=True, add_zero_attn=True),
        attend,
    ),
    "opacus multi-head": (3, lambda: DPMultiheadAttention(N, 2), attend),
    "opacus, batch first": (3, lambda: DPMultiheadAttention(N, 2, batch_first=True), attend),
}
OTHERS = {
    "weight norm": (3, lambda: parametrizations.weight_norm(nn.Conv1d(N, N, 2))),
    "spectral norm": (3, lambda: parametrizations.spectral_norm(nn.Linear(N, N)).eval()),
    "orthogonal": (3, lambda: parametrizations.orthogonal(nn.Linear(N, N))),
    "bilinear": (3, lambda: nn.Bilinear(N, 2, 3), lambda f, x, _: f(x, x[..., :2].cos())),
    "prelu": (3, lambda: nn.PReLU(N)),
    "matrix times vector": (3, weight(N), lambda w, x, _: x @ w[0]),
    "a matrix for each position": (
        3,
        weight(N, N, N),
        lambda w, x, _: torch.einsum("etd,tdh->eth", x, w[0]),
    ),
    "complex view": (3, weight(2), rotated),
    "fourier filter": (
        3,
        weight(3, 2),
        lambda w, x, _: torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(w[0])),
    ),
    "cat along the batch": (3, lambda: nn.Linear(N, N), twins),
    "masked scatter": (3, lambda: nn.Linear(N, N), patched),
}
LAYERS = CONVOLUTIONS | NORMS | RECURRENT | TABLES | RESAMPLING | ATTENTION | OTHERS


@pytest.mark.parametrize("name", LAYERS)
def test_the_trace_equals_the_reference(name):
    assert_traced_exactly(*build(*LAYERS[name]))


@pytest.mark.parametrize(
    "name", ["depthwise", "layer", "group", "gru", "sdpa flash, padded", "extra keys", "bilinear"]
)
def test_under_bf16_autocast_it_differs_by_bf16_rounding_only(name):
    model, _, batch = build(*LAYERS[name])
    in_bf16 = torch.autocast("cpu", torch.bfloat16, cache_enabled=False)(losses_of)
    assert_traced_exactly(model, in_bf16, batch, tolerance=2e-2)


def test_a_backward_pass_that_edits_a_weights_gradient_in_place_is_left_to_the_reference():
    cause, _, _ = by_raw_trace(*build(3, lambda: parametrizations.orthogonal(nn.Linear(N, 2))))
    assert "writes in place" in cause.problem


def test_bags_given_by_offsets_are_left_to_the_reference():
    def use(layer, x, ids):
        return layer(ids.flatten(), torch.arange(len(ids)) * N) * x

    cause, _, _ = by_raw_trace(*build(2, lambda: nn.EmbeddingBag(9, N), use))
    assert "_embedding_bag" in cause.operator
