"""Makes each step's noise on the host while the device is busy with that step's passes."""

import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from truetune.privacy.noise import add_noise, check_gradients
from truetune.privacy.randomness import SecretKey

_MOST_THREADS = 8


class NoiseAhead:
    """Call it as `add_noise`, whose result it gives to the bit. It holds one copy of the gradients.

    After each step it draws the next one's noise. That is used only if the next call asks for
    exactly that noise, and is thrown away otherwise.
    """

    def __init__(self, ranks_on_the_node: int) -> None:
        # torchrun tells torch to use one thread, however many cores are idle.
        self._threads = max(min((os.cpu_count() or 1) // ranks_on_the_node - 1, _MOST_THREADS), 1)
        self._pool = ThreadPoolExecutor(1)
        self._noise: dict[str, Tensor] = {}
        self._drawing: tuple[object, Future[None]] | None = None

    def __call__(
        self,
        gradients: Mapping[str, Tensor],
        std: float,
        key: SecretKey,
        step: int,
        *,
        offsets: Mapping[str, int] | None = None,
    ) -> None:
        check_gradients(gradients, std)
        if std == 0:
            return
        forms = {name: (each.shape, each.dtype) for name, each in gradients.items()}
        drawn, self._drawing = self._drawing, None
        if drawn is not None:
            drawn[1].result()
        if drawn is None or drawn[0] != (forms, std, key, step, offsets):
            self._noise = {name: _on_the_host(each) for name, each in gradients.items()}
            self._draw(std, key, step, offsets)
        with torch.no_grad():
            for name, gradient in gradients.items():
                gradient.add_(self._noise[name].to(gradient.device))
        following = std, key, step + 1, offsets and dict(offsets)
        self._drawing = (forms, *following), self._pool.submit(self._draw, *following)

    def _draw(
        self, std: float, key: SecretKey, step: int, offsets: Mapping[str, int] | None
    ) -> None:
        for noise in self._noise.values():
            noise.zero_()
        add_noise(self._noise, std, key, step, offsets=offsets, threads=self._threads)


def _on_the_host(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
