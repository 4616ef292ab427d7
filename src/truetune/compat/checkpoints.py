"""Checkpoints with Opacus's keys, and a format version."""

import os
from pathlib import Path
from typing import Any

import torch

from truetune.errors import InputError
from truetune.storage import replacing

VERSION_KEY, FORMAT_VERSION = "truetune_format_version", 1
MODULE, ACCOUNTANT = "module_state_dict", "privacy_accountant_state_dict"
_WRAPPER_PREFIX = "_module."


def write(checkpoint: dict[str, Any], path: Any, options: dict[str, Any]) -> None:
    """A file that was there stays whole if the new one cannot be written."""
    checkpoint = checkpoint | {VERSION_KEY: FORMAT_VERSION}
    if not isinstance(path, str | os.PathLike):
        torch.save(checkpoint, path, **options)
        return
    with replacing(Path(path)) as file:
        torch.save(checkpoint, file, **options)


def read(path: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Reads Opacus's checkpoints too, which have no version and the keys of its wrapper."""
    options = {"weights_only": False, **options}
    checkpoint = torch.load(path, **options)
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
