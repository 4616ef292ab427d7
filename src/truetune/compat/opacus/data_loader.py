"""Draws a user's batches by Poisson sampling, which the accountant's epsilon assumes."""

import copy
import io
import itertools
import math
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, cast

import torch
from scipy.stats import binom
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from truetune.compat.opacus.intercept.collator import Collator, each_in_secret
from truetune.compat.opacus.intercept.step_driver import PendingStep
from truetune.compat.opacus.optimizer import USE_OUR_MANAGER, PrivateOptimizer
from truetune.distributed.process_group import Ranks
from truetune.errors import PrivacyError
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.randomness import SecretKey
from truetune.training.batching.record_rng import require_stateless

_FETCHED_AT_ONCE = 32  # Small chunks let the workers share each draw.
# A step has enough iterations for all but this share of draws. Those get larger micro-batches.
_CHANCE_OF_TOO_MANY = 1e-9


def records_in(loader: DataLoader[Any], ranks: int) -> int:
    """Refuses a loader whose choice of records Poisson sampling would silently replace."""
    if isinstance(loader.dataset, IterableDataset):
        raise PrivacyError(
            f"{type(loader.dataset).__name__} is an IterableDataset, which cannot be sampled at a "
            "known rate. Use a data set with __len__ and __getitem__."
        )
    records = len(cast(Sized, loader.dataset))
    if (foreign := _foreign_sampler(loader, records, ranks)) is not None:
        raise PrivacyError(
            f"The data loader uses {foreign}, but epsilon holds only if every record is drawn "
            "independently at one rate. Pass a DataLoader with a batch_size and no sampler; to "
            "train on part of the records, wrap the data set in torch.utils.data.Subset."
        )
    if len(loader) == 0:
        raise ValueError(
            "The data loader gives no batch. Lower batch_size, or leave out drop_last."
        )
    return records


def require_independent_records(loader: DataLoader[Any]) -> None:
    """Refuses a data set or collator that carries state from one record to the next."""

    def read(record: int) -> Any:
        return loader.collate_fn([copy.copy(loader.dataset[record])])

    require_stateless(read, len(cast(Sized, loader.dataset)), "The data set or collate_fn")


def original_of(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Gives the user's own loader, whose length is the number of steps in an epoch."""
    return loader._original if isinstance(loader, PrivateLoader) else loader


def sample_rate_of(loader: DataLoader[Any]) -> float:
    """As in Opacus, it is one over an epoch's steps. The number of records is taken as public."""
    return 1 / len(original_of(loader))


def _foreign_sampler(loader: DataLoader[Any], records: int, ranks: int) -> str | None:
    batches: Any = loader.batch_sampler
    if (
        isinstance(loader, PrivateLoader)
        or type(batches).__name__ == "UniformWithReplacementSampler"
    ):
        return None  # It is Poisson sampling already, ours or Opacus's.
    if type(batches) is not BatchSampler:
        return "batch_size=None" if batches is None else type(batches).__name__
    order: Any = batches.sampler
    if type(order) is DistributedSampler and order.num_replicas == ranks:
        return None  # Its length gives the rate for all ranks together.
    shuffles = type(order) is RandomSampler and not order.replacement
    plain = shuffles or type(order) is SequentialSampler
    return None if plain and len(order) == records else type(order).__name__


class _PoissonSampler:
    """Yields an epoch of Poisson draws. No step number comes twice, so no draw does.

    Each record belongs to one rank, which draws for it. Together that is one draw of all records.
    """

    def __init__(self, mechanism: Mechanism, records: int, steps: int, ranks: Ranks) -> None:
        self._mechanism, self._steps = mechanism, steps
        self._own = range(ranks.rank, records, ranks.world_size)
        self._key, self._numbers = SecretKey.fresh(), itertools.count()

    def __iter__(self) -> Iterator[list[int]]:
        for number in itertools.islice(self._numbers, self._steps):
            drawn = self._mechanism.sample(self._key, number, len(self._own))
            yield [self._own[place] for place in drawn.tolist()]


class _UserSampler:
    """Splits the user's own batches between the ranks, unless their sampler has done so."""

    def __init__(self, batches: Any, ranks: Ranks) -> None:
        self._batches, self._ranks = batches, ranks

    def __iter__(self) -> Iterator[list[int]]:
        ranks = self._ranks
        if ranks.world_size == 1 or isinstance(self._batches.sampler, DistributedSampler):
            return iter(self._batches)
        return (
            batch[ranks.rank :: ranks.world_size] for batch in ranks.broadcast(list(self._batches))
        )


class _PerRecordDataset(Dataset[Any]):
    """Reads each record by itself. The user's `__getitems__` would give a transform several."""

    def __init__(self, dataset: Dataset[Any], is_secret: bool) -> None:
        vars(self).update(_dataset=dataset, _is_secret=is_secret)

    def __getitem__(self, record: int) -> Any:
        return self.__getitems__([record])[0]

    def __getitems__(self, records: list[int]) -> list[Any]:
        return each_in_secret(self._dataset.__getitem__, records, self._is_secret)

    # A `worker_init_fn` is given this in place of the user's data set, and may set it up.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Pickle asks for these before there is a data set.
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __len__(self) -> int:
        return len(self._dataset)


class _Chunks:
    """Cuts the draws into small lists for the workers, and records where each draw ends."""

    def __init__(self, draws: Iterable[list[int]]) -> None:
        self._draws = draws
        self.counts: deque[int] = deque()

    def __iter__(self) -> Iterator[list[int]]:
        self.counts.clear()
        for draw in self._draws:
            starts = range(0, len(draw), _FETCHED_AT_ONCE)
            self.counts.append(len(starts))
            yield [0]  # This announces the draw, which may be empty.
            yield from (draw[start : start + _FETCHED_AT_ONCE] for start in starts)


@dataclass(frozen=True)
class _RefusingSampler:
    """Stands in as `batch_sampler`, and refuses any other loader that is built from it."""

    sample_rate: float

    def __iter__(self) -> Iterator[list[int]]:
        raise PrivacyError(USE_OUR_MANAGER)


class PrivateLoader(DataLoader[Any]):
    """An epoch is as many steps as the original loader has batches. Its length is exact."""

    def __init__(
        self, original: DataLoader[Any], optimizer: PrivateOptimizer, collator: Collator
    ) -> None:
        self._original: DataLoader[Any] = original_of(original)
        self._optimizer, self._steps = optimizer, len(self._original)
        self._collator = collator
        self.sample_rate = optimizer.mechanism.sample_rate
        records, ranks = len(cast(Sized, original.dataset)), optimizer.mesh.ranks
        self._draws: Iterable[list[int]]
        if optimizer.poisson_sampling:
            self._draws = _PoissonSampler(optimizer.mechanism, records, self._steps, ranks)
            own = math.ceil(records / ranks.world_size)
            self._largest_draw = int(binom.isf(_CHANCE_OF_TOO_MANY, own, self.sample_rate))
        else:
            self._draws = _UserSampler(self._original.batch_sampler, ranks)
            self._largest_draw = self._original.batch_size or records
        self._iterations = 1  # A step takes this many.
        super().__init__(
            original.dataset,
            batch_sampler=_RefusingSampler(self.sample_rate),
            collate_fn=original.collate_fn,
        )

    @property
    def _is_accelerate_prepared(self) -> bool:
        """accelerate then leaves this loader alone, and expects batches on the model's device."""
        self._collator.device = self._optimizer.params[0].device
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def __len__(self) -> int:
        return self._steps * self._iterations

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        steps = map(self._step_of, self._records_of_each_step())
        return self._optimizer.driver.batches(steps, self._iterations, len(self))

    def in_micro_batches_of(self, max_size: int) -> "PrivateLoader":
        split = copy.copy(self)
        split._iterations = max(math.ceil(self._largest_draw / max_size), 1)
        return split

    def _step_of(self, items: list[Any]) -> PendingStep:
        count, optimizer = self._iterations, self._optimizer
        ends = [math.ceil(len(items) * part / count) for part in range(count + 1)]
        parts = deque(items[start:end] for start, end in itertools.pairwise(ends))
        is_noised = optimizer.mechanism.noise_multiplier > 0
        return PendingStep(parts, count, optimizer.clipping, is_noised)

    def _records_of_each_step(self) -> Iterator[list[Any]]:
        chunks, original = _Chunks(self._draws), self._original
        fetched = iter(
            DataLoader(
                _PerRecordDataset(self.dataset, is_secret=self._optimizer.poisson_sampling),
                batch_sampler=chunks,
                collate_fn=ByValue,
                num_workers=original.num_workers,
                timeout=original.timeout,
                worker_init_fn=original.worker_init_fn,
                multiprocessing_context=original.multiprocessing_context,
                generator=original.generator,
                prefetch_factor=original.prefetch_factor,
            )
        )
        for _announcement in fetched:
            parts = itertools.islice(fetched, chunks.counts.popleft())
            yield [item for part in parts for item in part]


class BatchMemoryManager:
    """Gives a loader that hands each step out in batches of at most `max_physical_batch_size`."""

    def __init__(
        self, *, data_loader: DataLoader[Any], max_physical_batch_size: int, optimizer: Any
    ) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate and Lightning wrap it.
        if not isinstance(data_loader, PrivateLoader) or data_loader._optimizer is not optimizer:
            raise PrivacyError(
                "BatchMemoryManager needs the data loader and the optimizer that one call of "
                "make_private returned."
            )
        if max_physical_batch_size < 1:
            raise ValueError(
                f"max_physical_batch_size must be 1 or more, not {max_physical_batch_size}."
            )
        self._loader = data_loader.in_micro_batches_of(max_physical_batch_size)

    def __enter__(self) -> PrivateLoader:
        return self._loader

    def __exit__(self, *error: object) -> None:
        """There is nothing to undo: the original loader was never changed."""


class ByValue(list[Any]):
    """Carries records from a worker to the main process, with their tensors' values.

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
