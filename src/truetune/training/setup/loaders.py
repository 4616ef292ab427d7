"""From tokenised records to the micro-batches of a run, by record or by user."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import nn

from truetune.backend.architectures import unwrapped
from truetune.backend.batch import Batch
from truetune.data.batching.collate import Padding
from truetune.data.tokenization.token_store import TokenStore
from truetune.errors import InputError
from truetune.models.padding import ONE_LENGTH, depends_on_padding
from truetune.settings.train import RunSettings
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.per_record_collator import PerRecordCollatorSource
from truetune.training.batching.source import MicroBatch, ProbeBatch, TokenDataset
from truetune.training.batching.user_level import UserLevelSource, require_padding_for_users
from truetune.training.run import ModelBundle
from truetune.training.setup import defaults
from truetune.training.terminal import Log

_ANY_TOKEN = 3


def loader_of(
    items: TokenStore, bundle: ModelBundle, settings: RunSettings, log: Log
) -> MicroBatchLoader:
    """A collective."""
    source, ranks = tokens_for(items, bundle), bundle.mesh.ranks
    probed = bundle.model, bundle.tokenizer, source.task, ranks.device
    padding_matters = not ranks.is_simulated and depends_on_padding(*probed)
    if same_length := bool(ranks.all_reduce_max(padding_matters)):
        log(ONE_LENGTH)
    limit = defaults.micro_batch_limit(settings.steps, bundle.mesh)
    if settings.privacy.enabled and not settings.protects_users and len(repeats := items.repeats):
        log(
            f"{repeats.sum():,} records are copies of others, up to {repeats.max():,} of one. "
            "Epsilon covers one copy, so a text that is repeated is protected less."
        )
    return MicroBatchLoader(source, limit, same_length, bundle.mesh, source.task.has_decoder)


def by_unit(
    loader: MicroBatchLoader,
    settings: RunSettings,
    log: Log,
    collated_users: NDArray[np.uint64] | None = None,
) -> MicroBatchLoader:
    """`collated_users` gives each record's user, for records that a script's collator reads."""
    if not settings.protects_users:
        return loader
    assert isinstance(loader.source, TokenDataset | PerRecordCollatorSource)
    most, limit = settings.units.max_records_per_user, loader.limit
    if not limit.tokens:
        limit = replace(limit, examples=max(limit.examples // most, 1))
    source = UserLevelSource(loader.source, most, collated_users)
    users = replace(loader, source=source, limit=limit)
    if loader.same_length:
        require_padding_for_users(users)
    log(f"{len(users):,} users, whom batches count. A step takes up to {most} records of each.")
    return users


def tokens_for(items: TokenStore, bundle: ModelBundle) -> TokenDataset:
    assert bundle.task_info
    tokenizer, task, ids = bundle.tokenizer, bundle.task_info.task, [_ANY_TOKEN]
    if not task.reads_images:
        _require_embeddings(max(tokenizer.pad_token_id, items.highest_token), bundle.model)
        ids = 2 * tokenizer("one two three")["input_ids"][-4:]
    dummy = task.dummy_example(ids, len(bundle.task_info.labels or ()))
    return TokenDataset(items, task, tokenizer, dummy)


def _require_embeddings(highest: int, model: nn.Module) -> None:
    inner = unwrapped(model)
    try:
        rows = len(inner.get_input_embeddings().weight)
    except NotImplementedError:  # A model's own class need not say which layer that is.
        return
    if highest >= rows:
        raise InputError(
            f"The tokenizer of {inner.name_or_path} gives token {highest}, but the model has only "
            f"{rows} embeddings. Save the model with its own tokenizer, or resize its embeddings."
        )


def untokenised_loader(count: int, bundle: ModelBundle, settings: RunSettings) -> MicroBatchLoader:
    """Gives `truetune plan` records of the greatest length, if the model has no tokenizer."""
    assert bundle.task_info
    if settings.protects_users or settings.checkpoints.resume_from_checkpoint:
        raise InputError(
            f"To plan with --user_column or from a checkpoint, {settings.model.model_name_or_path} "
            "needs its tokenizer. Save that beside the config."
        )
    task, length = bundle.task_info.task, bundle.task_info.max_length
    classes = len(bundle.task_info.labels or ())
    longest, dummy = (task.dummy_example([_ANY_TOKEN] * each, classes) for each in (length, 2))
    source = _Untokenised(TokenDataset(TokenStore.of([longest]), task, None, dummy), count)
    limit = defaults.micro_batch_limit(settings.steps, bundle.mesh)
    return MicroBatchLoader(source, limit, False, bundle.mesh, task.has_decoder)


@dataclass(frozen=True)
class _Untokenised:
    """Stands for `count` records, as copies of the one that `one` holds."""

    one: TokenDataset
    count: int
    fingerprint = "unknown"
    has_public_dummy = True

    @property
    def lengths(self) -> NDArray[np.int32]:
        return np.broadcast_to(self.one.lengths, (self.count, 2))

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        yield replace(self.one.batch_of([0] * len(records)), records=records)

    def probe_batch(self, records: Sequence[int]) -> ProbeBatch:
        return self.one.probe_batch([0] * len(records))

    def padding(self, batch: Batch) -> Padding:
        return self.one.padding(batch)
