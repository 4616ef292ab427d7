"""Sends records from a loader's worker to the main process, through the pipe between them."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor


class ByValue(list[Any]):
    """A list that is pickled with its tensors' values.

    Torch would share each tensor's memory, which takes a file descriptor for as long as the tensor
    lives. A step holds many records, and a data set may keep all of them.
    """

    def __reduce_ex__(self, protocol: Any) -> Any:
        file = io.BytesIO()
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(list(self))
        return pickle.loads, (file.getvalue(),)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A view would otherwise bring all of its storage, which may be the whole data set."""
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
            return NotImplemented
        if type(value) is Tensor and not vars(value):
            try:
                return torch.from_numpy, (value.numpy(),)  # This is ten times quicker.
            except (TypeError, RuntimeError):  # NumPy lacks its dtype, device or gradient.
                pass
        own = value.detach().clone().requires_grad_(value.requires_grad)
        vars(own).update(vars(value))
        return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
