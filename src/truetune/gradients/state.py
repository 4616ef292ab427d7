"""A model's parameters and buffers during a pass: what changed, and putting it back."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truetune.errors import PrivacyError
from truetune.gradients import internals
from truetune.gradients.causes import describe
from truetune.gradients.ownership import forget, holder_of, holds_data


@dataclass(frozen=True)
class _Slot:
    owner: str
    module: nn.Module
    name: str


class ModelState:
    """Made before a pass. Values are copied only when something is about to overwrite them."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.named_modules())
        self._tables = [
            (table, dict(table))
            for _, module in self._modules
            for table in internals.tensor_tables(module)
        ]
        self._data = {id(tensor): (tensor, tensor.data) for _, tensor in self._slots()}
        self._by_storage: dict[int, list[Tensor]] = {}
        for _, data in self._data.values():
            self._by_storage.setdefault(id(holder_of(data)), []).append(data)
        self._saved: dict[int, list[Tensor]] = {}
        self._writes: dict[int, int] = {}
        self._before_read: dict[_Slot, Any] | None = None

    def before_write(self, tensor: Tensor) -> None:
        key = id(holder_of(tensor))
        if key in self._by_storage:
            self._writes[key] = self._writes.get(key, 0) + 1
            if key not in self._saved:
                self._saved[key] = [data.clone() for data in self._by_storage[key]]

    def note_read(self) -> None:
        """Data has reached Python, where no mark follows it: any later change may hold it."""
        if self._before_read is None:
            self._before_read = {slot: self._version(tensor) for slot, tensor in self._slots()}

    def refuse_if_learned(self) -> None:
        """Raise PrivacyError, with the model as it was, if data was written into it."""
        before, self._before_read = self._before_read, None
        for slot, tensor in self._slots():
            after_read = before is not None and not _same(before.get(slot), self._version(tensor))
            if holds_data(tensor) or after_read:
                self.restore()
                raise PrivacyError(_learned(slot))

    def refuse_memory(self) -> PrivacyError:
        """The error for a result that depends on a tensor kept from an earlier batch."""
        self.restore()
        kept = [
            f"{describe(owner, module)} keeps `{name}`"
            for owner, module in self._modules
            for name, value in vars(module).items()
            if any(isinstance(t, Tensor) and holds_data(t) for t in internals.tree_leaves(value))
        ]
        return PrivacyError(
            f"{kept[0] if kept else 'The code keeps a tensor'} from one batch and uses it in the "
            "next, so an example would shape other examples' gradients and no epsilon would hold. "
            "Start every batch from a fresh state."
        )

    def restore(self) -> None:
        for table, entries in self._tables:
            if table.keys() != entries.keys() or any(table[k] is not entries[k] for k in table):
                table.clear()
                table.update(entries)
        for tensor, data in self._data.values():
            if holder_of(tensor) is not holder_of(data):
                tensor.data = data
        with torch.no_grad():
            for key, copies in self._saved.items():
                for data, copy in zip(self._by_storage[key], copies, strict=True):
                    data.copy_(copy)
                    forget(data)
        self._saved, self._before_read = {}, None

    def _version(self, tensor: Tensor) -> tuple[Any, int]:
        holder = holder_of(tensor)
        return holder, self._writes.get(id(holder), 0)

    def _slots(self) -> list[tuple[_Slot, Tensor]]:
        return [
            (_Slot(owner, module, name), tensor)
            for owner, module in self._modules
            for table in internals.tensor_tables(module)
            for name, tensor in table.items()
            if tensor is not None
        ]


def _same(before: tuple[Any, int] | None, after: tuple[Any, int]) -> bool:
    return before is not None and before[0] is after[0] and before[1] == after[1]


def _learned(slot: _Slot) -> str:
    if slot.name in ("running_mean", "running_var"):
        remedy = "Use GroupNorm or LayerNorm, or freeze it in eval mode."
    elif getattr(slot.module, "max_norm", None) is not None:
        remedy = "Leave out `max_norm`."
    else:
        remedy = "Freeze it, compute it from public data, or make it a trained parameter."
    return (
        f"{describe(slot.owner, slot.module)} updates `{slot.name}` from the data, without "
        f"clipping or noise, so no epsilon would hold. {remedy}"
    )
