"""Follows the random generators through a recorded pass, where no operator shows them move.

Checkpointing puts torch's generators back before it recomputes a layer, so that dropout draws the
same masks. A replay must put them back at the same place, to the state that it had itself.
"""

import random
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from truetune.gradients.replay.graph import Graph, Node, Value


class Generators:
    def __init__(self, graph: Graph, devices: Iterable[torch.device]) -> None:
        self._graph, self._of_the_host = graph, _of_python_and_numpy()
        self._devices = [each for each in dict.fromkeys(devices) if each.type != "cpu"]
        self._saved: dict[bytes, Value] = {}  # each state that draws have led to
        self._current = b""
        self.note_draws()

    def note_draws(self) -> None:
        """Call it after whatever may draw numbers. Pruning drops the copies that are not used."""
        if (state := self._state()) != self._current:
            self._current, self._saved[state] = state, self._graph.value()
            source = f"{self._graph.constant(_save)}({self._graph.constant(self._devices)})"
            self._graph.nodes.append(Node(source, [], [self._saved[state]]))

    def follow(self) -> bool:
        """Call it before such a call, and at the end. False: they were seeded, or drawn unseen."""
        if (state := self._state()) == self._current:
            return True
        if (saved := self._saved.get(state)) is None:
            return False
        restore, devices = map(self._graph.constant, (_restore, self._devices))
        self._graph.nodes.append(
            Node(f"{restore}({devices}, {saved.name})", [saved], has_effects=True)
        )
        self._current = state
        return True

    def others_were_used(self) -> bool:
        return _of_python_and_numpy() != self._of_the_host

    def _state(self) -> bytes:
        return b"".join(each.numpy().tobytes() for each in _save(self._devices))


def _save(devices: list[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in devices)]


def _restore(devices: list[torch.device], states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for device, state in zip(devices, states[1:], strict=True):
        torch.get_device_module(device).set_rng_state(state, device)


def _of_python_and_numpy() -> object:
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest
