"""Joins the ranks of a job. For one process, every collective returns its own argument."""

import atexit
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from truetune.distributed.launch import STORE_VARIABLE, launched_ranks
from truetune.errors import InputError, PrivacyError, RankError, Stopped, TrainingError

T = TypeVar("T")

_LOST_CONTACT = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")
_SECONDS_TO_REPORT = 2.0


@dataclass(frozen=True)
class Ranks:
    """Every method but `is_first` is a collective: all ranks must call it, in the same order."""

    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    is_simulated: bool = False  # For `truetune plan`, which starts no rank and reads no weight.

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, *numbers: float) -> list[float]:
        return self._reduced(numbers, dist.ReduceOp.SUM)

    def all_reduce_max(self, number: int) -> int:
        return int(self._reduced([number], dist.ReduceOp.MAX)[0])

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1 and not self.is_simulated:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        return self.all_gather(value if self.is_first else None)[0]  # type: ignore[return-value]

    def on_first(self, work: Callable[[], T]) -> T:
        """Only the first rank does the work. Every rank gets its result, or raises its error."""
        outcome: Any = None
        if self.is_first:
            try:
                outcome = work()
            except (InputError, PrivacyError, TrainingError) as error:
                self.broadcast(error)
                raise
        if isinstance(outcome := self.broadcast(outcome), Exception):
            raise outcome
        return outcome

    def _reduced(self, numbers: Any, operation: Any) -> list[float]:
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.world_size > 1 and not self.is_simulated:
            # A script's own group may serve GPUs alone.
            values = values if "gloo" in dist.get_backend() else values.to(self.device)
            dist.all_reduce(values, operation)
        return values.tolist()


@contextmanager
def joined(use_cpu: bool, needs_group: bool = False) -> Iterator[Ranks]:
    """Joins the ranks that a launcher started, or a group that the caller has made."""
    device, count = device_for(use_cpu), launched_ranks() or 1
    if dist.is_initialized() or (count == 1 and not needs_group):
        yield _ranks(device)
        return
    store = _start_group(device, count)
    try:
        yield _ranks(device)
    except Stopped:
        raise
    except Exception as error:
        if count > 1:  # The group stays up, so that no other rank fails before we report.
            _report_once(error, store, dist.get_rank())
        raise
    finally:
        if count == 1:
            dist.destroy_process_group()
    if count > 1:
        dist.destroy_process_group()


def join(use_cpu: bool, needs_group: bool = False) -> Ranks:
    """Does what `joined` does, for as long as the process lives."""
    device, count = device_for(use_cpu), launched_ranks() or 1
    if not dist.is_initialized() and (count > 1 or needs_group):
        _start_group(device, count)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return _ranks(device)


def _start_group(device: torch.device, count: int) -> dist.Store:
    rank = int(os.environ.get("RANK", 0))
    store = _store(rank, count)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    return store


def _store(rank: int, count: int) -> dist.Store:
    if count == 1:
        return dist.HashStore()
    if STORE_VARIABLE in os.environ:
        return dist.FileStore(os.environ[STORE_VARIABLE], count)
    return next(dist.rendezvous("env://", rank, count))[0]


def _ranks(device: torch.device) -> Ranks:
    if not dist.is_initialized():
        return Ranks(device=device)
    count = dist.get_world_size()
    return Ranks(dist.get_rank(), count, int(os.environ.get("LOCAL_WORLD_SIZE", count)), device)


def device_for(use_cpu: bool) -> torch.device:
    if use_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"There are more processes on this machine than its {torch.cuda.device_count()} GPUs. "
            "Start fewer, or pass --use_cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _report_once(error: Exception, store: dist.Store, rank: int) -> None:
    """Returns on the one rank whose error the user should see. The others wait, then end."""
    if _LOST_CONTACT.search(str(error)):
        time.sleep(_SECONDS_TO_REPORT)
        raise TrainingError(f"Rank {rank} lost contact with another rank, which died.") from error
    try:
        is_first = store.add("truetune: failures", 1) == 1
    except dist.DistError:
        is_first = True
    if not is_first:
        time.sleep(_SECONDS_TO_REPORT)
        raise RankError from error
    if not isinstance(error, InputError | PrivacyError):  # Every rank raises those.
        error.add_note(f"(On rank {rank}.)")
