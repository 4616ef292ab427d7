"""A recording of what the user's loop did with a batch, to run again on other batches.

It serves the comparison with the loop, and in half precision it gives each example a pass of its
own. Without it, each of those passes has to be an extra turn of the user's loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from truetune.gradients import internals
from truetune.gradients.ownership import holds_data
from truetune.gradients.reductions import writes_in_place


class NotReplayable(Exception):
    """The user's code might do something else on this batch."""


@dataclass(frozen=True)
class _Slot:
    entry: int  # -1 for the batch itself
    place: int
    requires_grad: bool = False


_UNKNOWN = _Slot(-2, 0)  # a tensor that depends on the batch or the weights, made out of sight


@dataclass(frozen=True)
class _Entry:
    func: Callable[..., Any]
    leaves: list[Any]  # constants and slots
    structure: Any
    answer: Any  # what Python was told, such as a size; it may be in any later constant
    grad_enabled: bool
    autocast: torch.dtype | None

    @property
    def name(self) -> str:
        return getattr(self.func, "__name__", "")


class Tape:
    def __init__(self, inputs: Sequence[Tensor], device: torch.device) -> None:
        self._slots: Any = WeakIdKeyDictionary({t: _Slot(-1, k) for k, t in enumerate(inputs)})
        self.device_type = device.type
        self._entries: list[_Entry] = []
        self._losses: list[_Slot] = []

    @property
    def outline(self) -> frozenset[str]:
        """Which functions led to the loss; when they change, so has the user's code."""
        return frozenset(entry.name for entry in self._up_to_the_loss())

    @property
    def read_a_size(self) -> bool:
        return any(entry.answer is not None for entry in self._up_to_the_loss())

    @property
    def constants(self) -> list[tuple[str, float]]:
        """The numbers that went into the loss, each with the function that took it."""
        return [
            (entry.name, float(leaf.detach() if isinstance(leaf, Tensor) else leaf))
            for entry in self._up_to_the_loss()
            for leaf in entry.leaves
            if isinstance(leaf, float)
            or (isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel() == 1)
            or (type(leaf) is int and entry.name.strip("_").endswith(("mul", "div")))
        ]

    def _up_to_the_loss(self) -> list[_Entry]:
        return self._entries[: max((loss.entry for loss in self._losses), default=-1) + 1]

    def before_call(self, arguments: Any) -> tuple[list[Any], Any]:
        """The arguments as constants and slots, taken before the call can change them."""
        leaves, structure = internals.tree_flatten(arguments)
        return [self._slot(x) if isinstance(x, Tensor) else x for x in leaves], structure

    def record(
        self, func: Callable[..., Any], before: tuple[list[Any], Any], args: Any, result: Any
    ) -> None:
        leaves, structure = before
        outputs = _outputs(func, args, result)
        taped = any(isinstance(leaf, _Slot) for leaf in leaves)
        if not taped and not any(output.grad_fn for output in outputs):
            return
        if writes_in_place(func) and not isinstance(leaves[0], _Slot):
            leaves[0] = _UNKNOWN  # never write to one of the user's tensors again
        casts = torch.is_autocast_enabled(self.device_type)
        autocast = torch.get_autocast_dtype(self.device_type) if casts else None
        answer = None if outputs else result
        entry = _Entry(func, leaves, structure, answer, torch.is_grad_enabled(), autocast)
        for place, output in enumerate(outputs):
            if not isinstance(output, nn.Parameter):
                self._slots[output] = _Slot(len(self._entries), place, output.requires_grad)
        self._entries.append(entry)

    def record_backward(self, loss: Tensor) -> None:
        slot = self._slot(loss)
        self._losses.append(slot if isinstance(slot, _Slot) else _UNKNOWN)

    def forget_backward(self) -> None:
        self._losses.clear()

    def _slot(self, tensor: Tensor) -> _Slot | Tensor:
        slot = self._slots.get(tensor)
        if slot is None:
            return _UNKNOWN if tensor.grad_fn is not None or holds_data(tensor) else tensor
        # A custom autograd function attaches its gradient after we have seen its last operator.
        return slot if slot.requires_grad == tensor.requires_grad else _UNKNOWN

    def replay(self, inputs: Sequence[Tensor]) -> None:
        values: dict[tuple[int, int], Tensor] = {(-1, k): t for k, t in enumerate(inputs)}
        for number, entry in enumerate(self._up_to_the_loss()):
            slots = [leaf for leaf in entry.leaves if isinstance(leaf, _Slot)]
            if all((slot.entry, slot.place) in values for slot in slots):
                outputs = self._run(entry, values)
                values.update({(number, place): output for place, output in enumerate(outputs)})
            elif entry.answer is not None or (writes_in_place(entry.func) and slots[0] != _UNKNOWN):
                raise NotReplayable
        if any((loss.entry, loss.place) not in values for loss in self._losses):
            raise NotReplayable
        for loss in self._losses:
            values[loss.entry, loss.place].backward(retain_graph=loss is not self._losses[-1])

    def _run(self, entry: _Entry, values: dict[tuple[int, int], Tensor]) -> list[Tensor]:
        leaves = [values[x.entry, x.place] if isinstance(x, _Slot) else x for x in entry.leaves]
        args, kwargs = internals.tree_unflatten(leaves, entry.structure)
        casts = torch.autocast(self.device_type, entry.autocast, enabled=entry.autocast is not None)
        with torch.set_grad_enabled(entry.grad_enabled), casts:
            result = entry.func(*args, **kwargs)
        outputs = _outputs(entry.func, args, result)
        if not outputs and (
            type(result) is not type(entry.answer) or (result == entry.answer) is not True
        ):
            raise NotReplayable
        return outputs


def _outputs(func: Callable[..., Any], args: Any, result: Any) -> list[Tensor]:
    return internals.tensors_in(args[0] if writes_in_place(func) and args else result)
