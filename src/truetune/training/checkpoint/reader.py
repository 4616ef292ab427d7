"""Reads a distributed checkpoint without running any code that it holds."""

import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, LoadPlan, LoadPlanner, Metadata
from torch.futures import Future

_METADATA = ".metadata"
# `BytesStorageMetadata` is left out, because torch unpickles such entries without restriction.
# It reads tensors with `weights_only=True`.
_ALLOWED = {
    "torch": {"Size", *(name for name, each in vars(torch).items() if type(each) is torch.dtype)},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class DamagedCheckpointError(Exception):
    """A file of the checkpoint is not as it was written."""


class RestrictedReader(FileSystemReader):
    """Builds only tensors and their descriptions, from files in the checkpoint's own folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._metadata = _read_metadata(folder / _METADATA)
        _require_whole_files(folder, self._metadata)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        try:
            return super().read_data(plan, planner)
        except pickle.UnpicklingError as error:  # torch's message advises lifting the restriction.
            raise DamagedCheckpointError("a .distcp file holds more than tensors") from error


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # torch notes where it wrote the checkpoint.
            return PurePosixPath
        if name not in _ALLOWED.get(module, ()):
            raise DamagedCheckpointError(
                f"{_METADATA} asks for {module}.{name}, which no checkpoint of ours holds"
            )
        return super().find_class(module, name)


def _read_metadata(path: Path) -> Metadata:
    if not path.is_file():
        raise DamagedCheckpointError(f"{path.name} is missing")
    with path.open("rb") as file:
        try:
            return _RestrictedUnpickler(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise DamagedCheckpointError(f"{path.name} is cut short or damaged") from error


def _require_whole_files(folder: Path, metadata: Metadata) -> None:
    needed: dict[str, int] = {}
    for part in metadata.storage_data.values():
        name = part.relative_path
        needed[name] = max(needed.get(name, 0), part.offset + part.length)
    sizes = {path.name: path.stat().st_size for path in folder.glob("*.distcp")}
    for name, size in needed.items():
        if name not in sizes:
            raise DamagedCheckpointError(f"{name} is missing")
        if sizes[name] < size:
            raise DamagedCheckpointError(
                f"{name} is cut short, at {sizes[name]:,} of {size:,} bytes"
            )
