"""Small programs that between them call every operator with a rule. See perturbing.py."""

import bitsandbytes
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (registers its operators)

from tests.gradients.tracing.perturbing import SIZE
from tests.gradients.tracing.stand_ins import ATTENTION

aten = torch.ops.aten
EVERYONE = torch.arange(SIZE)
ENDS = torch.tensor([1, 1, 3, SIZE], dtype=torch.int32)  # of each expert's rows
ACTIVATIONS = "elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu"
ACTIVATIONS += " selu sigmoid silu softplus softshrink tanh"
LOSSES = (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss)
COMPARISONS = ("eq_", "ne_", "gt_", "ge_", "lt_", "le_")


def own(tensor):
    """A copy to write to, outside autograd."""
    return tensor.detach().clone()


def one_each(tensor):
    """A mask that selects one element of every row."""
    return tensor == tensor.amax(-1, keepdim=True)


def positive_definite(matrices):
    return matrices @ matrices.mT + torch.eye(SIZE)


def resized(images, *modes, **options):
    return [F.interpolate(images, scale_factor=1.5, mode=mode, **options) for mode in modes]


def padded(images):
    return [F.pad(images, [1, 2] * (images.ndim - 2), mode) for mode in ("reflect", "replicate")]


def written(tensor, index, values):
    tensor = tensor.clone()
    tensor[index] = values
    return tensor


def experts_by_fallback(rows, weights):
    return torch.ops.transformers.grouped_mm_fallback(rows, weights, ENDS)


def times_4_bit_weight(rows):
    """In rows of 64, since the AVX-512 kernel is wrong for others."""
    weight = torch.arange(SIZE * 64.0).view(SIZE, 64).sin()
    codes, state = bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4")
    return bitsandbytes.matmul_4bit(rows.repeat(1, 1, 64 // SIZE), codes, state)


def in_8_bits(rows, threshold=0.0):
    return torch.ops.bitsandbytes.int8_vectorwise_quant(own(rows).half(), threshold)[:2]


def times_8_bit_weight(rows, weight):
    (rows, row_scales), (weight, scales) = in_8_bits(rows), in_8_bits(weight)
    return torch.ops.bitsandbytes.int8_scaled_mm(rows, weight, row_scales, scales)


def gates(states, count):
    return torch.cat([states * (1 + gate) for gate in range(count)], 1)


# With the examples on axis 0 these keep them apart, and the trace must see it.
APART = {
    "pointwise": lambda x3, y2, w1, m3: torch.where(m3, x3 * y2[:, None] + w1, x3.exp()).double(),
    "pointwise of three": lambda x2, y2, p2: (x2.addcmul(y2, p2), x2.lerp(y2, p2), x2.frexp()),
    "activations": lambda x2: [getattr(F, name)(x2) for name in ACTIVATIONS.split()],
    "prelu": lambda x3, w1: F.prelu(x3, w1),
    "activations in place": lambda x2: [
        *(each(own(x2)) for each in (aten.gelu_, aten.mish_, aten.hardswish_)),
        F.threshold_(own(x2), 0.1, 2.0),
    ],
    "comparisons in place": lambda i2, k2: [
        getattr(own(i2), name)(other) for name in COMPARISONS for other in (1, k2)
    ],
    "copies": lambda x2, y2: (own(x2).copy_(y2), aten.copy(own(x2), own(y2))),
    "fills": lambda x2, m2, w0: (
        own(x2).fill_(w0) * x2,
        aten.fill(own(x2), w0) * x2,
        own(x2).masked_fill_(m2, 1.0).masked_fill_(~m2, w0),
        x2.masked_fill(m2, w0),
    ),
    "floor division": lambda i2, k2: (i2 // (k2 + 1), own(i2).floor_divide_(k2 + 1)),
    "complex": lambda x2, p2: (torch.complex(x2, p2), torch.polar(p2, x2)),
    "random": lambda x2, p2: (
        torch.native_dropout(x2, 0.5, True),
        own(p2).bernoulli(),
        aten.bernoulli.p(own(p2), 0.5),
        own(x2).bernoulli_(own(p2)),
        torch.normal(own(x2), own(p2)),
        torch.normal(own(x2), 1.0),
    ),
    "shaped like a selection": lambda x2, m2: [
        torch.full_like(x2[m2], 2),
        *(like(x2[m2]) for like in (torch.zeros_like, torch.ones_like)),
        *(like(x2[m2]) for like in (torch.rand_like, torch.randn_like)),
        torch.empty_like(x2[m2]).zero_() + x2[m2],
    ],
    "losses": lambda x2, w2: [loss(x2, w2, reduction="none") for loss in LOSSES],
    "binary losses": lambda p2, m2, w1: [
        loss(p2, m2.float(), w1, reduction="none")
        for loss in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
    ],
    "likelihoods": lambda x2, i1, x4, i3, w1: (
        F.nll_loss(x2, i1, w1, reduction="none"),
        F.nll_loss(x4, i3, w1, reduction="none"),
    ),
    "reductions": lambda x3: (
        *(x3.sum(1), x3.mean((1, 2), True), x3.amax(-1), x3.max(1), x3.argmin(2), x3.norm(dim=1)),
        *(x3.logsumexp(1), torch.var_mean(x3, 2), (x3 > 0).any(1), x3.count_nonzero((1, 2))),
    ),
    "order statistics": lambda x3: (x3.median(1), x3.nanmedian(2), x3.mode(1), x3.kthvalue(2, 1)),
    "softmax": lambda x3: (x3.softmax(1), x3.log_softmax(-1), aten._safe_softmax(x3, 2)),
    "scans": lambda x3: (
        *(x3.cumsum(1), own(x3).cumsum_(2), own(x3).cumprod(1), own(x3).cumprod_(2)),
        *(x3.cummax(1), x3.cummin(2), x3.logcumsumexp(1)),
    ),
    "sorting": lambda x3: (x3.sort(1), x3.sort(stable=True), x3.topk(2), F.glu(x3, 1)),
    "fourier": lambda x3: (torch.fft.irfft(torch.fft.rfft(x3)), torch.fft.fft(x3 * 1j, dim=1)),
    "cross product": lambda x3, y3: torch.linalg.cross(x3[..., :3], y3[..., :3]),
    "searching": lambda x2, y2, i2, w1, k1: (
        torch.bucketize(x2, w1.sort().values),
        torch.searchsorted(y2.sort().values, x2),
        torch.searchsorted(w1.sort().values, x2),
        torch.isin(i2, k1),
    ),
    "matrices": lambda x2, y2, w2, b1: (x2 @ w2, b1.addmm(x2, w2), own(y2).addmm_(own(x2), w2)),
    "batches of matrices": lambda x3, y3, z3: (
        x3 @ y3,
        z3.baddbmm(x3, y3),
        own(z3).baddbmm_(own(x3), own(y3)),
    ),
    "vectors": lambda x2, y1, w1: (x2 @ w1, y1.addmv(x2, w1)),
    "experts": lambda x2, w3: (F.grouped_mm(x2, w3, offs=ENDS), experts_by_fallback(x2, w3)),
    "triangles": lambda x3: (x3.tril(), x3.triu(1), own(x3).tril_(), own(x3).triu_()),
    "linear algebra": lambda x5, x3, y3: (
        torch.linalg.inv_ex(x5),
        torch.linalg.cholesky_ex(positive_definite(own(x3))),
        torch.linalg.solve_triangular(positive_definite(x3), y3, upper=True),
        torch.linalg.matrix_exp(own(x3) / 100),
    ),
    "distances": lambda x3, y3, x2, w2: (
        torch.cdist(x3, y3, 1),
        torch.cdist(own(x2), w2, 1),
        aten._euclidean_dist(x2, w2),
    ),
    "index other axes": lambda x4, k1, k2: (x4[:, k1], x4[:, k1, :, k1], x4[:, :, k2]),
    "index own rows": lambda x3, i1, i2: (x3[EVERYONE, i1], x3[EVERYONE[:, None], :, i2]),
    "index a table": lambda w3, i2, i1: (w3[i2], w3[:, i1, i1], w3.index_select(1, i1)),
    "reorder examples": lambda x2: (x2[[2, 0, 0, 1]], x2.index_select(0, EVERYONE.flip(0))),
    "index by a shared mask": lambda x3: x3[:, torch.eye(SIZE, dtype=torch.bool)],
    "select by mask": lambda x3, m2, m3: (x3[m2], x3[m3]),
    "write own rows": lambda x3, i1, y2: written(x3, (EVERYONE, i1), y2),
    "write other axes": lambda x3, y3, k1: x3.transpose(0, 1).index_put(
        (k1,), y3.transpose(0, 1), True
    ),
    "write by mask": lambda x3, m2, w1: (written(x3, m2, w1), written(x3, m2, x3[m2].tanh())),
    "write one each": lambda x3, y2, z2: written(own(x3), one_each(y2), own(z2)),
    "write directly": lambda x2, y2: aten._index_put_impl_(own(x2), [EVERYONE], own(y2)),
    "index add and copy": lambda x3, y3, k1: (
        x3.index_add(1, k1, y3),
        own(x3).index_add_(0, EVERYONE, own(y3)),
        x3.index_copy(2, EVERYONE.flip(0), y3),
        own(x3).index_copy_(1, k1, own(y3)),
    ),
    "index fill": lambda x3, k1: (x3.index_fill(1, k1[:2], 1), own(x3).index_fill_(0, k1[:2], 1)),
    "masked scatter": lambda x3, y2, z2: (
        x3.masked_scatter(one_each(y2)[..., None], z2),
        own(x3).masked_scatter_(one_each(y2)[..., None], own(z2)),
    ),
    "gather": lambda x3, i3, w2, i2: (x3.gather(1, i3), w2.gather(0, i2)),
    "scatter": lambda x3, i3, y3: (
        *(x3.scatter(1, i3, y3), x3.scatter(2, i3, 1.0), x3.scatter_add(1, i3, y3)),
        *(own(x3).scatter_(1, i3, own(y3)).scatter_(2, i3, 1.0).scatter_add_(1, i3, own(y3)),),
        own(x3).scatter_reduce(1, i3, own(y3), "amax").scatter_reduce_(2, i3, own(y3), "mean"),
    ),
    "embedding": lambda i2, w2: F.embedding(i2, w2),
    "pooling in 2-d": lambda x4, x3: [
        pool(images, 3)
        for pool in (F.avg_pool2d, F.max_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d)
        for images in (x4, x3)
    ],
    "pooling in 3-d": lambda x5: [
        pool(x5, 3)
        for pool in (F.avg_pool3d, F.max_pool3d, F.adaptive_avg_pool3d, F.adaptive_max_pool3d)
    ],
    "resizing in 1-d": lambda x3: resized(x3, "nearest", "nearest-exact", "linear"),
    "resizing in 2-d": lambda x4: resized(x4, "nearest", "nearest-exact", "bilinear", "bicubic"),
    "resizing in 3-d": lambda x5: resized(x5, "nearest", "nearest-exact", "trilinear"),
    "antialiasing": lambda x4: resized(x4, "bilinear", "bicubic", antialias=True),
    "padding": lambda x3, x4, x5: (padded(x3), padded(x4), padded(x5), F.pad(x3, [1, -1, 2, 0])),
    "grid sampling": lambda x4, p4, x5, p5: (
        F.grid_sample(x4, p4[..., :2], align_corners=False),
        F.grid_sample(x5, p5[..., :3], align_corners=False),
    ),
    "regrouping": lambda x4: (F.unfold(x4, 2), F.pixel_shuffle(x4, 2), F.channel_shuffle(x4, 2)),
    "convolutions": lambda x3, w3, x4, w4, b1: (
        F.conv1d(x3, w3, b1, padding=2),
        F.conv_transpose2d(x4, w4, groups=2),
    ),
    "norms": lambda x3, w1, b1, w2: (
        F.group_norm(x3, 2, w1, b1),
        F.layer_norm(x3, [SIZE], w1, b1),
        F.layer_norm(x3, [SIZE, SIZE], w2),
        F.batch_norm(x3, b1, b1.exp(), w1, b1),
        F.instance_norm(x3, weight=w1),
    ),
    "attention": lambda x4, y4, z4, m4: F.scaled_dot_product_attention(x4, y4, z4, m4),
    "attention with a shared mask": lambda x4, w2: F.scaled_dot_product_attention(x4, x4, x4, w2),
    "joining": lambda x2, y2: [
        join([x2, y2], axis) for join in (torch.cat, torch.stack) for axis in (0, -1)
    ],
    "slicing": lambda x3: (x3[1], x3[:, 2], x3[1:3], x3[:, ::2], x3[-1:]),
    "repeating": lambda x2: (own(x2).repeat(2, 1), x2.repeat(2, 1, 3)),
    "reordering": lambda x3: (x3.flip(1), x3.roll((1, 2), (1, 2))),
    "windows and diagonals": lambda x3: (x3.unfold(1, 2, 1), x3.diagonal(0, 1, 2), x3.diag_embed()),
    "4-bit weights": lambda x3: times_4_bit_weight(x3),
    "8-bit weights": lambda x2, w2: times_8_bit_weight(x2, w2),
    # The rest have no CPU kernel, and run on those in stand_ins.py.
    "flash attention": lambda x4, y4, z4: ATTENTION["flash"](x4, y4[:, :2], z4[:, :2], None, 0.3),
    "efficient attention": lambda x4, y4, z4, p4: ATTENTION["efficient"](x4, y4, z4, p4, 0.3),
    "cuDNN attention": lambda x4, y4, z4, p4: ATTENTION["cudnn"](x4, y4, z4, own(p4), 0.3),
    "fused RMS norm": lambda x3, w1: aten._fused_rms_norm(x3, [SIZE], w1, 1e-5)[0],
    "cuDNN batch norm": lambda x3, w1, b1: aten.cudnn_batch_norm(
        x3, w1, b1, b1, b1.exp(), False, 0.1, 1e-5
    )[0],
    "cuDNN grid sampling": lambda x4, p4: aten.cudnn_grid_sampler(x4, p4[..., :2]),
    "recurrent cells": lambda x2, y2, z2, w1: (
        aten._thnn_fused_lstm_cell(gates(x2, 4), gates(y2, 4), z2, w1.repeat(4), w1.repeat(4)),
        aten._thnn_fused_gru_cell(gates(x2, 3), gates(y2, 3), z2, w1.repeat(3), w1.repeat(3))[0],
    ),
}

# Further arguments of the same operators, most of which do mix examples.
OTHERS = {
    "whole reductions": lambda x3: (x3.sum(), x3.amax(), x3.std(), x3.argmax(), x3.roll(1)),
    "reduced losses": lambda x2, w2, i1: ([loss(x2, w2) for loss in LOSSES], F.nll_loss(x2, i1)),
    "one likelihood": lambda x1, i0: F.nll_loss(x1, i0, reduction="none"),
    "squeezed loss": lambda p3, m2: aten.binary_cross_entropy(
        own(p3[..., :1]), m2.float(), None, 0
    ),
    "batch statistics": lambda x3, w1, b1: F.batch_norm(x3, None, None, w1, b1, training=True),
    "cuDNN batch statistics": lambda x3, w1, b1: aten.cudnn_batch_norm(
        x3, w1, b1, None, None, True, 0.1, 1e-5
    )[0],
    "8-bit outliers": lambda x2: in_8_bits(x2, threshold=1.5),
    "group norm of another size": lambda x3: aten.native_group_norm(
        own(x3), None, None, 2, SIZE, 2 * SIZE, 1, 1e-5
    ),
    "unique values assumed": lambda i2: torch.isin(i2, torch.arange(9, 99), assume_unique=True),
    "no batch axis": lambda x3: (F.unfold(x3, 2), F.pixel_shuffle(x3, 2)),
    "index rows by data": lambda x3, i1, i2: (x3[i1], x3[i2, i1], x3.index_select(0, i1)),
    "write rows by data": lambda x2, i1, y2: (
        x2.index_put((i1,), y2, True),
        x2.index_add(0, i1, y2),
    ),
    "write a grid": lambda x3, i2, k1, y3, y2: (
        x3.index_put((i2, k1), y3, True),
        written(own(x3), (i2, slice(None), k1), own(y2)),
    ),
    "mask an inner axis": lambda x3, y1: x3[:, one_each(y1)],
    "write by a flat mask": lambda x2, y2, z1: written(own(x2), one_each(y2.T).T, own(z1)),
    "scalar mask": lambda x2, k1: aten.index(own(x2), [torch.tensor(True), k1]),
    "empty part": lambda x2: torch.cat([torch.empty(0), x2, x2]),
    "pad the batch": lambda x2: F.pad(x2, [0, 0, 1, -1]),
}
