"""Gaussian noise from the secret key, by the Box-Muller transform.

A tensor's coordinates fall into blocks. Pair `i` of a block takes a 64-bit word for its radius and
a 32-bit word for its angle; coordinate `i` of the block's first half gets the cosine, and of its
second half the sine. The radius reaches 9.4 sigma, where a 24-bit uniform stops at 5.8.

The arithmetic is NumPy's, on the host: its vectorised log, sin and cos are faster than torch's on a
CPU, and the noise is then the same whichever device holds the gradient.
"""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from truetune.errors import PrivacyError
from truetune.privacy.randomness import SecretKey, Stream

_PAIRS_PER_BLOCK = 2048
_BLOCK = 2 * _PAIRS_PER_BLOCK
_BLOCKS_PER_CHUNK = 48  # large enough to hide Python's overhead, small enough to stay in cache
_CHUNK = _BLOCKS_PER_CHUNK * _BLOCK


def add_noise(
    gradients: Mapping[str, Tensor],
    std: float,
    key: SecretKey,
    step: int,
    *,
    offsets: Mapping[str, int] | None = None,
    threads: int | None = None,
) -> None:
    """Adds independent N(0, std^2) noise to every coordinate, in place.

    A coordinate's noise is a function of the key, the step, the name and its row-major index alone
    (fp32 and fp64 differ by rounding), so a step number must never be used twice with one key.
    For a tensor that is a shard, `offsets` gives the index of its first coordinate in the whole.
    """
    check_gradients(gradients, std)
    if std == 0:
        return
    workers = [_Worker(float(std), key, step) for _ in range(threads or torch.get_num_threads())]
    with ThreadPoolExecutor(len(workers)) as pool, torch.no_grad():
        for name, gradient in gradients.items():
            offset = offsets[name] if offsets is not None else 0
            if gradient.is_cpu and gradient.is_contiguous():
                _add_in_parallel(pool, workers, gradient.detach().view(-1).numpy(), name, offset)
            else:
                noise = torch.zeros(gradient.shape, dtype=gradient.dtype, device="cpu")
                _add_in_parallel(pool, workers, noise.view(-1).numpy(), name, offset)
                gradient.add_(noise.to(gradient.device))


def gaussian_pairs(radius_words: np.ndarray, angle_words: np.ndarray, out: np.ndarray) -> None:
    """Fills `out[0]` and `out[1]` with standard normals, from uniform int64 and int32 words.

    `out[2]` is scratch space. Floats are dense near zero, so small radius words, which make the
    tails, keep their precision even in fp32.
    """
    first, second, radius = out
    radius[...] = radius_words
    np.abs(radius, out=radius)
    radius += 0.5
    radius *= 2.0**-63  # uniform on [2^-64, 1]
    np.log(radius, out=radius)
    radius *= -2.0
    np.sqrt(radius, out=radius)
    second[...] = angle_words
    second *= math.pi * 2.0**-31  # uniform on [-pi, pi]
    np.cos(second, out=first)
    np.sin(second, out=second)
    first *= radius
    second *= radius


def check_gradients(gradients: Mapping[str, Tensor], std: float) -> None:
    if not 0 <= std < math.inf:
        raise PrivacyError(f"The noise's deviation must be finite and not negative, not {std}.")
    for name, gradient in gradients.items():
        if gradient.dtype not in (torch.float32, torch.float64) or gradient.layout != torch.strided:
            raise PrivacyError(
                f"The gradient of {name} is {gradient.dtype} with layout {gradient.layout}, "
                "which would lose part of its noise. Keep trainable weights dense and in fp32."
            )


class _Worker:
    """Adds one step's noise to spans of coordinates, for one thread, reusing its buffers."""

    def __init__(self, std: float, key: SecretKey, step: int) -> None:
        self._std, self._key, self._step = std, key, step
        self._radius_words = np.empty((_BLOCKS_PER_CHUNK, _PAIRS_PER_BLOCK), "<i8")
        self._angle_words = np.empty((_BLOCKS_PER_CHUNK, _PAIRS_PER_BLOCK), "<i4")
        self._floats = np.empty((0,))

    def add_to(self, values: np.ndarray, name: str, offset: int) -> None:
        first_block, skipped = divmod(offset, _BLOCK)
        first_pair = first_block * _PAIRS_PER_BLOCK
        radii = self._key.stream("noise radius", self._step, name, 8 * first_pair)
        angles = self._key.stream("noise angle", self._step, name, 4 * first_pair)
        while len(values):
            blocks = min(_BLOCKS_PER_CHUNK, math.ceil((skipped + len(values)) / _BLOCK))
            noise = self._next_blocks(radii, angles, blocks, values.dtype)
            noise = noise[skipped : skipped + len(values)]
            values[: len(noise)] += noise
            values, skipped = values[len(noise) :], 0

    def _next_blocks(
        self, radii: Stream, angles: Stream, blocks: int, dtype: np.dtype
    ) -> np.ndarray:
        if not self._floats.size or self._floats.dtype != dtype:
            self._floats = np.empty((5, _BLOCKS_PER_CHUNK, _PAIRS_PER_BLOCK), dtype)
        radius_words, angle_words = self._radius_words[:blocks], self._angle_words[:blocks]
        radii.fill(radius_words)
        angles.fill(angle_words)
        pairs = self._floats[:3, :blocks]
        gaussian_pairs(radius_words, angle_words, pairs)
        noise = self._floats[3:].reshape(-1, 2, _PAIRS_PER_BLOCK)[:blocks]
        np.multiply(pairs[:2].swapaxes(0, 1), self._std, out=noise)
        return noise.reshape(-1)


def _add_in_parallel(
    pool: ThreadPoolExecutor, workers: list[_Worker], values: np.ndarray, name: str, offset: int
) -> None:
    """Gives each worker one span of a large array. The calling thread takes the first."""
    parts = max(1, min(len(workers), len(values) // _CHUNK))
    cuts = [len(values) * part // parts for part in range(parts + 1)]
    jobs = [
        pool.submit(worker.add_to, values[start:stop], name, offset + start)
        for worker, (start, stop) in zip(workers[1:], pairwise(cuts[1:]), strict=False)
    ]
    workers[0].add_to(values[: cuts[1]], name, offset)
    for job in jobs:
        job.result()
