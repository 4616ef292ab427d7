"""Seeds and restores the global random generators, which make new weights and dropout masks."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from truetune.backend.parameters import unsharded_params


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for the block, and leave the caller's generators as they were."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


class RandomState:
    """Saves the global generators of NumPy, Python and torch, on the model's devices."""

    def __init__(self, model: nn.Module) -> None:
        devices = {weight.device for weight in unsharded_params(model).values()}
        self._accelerators = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }
        self._torch, self._python = torch.get_rng_state(), random.getstate()
        self._numpy = np.random.get_state()

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for device, state in self._accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)
