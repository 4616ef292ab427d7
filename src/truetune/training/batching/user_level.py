"""With user-level privacy a user is one example, whose gradient is the mean of a few records'."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from truetune.backend.batch import Batch, LossesOf
from truetune.data.batching.collate import Padding, form_of
from truetune.errors import PrivacyError
from truetune.models.objectives.user_loss import UserLoss
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.per_record_collator import PerRecordCollatorSource
from truetune.training.batching.source import MicroBatch, ProbeBatch, TokenDataset, joined_batches


@dataclass(frozen=True, eq=False)
class UserLevelSource:
    """A source whose "records" are users. Its tensors are [users, records of each, ...].

    Users are in the order of their ids, each of which follows from that user's name alone.
    """

    tokens: TokenDataset | PerRecordCollatorSource
    most_records: int  # of one user in a step
    collated_users: NDArray[np.uint64] | None = None  # each record's id; our own tokens hold theirs

    @property
    def has_public_dummy(self) -> bool:
        return self.tokens.has_public_dummy

    @property
    def _users(self) -> NDArray[np.uint64]:
        if isinstance(self.tokens, TokenDataset):
            return self.tokens.items.users
        assert self.collated_users is not None
        return self.collated_users

    @cached_property
    def _records(self) -> list[NDArray[np.int64]]:
        users = self._users
        order = users.argsort(kind="stable")
        return np.split(order, np.flatnonzero(users[order][1:] != users[order][:-1]) + 1)

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """Returns the most tokens that each user can bring to a step."""
        each = self.tokens.lengths
        return np.stack([each[own].max(0) * self._count(own) for own in self._records])

    @property
    def fingerprint(self) -> str:
        records = self.tokens.fingerprint
        if self.collated_users is not None:
            records += hashlib.sha256(self.collated_users.tobytes()).hexdigest()[:16]
        return f"{records}, as users with up to {self.most_records} records"

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        if not records:
            dummy = next(self.tokens.batches([], same_length, seed))
            yield _of_users(dummy, [])
        groups: dict[Hashable, list[MicroBatch]] = defaultdict(list)
        for user in records:
            own, *others = self.tokens.batches(self._chosen(user, seed), same_length, seed)
            if others:
                raise PrivacyError(
                    f"Records {own.records[0]} and {others[0].records[0]} have one user, so they "
                    "must share a batch, but their shapes differ and they cannot be padded. Make "
                    "data_collator give every record the same shape."
                )
            alone = _of_users(own, [user])
            padding = {} if same_length else self.padding(alone.tensors)
            groups[form_of(alone.tensors, padding)].append(alone)
        for group in groups.values():
            yield joined_batches(group, self.padding(group[0].tensors))

    def probe_batch(self, records: Sequence[int]) -> ProbeBatch:
        """Each holds one of the records' probe examples, and the first of those beside it."""
        few = self.tokens.probe_batch([int(self._records[user][0]) for user in records])
        count = min(2, self.most_records)

        def collate(users: Sequence[int]) -> MicroBatch:
            flat = few.collate([record for user in users for record in (user, 0)[:count]])
            return _of_users(flat, users)

        return ProbeBatch(collate, few.shapes)

    def padding(self, batch: Batch) -> Padding:
        return self.tokens.padding({name: each[0] for name, each in batch.items()})

    def records_of(self, users: Sequence[int]) -> list[int]:
        return [record for user in users for record in self._records[user].tolist()]

    def _count(self, records: NDArray[np.int64]) -> int:
        return min(len(records), self.most_records)

    def _chosen(self, user: int, seed: int) -> list[int]:
        """Draws the user's records for a step. The draw depends on no other user."""
        own = self._records[user]
        draw = np.random.default_rng([seed, int(self._users[own[0]])])
        return draw.choice(own, self._count(own), replace=False).tolist()


def _of_users(flat: MicroBatch, users: Sequence[int]) -> MicroBatch:
    """`flat` holds equally many records of each user in turn. With no users, it is a dummy."""
    count = len(users) or 1
    tensors = {name: each.unflatten(0, (count, -1)) for name, each in flat.tensors.items()}
    return MicroBatch(tensors, torch.full((count,), int(bool(users))), users)


@dataclass(frozen=True, eq=False)
class UserMeanLoss:
    """Gives each user of a `UserLevelSource` batch the mean loss of their records."""

    losses_of: LossesOf

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        users, records = next(iter(batch.values())).shape[:2]
        if isinstance(self.losses_of, UserLoss):
            # A script's loss could weight a user's records in any way, so it sees one of each.
            parts = (
                {name: each[:, record].contiguous() for name, each in batch.items()}
                for record in range(records)
            )
            return torch.stack([self.losses_of(model, part) for part in parts], 1).mean(1)
        losses = self.losses_of(model, {name: each.flatten(0, 1) for name, each in batch.items()})
        return losses.view(users, records).mean(1)


def require_padding_for_users(loader: MicroBatchLoader) -> None:
    """Refuses users for a model that must not be padded, unless a collator gives one length."""
    source = loader.source
    if isinstance(source, UserLevelSource) and isinstance(source.tokens, TokenDataset):
        raise PrivacyError(
            "This model's answers may change with padding, and a user's records must share a "
            "batch. Choose another model, or keep one record a user and leave out --user_column."
        )
