"""From tokenised records to the micro-batches of a run, by record or by user."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import nn

from truetune.backend.architectures import unwrapped
from truetune.data.tokenization.token_store import TokenStore
from truetune.errors import InputError
from truetune.models.padding import ONE_LENGTH, depends_on_padding
from truetune.settings.train import RunSettings
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.per_record_collator import PerRecordCollatorSource
from truetune.training.batching.source import TokenDataset
from truetune.training.batching.user_level import UserLevelSource, require_padding_for_users
from truetune.training.run import ModelBundle
from truetune.training.setup import defaults
from truetune.training.terminal import Log


def loader_of(
    items: TokenStore, bundle: ModelBundle, settings: RunSettings, log: Log
) -> MicroBatchLoader:
    """A collective."""
    assert bundle.task_info
    source, ranks = tokens_for(items, bundle), bundle.mesh.ranks
    probed = bundle.model, bundle.tokenizer, bundle.task_info.task, ranks.device
    feels = not ranks.is_simulated and depends_on_padding(*probed)
    if same_length := bool(ranks.all_reduce_max(feels)):
        log(ONE_LENGTH)
    limit = defaults.micro_batch_limit(settings.steps, bundle.mesh)
    if settings.privacy.enabled and not settings.protects_users and len(repeats := items.repeats):
        log(
            f"{repeats.sum():,} records are copies of others, up to {repeats.max():,} of one. "
            "Epsilon covers one copy, so a text that is repeated is protected less."
        )
    return MicroBatchLoader(
        source, limit, same_length, bundle.mesh, bundle.task_info.task.has_decoder
    )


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
    most = settings.units.max_records_per_user
    limit = (
        loader.limit
        if loader.limit.tokens
        else replace(loader.limit, examples=max(loader.limit.examples // most, 1))
    )
    users = replace(
        loader, source=UserLevelSource(loader.source, most, collated_users), limit=limit
    )
    if loader.same_length:
        require_padding_for_users(users)
    log(f"{len(users):,} users, whom batches count. A step takes up to {most} records of each.")
    return users


def tokens_for(items: TokenStore, bundle: ModelBundle) -> TokenDataset:
    assert bundle.task_info
    tokenizer = bundle.tokenizer
    _require_embeddings(max(tokenizer.pad_token_id, items.highest_token), bundle.model)
    task = bundle.task_info.task
    dummy = task.dummy_example(2 * tokenizer("one two three")["input_ids"][-4:])
    return TokenDataset(items, task, tokenizer.pad_token_id, dummy)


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
