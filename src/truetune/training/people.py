"""Privacy by person: a user is one example, whose gradient is the mean of a few records'."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from truetune.errors import PrivacyError
from truetune.gradients.passes import Batch, LossesOf
from truetune.training.feed import Feed, MicroBatch, Specimens, Tokens


@dataclass(frozen=True)
class People:
    """A source whose "records" are users. Its tensors are [users, records of each, ...]."""

    tokens: Tokens
    most_records: int  # of one user in a step
    makes_up_its_filler = True

    @cached_property
    def _records(self) -> list[NDArray[np.int64]]:
        users = self.tokens.items.users
        order = users.argsort(kind="stable")
        return np.split(order, np.flatnonzero(users[order][1:] != users[order][:-1]) + 1)

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """The most tokens that each user can bring to a step."""
        each = self.tokens.lengths
        return np.stack([each[own].max(0) * self._count(own) for own in self._records])

    @property
    def fingerprint(self) -> str:
        return f"{self.tokens.fingerprint}, as users with up to {self.most_records} records"

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        if not records:
            yield self._batch_of([], [[]])
        by_count = sorted(records, key=lambda user: self._count(self._records[user]))
        for _, group in groupby(by_count, lambda user: self._count(self._records[user])):
            users = list(group)
            yield self._batch_of(users, [self._chosen(user, seed) for user in users])

    def specimens(self, records: Sequence[int]) -> Specimens:
        count = min(2, self.most_records)
        chosen = [np.resize(self._records[user], count).tolist() for user in records]
        shapes = [tuple(self.tokens.lengths[own].max(0).tolist()) for own in chosen]
        return Specimens(lambda few: self._batch_of(few, [chosen[k] for k in few]), shapes)

    def _count(self, records: NDArray[np.int64]) -> int:
        return min(len(records), self.most_records)

    def _chosen(self, user: int, seed: int) -> list[int]:
        """Drawn anew each step. No other user, and not their number, has any say in it."""
        own = self._records[user]
        draw = np.random.default_rng([seed, int(self.tokens.items.users[own[0]])])
        return draw.choice(own, self._count(own), replace=False).tolist()

    def _batch_of(self, users: Sequence[int], records: list[list[int]]) -> MicroBatch:
        flat = self.tokens.batch_of([record for own in records for record in own])
        tensors = {
            name: each.unflatten(0, (len(records), -1)) for name, each in flat.tensors.items()
        }
        return MicroBatch(tensors, torch.ones(len(records), dtype=torch.long) * bool(users), users)


@dataclass(frozen=True, eq=False)
class ByPerson:
    """`losses_of` for the batches of `People`."""

    losses_of: LossesOf

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        losses = self.losses_of(model, {name: each.flatten(0, 1) for name, each in batch.items()})
        return losses.view(batch["input_ids"].shape[:2]).mean(1)


def require_padding_for_users(feed: Feed) -> None:
    """For a model that must not be padded."""
    if isinstance(feed.source, People):
        raise PrivacyError(
            "This model's answers may change with padding, and a user's records must share a "
            "batch. Choose another model, or keep one record a user and leave out --user_column."
        )
