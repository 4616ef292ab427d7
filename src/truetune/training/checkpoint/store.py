"""`checkpoint-N`: trainable weights and optimizer state by name, for any number of ranks."""

import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.optimization import Adafactor

from truetune.backend.parameters import trainable
from truetune.distributed.mesh import local_shard
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError, TrainingError
from truetune.privacy.ledger import Ledger
from truetune.storage import rename_durably
from truetune.training.checkpoint.meta import CheckpointMeta
from truetune.training.checkpoint.reader import RestrictedReader
from truetune.training.optim.weight_averaging import WeightAverage

_NAME = re.compile(r"checkpoint-(\d+)")
_UNFINISHED, _DISCARDED = ".unfinished-checkpoint", ".discarded-checkpoint"


def checkpoints_in(run_folder: Path) -> list[Path]:
    """Oldest first."""
    named = ((_NAME.fullmatch(path.name), path) for path in run_folder.glob("checkpoint-*"))
    return [path for _, path in sorted((int(name[1]), path) for name, path in named if name)]


def discard(checkpoint: Path) -> None:
    """Renamed first, so that half of one is never taken for a checkpoint."""
    aside = checkpoint.with_name(_DISCARDED)
    shutil.rmtree(aside, ignore_errors=True)
    checkpoint.rename(aside)
    shutil.rmtree(aside)


def set_aside_after(step: int, run_folder: Path) -> None:
    """A run that goes back to `step` must not later resume from the ones that it left behind."""
    for checkpoint in checkpoints_in(run_folder):
        if int(checkpoint.name.rpartition("-")[2]) > step:
            aside = checkpoint.with_name(f"abandoned-{checkpoint.name}")
            if aside.exists():
                discard(aside)
            checkpoint.rename(aside)


def save(
    run_folder: Path,
    model: nn.Module,
    optimizer: Optimizer,
    average: WeightAverage,
    meta: CheckpointMeta,
    ledger: Ledger | None,
    ranks: Ranks,
) -> Path:
    """A collective. The checkpoint gets its name only when it is whole."""
    staging, final = run_folder / _UNFINISHED, run_folder / f"checkpoint-{meta.step}"
    try:
        if ranks.is_first:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            if ledger is not None:
                ledger.write(run_folder)
                ledger.write(staging)
        ranks.barrier()
        with _quietly():
            tensors = _weights(model) | _buffers(model) | _slots(model, optimizer)
            dcp.save(tensors | _means(average), checkpoint_id=staging)
        if ranks.is_first:
            meta.write(staging)
            if final.exists():
                discard(final)
            rename_durably(staging, final)
    except (OSError, dcp.CheckpointException) as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise TrainingError(
            f"{final} could not be written: {_cause(error)}. Earlier checkpoints are whole; make "
            "room on the disk, then pass --resume_from_checkpoint."
        ) from error
    return final


def load(
    checkpoint: Path, model: nn.Module, optimizer: Optimizer | None, average: WeightAverage
) -> None:
    """A collective. Each rank reads its own part, and runs no code from the folder."""
    weights = _weights(model)
    try:
        reader = RestrictedReader(checkpoint)
        stored = reader.read_metadata().state_dict_metadata
        _require_same_weights(checkpoint, weights, stored)
        slots = _empty_slots(model, optimizer, stored) if optimizer else {}
        with _quietly():
            dcp.load(weights | _buffers(model) | slots | _means(average), storage_reader=reader)
    except InputError:
        raise
    except (Exception, dcp.CheckpointException) as error:  # a damaged pickle may raise anything
        raise InputError(
            f"{checkpoint} cannot be read: {_cause(error)}. Resume from another checkpoint."
        ) from error


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {f"model/{name}": weight.detach() for name, weight in trainable(model).items()}


def _means(average: WeightAverage) -> dict[str, Tensor]:
    return {f"average/{name}": mean for name, mean in average.means.items()}


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    """Such as BatchNorm's statistics, which an ordinary run learns too."""
    persistent = model.state_dict().keys()
    return {f"buffer/{name}": each for name, each in model.named_buffers() if name in persistent}


def _slots(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    return {
        f"optimizer/{name}/{slot}": torch.as_tensor(value)
        for name, weight in trainable(model).items()
        for slot, value in optimizer.state.get(weight, {}).items()
        if value is not None
    }


def _empty_slots(
    model: nn.Module, optimizer: Optimizer, stored: dict[str, Any]
) -> dict[str, Tensor]:
    """Give the optimizer the tensors that the checkpoint will fill."""
    weights, slots = trainable(model), {}
    for key, entry in stored.items():
        if key.startswith("optimizer/"):
            _, name, slot = key.split("/")
            weight, device = weights[name], local_shard(weights[name]).device
            if (
                entry.size == weight.shape
                and slot not in ("step", "noise")
                and not isinstance(optimizer, Adafactor)
            ):
                slots[key] = torch.zeros_like(weight)  # sharded as the weight is
            else:
                slots[key] = torch.zeros(entry.size, dtype=entry.properties.dtype, device=device)
            optimizer.state[weight][slot] = slots[key]
    return slots


def _require_same_weights(
    checkpoint: Path, ours: dict[str, Tensor], stored: dict[str, Any]
) -> None:
    theirs = {key: entry.size for key, entry in stored.items() if key.startswith("model/")}
    for key in sorted(ours.keys() | theirs.keys()):
        if key not in ours or theirs.get(key) != ours[key].shape:
            raise InputError(
                f"{checkpoint} trained other weights than this run would, such as "
                f"{key.removeprefix('model/')}. Give the model and LoRA flags that it had."
            )


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninit")
        yield


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
