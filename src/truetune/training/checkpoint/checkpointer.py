"""Saves and loads `checkpoint-N`, which holds tensors by name and fits any number of ranks."""

import shutil
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from truetune.backend.parameters import trainable
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError, Stopped, TrainingError
from truetune.privacy.ledger import Ledger
from truetune.storage import rename_durably
from truetune.training.checkpoint.output_dir import checkpoints_in, discard
from truetune.training.checkpoint.reader import RestrictedReader
from truetune.training.checkpoint.resume import CheckpointMeta
from truetune.training.samplers import Step
from truetune.training.terminal import Log

_UNFINISHED = ".unfinished-checkpoint"


class Stateful(ABC):
    """A part of a run that a checkpoint holds."""

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """Returns the part's own tensors, so that loading can fill them in place."""

    def allocate(self, stored: Mapping[str, Any]) -> None:  # noqa: B027
        """Makes any tensors that the part lacks so far, from the stored ones' descriptions."""


@dataclass(frozen=True)
class TrainedWeights(Stateful):
    model: nn.Module

    def state_dict(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in trainable(self.model).items()}


@dataclass(frozen=True)
class Buffers(Stateful):
    """An ordinary run learns some buffers too, such as BatchNorm's statistics."""

    model: nn.Module

    def state_dict(self) -> dict[str, Tensor]:
        persistent = self.model.state_dict().keys()
        return {name: each for name, each in self.model.named_buffers() if name in persistent}


Parts = Mapping[str, Stateful]  # A tensor is stored as "part/name".


@dataclass
class Checkpointer:
    """Saves a run's state when its hooks ask, and when the process is told to stop.

    Every method that saves or loads is a collective.
    """

    run_folder: Path
    parts: Parts
    meta: CheckpointMeta  # as it would be after the run's last step
    ledger: Callable[[], Ledger | None]  # a collective, which is called before anything is stored
    loss_scale_state: Callable[[], dict[str, float]]
    limit: int | None  # on the number of checkpoints that are kept
    ranks: Ranks
    log: Log
    hooks_state: Callable[[], dict[str, Any]] = dict
    best: Path | None = None  # outlasts the limit
    _saved_after: int | None = field(default=None, init=False)
    _was_told_to_stop: bool = field(default=False, init=False)

    def path_after(self, taken: int) -> Path:
        return self.run_folder / f"checkpoint-{taken}"

    def save(self, taken: int) -> None:
        if self._saved_after == taken:
            return
        scale, hooks, newest = self.loss_scale_state(), self.hooks_state(), self.path_after(taken)
        meta = replace(self.meta, step=taken, loss_scale=scale, supervisor=hooks)
        self._write(newest, meta, self.ledger())
        self._saved_after = taken
        if self.ranks.is_first and self.limit:
            stored = checkpoints_in(self.run_folder)
            spare = [path for path in stored if path not in (newest, self.best)]
            for old in spare[: max(len(stored) - self.limit, 0)]:
                discard(old)
        self.ranks.barrier()

    def _write(self, checkpoint: Path, meta: CheckpointMeta, ledger: Ledger | None) -> None:
        """The ledger is written first, and the checkpoint is named once it is whole."""
        staging = checkpoint.with_name(_UNFINISHED)
        try:
            if self.ranks.is_first:
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir()
                if ledger is not None:
                    ledger.write(checkpoint.parent)
                    ledger.write(staging)
            self.ranks.barrier()
            with _quietly():
                dcp.save(_tensors(self.parts), checkpoint_id=staging)
            if self.ranks.is_first:
                meta.write(staging)
                if checkpoint.exists():
                    discard(checkpoint)
                rename_durably(staging, checkpoint)
        except (OSError, dcp.CheckpointException) as error:
            shutil.rmtree(staging, ignore_errors=True)
            raise TrainingError(
                f"{checkpoint} could not be written: {_cause(error)}. Earlier checkpoints are "
                "whole; make room on the disk, then pass --resume_from_checkpoint."
            ) from error

    def load_best(self) -> None:
        """Training is over, so the optimizer's state is left out."""
        assert self.best
        load_checkpoint(self.best, {k: part for k, part in self.parts.items() if k != "optimizer"})

    def ask_to_stop(self) -> None:
        self._was_told_to_stop = True

    def stop_if_told_before_a_step(self) -> None:
        """There is nothing to save yet, and nothing has been spent."""
        if self.ranks.all_reduce_max(self._was_told_to_stop):
            self.log("Stopped before the first step.")
            raise Stopped

    def stop_if_told(self, step: Step) -> None:
        """Saves and raises Stopped, on every rank, if any one was sent SIGTERM or SIGHUP."""
        if self.ranks.all_reduce_max(self._was_told_to_stop) and step.number < self.meta.step:
            self.save(step.number)
            self.ranks.barrier()  # A launcher may end the others once one has exited.
            self.log(f"Stopped after step {step.number}. To go on, add --resume_from_checkpoint.")
            raise Stopped


def load_checkpoint(checkpoint: Path, parts: Parts) -> None:
    """A collective. Each rank reads its own shards, and runs no code from the folder."""
    try:
        reader = RestrictedReader(checkpoint)
        stored: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, entry in reader.read_metadata().state_dict_metadata.items():
            part, _, name = key.partition("/")
            stored[part][name] = entry
        _require_same_weights(checkpoint, parts["model"].state_dict(), stored["model"])
        for part, stateful in parts.items():
            stateful.allocate(stored[part])
        with _quietly():
            dcp.load(_tensors(parts), storage_reader=reader)
    except InputError:
        raise
    except (Exception, dcp.CheckpointException) as error:  # A damaged pickle may raise anything.
        raise InputError(
            f"{checkpoint} cannot be read: {_cause(error)}. Resume from another checkpoint."
        ) from error


def _tensors(parts: Parts) -> dict[str, Tensor]:
    states = ((part, stateful.state_dict()) for part, stateful in parts.items())
    return {f"{part}/{name}": each for part, state in states for name, each in state.items()}


def _require_same_weights(
    checkpoint: Path, ours: dict[str, Tensor], stored: dict[str, Any]
) -> None:
    theirs = {key: entry.size for key, entry in stored.items()}
    for key in sorted(ours.keys() | theirs.keys()):
        if key not in ours or theirs.get(key) != ours[key].shape:
            raise InputError(
                f"{checkpoint} trained other weights than this run would, such as "
                f"{key}. Give the model and LoRA flags that it had."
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
