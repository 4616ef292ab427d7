"""Writes and reads checkpoints with Opacus's keys, and a format version."""

import inspect
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truetune.errors import InputError
from truetune.storage import replacing

VERSION_KEY, FORMAT_VERSION = "truetune_format_version", 1
MODULE, ACCOUNTANT = "module_state_dict", "privacy_accountant_state_dict"
_WRAPPER_PREFIX = "_module."
# A noise multiplier, a learning rate or a metric is often a NumPy scalar.
_NUMPY_SCALARS = [
    np.dtype,
    *(type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]),
    *(
        (np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar")
        for core in ("core", "_core")
    ),
]


def write(checkpoint: dict[str, Any], path: Any, options: dict[str, Any]) -> None:
    """A file that was there stays whole if the new one cannot be written."""
    checkpoint = checkpoint | {VERSION_KEY: FORMAT_VERSION}
    if not isinstance(path, str | os.PathLike):
        torch.save(checkpoint, path, **options)
        return
    with replacing(Path(path)) as file:
        torch.save(checkpoint, file, **options)


def read(path: Any, options: dict[str, Any], schedulers: Sequence[Any]) -> dict[str, Any]:
    """Reads Opacus's checkpoints too, which have no version and the keys of its wrapper."""
    checkpoint = _load(path, options, schedulers)
    if not isinstance(checkpoint, dict) or not {MODULE, ACCOUNTANT} <= checkpoint.keys():
        raise InputError(
            f"{path} has no record of the privacy spent. Pass a file from save_checkpoint."
        )
    version = checkpoint.pop(VERSION_KEY, None)
    if version not in (None, FORMAT_VERSION):
        raise InputError(f"{path} has format {version}, from a newer truetune. Upgrade to load it.")
    weights = checkpoint[MODULE]
    if version is None and all(name.startswith(_WRAPPER_PREFIX) for name in weights):
        checkpoint[MODULE] = {k.removeprefix(_WRAPPER_PREFIX): v for k, v in weights.items()}
    return checkpoint


def _load(path: Any, options: dict[str, Any], schedulers: Sequence[Any]) -> Any:
    """The file may name no code but the functions that the caller's own schedulers hold."""
    if "pickle_module" in options or options.get("weights_only") is False:
        trusting: dict[str, Any] = {"weights_only": False} | options
        return torch.load(path, **trusting)
    held = [value for scheduler in schedulers for value in vars(scheduler).values()]
    needed: list[Any] = [*_NUMPY_SCALARS, *filter(inspect.isfunction, held)]
    # Torch forgets these afterwards, even those that the user had allowed before.
    added = [each for each in needed if each not in torch.serialization.get_safe_globals()]
    restricted: dict[str, Any] = options | {"weights_only": True}
    try:
        with torch.serialization.safe_globals(added):
            return torch.load(path, **restricted)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds more than tensors and plain values, so loading it could run its "
            'code. If you trust the file, pass torch_load_kwargs={"weights_only": False}.'
        ) from error
