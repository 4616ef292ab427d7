"""From tokenised records to the micro-batches of a run, by record or by user."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import nn

from truetune.data.store import Items
from truetune.data.tokens import made_up_item
from truetune.errors import InputError
from truetune.models.losses import unwrapped
from truetune.models.padding import ONE_LENGTH, depends_on_padding
from truetune.settings.train import RunSettings
from truetune.training import defaults
from truetune.training.collated import CollatedAlone
from truetune.training.feed import Feed, Tokens
from truetune.training.people import People, require_padding_for_users
from truetune.training.run import Subject
from truetune.training.terminal import Say


def feed_of(items: Items, subject: Subject, settings: RunSettings, say: Say) -> Feed:
    """A collective."""
    assert subject.usage
    source, ranks = tokens_for(items, subject), subject.layout.ranks
    probed = subject.model, subject.tokenizer, subject.usage.task, ranks.device
    feels = not ranks.are_imagined and depends_on_padding(*probed)
    if same_length := bool(ranks.most(feels)):
        say(ONE_LENGTH)
    room = defaults.room(settings.steps, subject.layout)
    if settings.privacy.enabled and not settings.protects_users and len(repeats := items.repeats):
        say(
            f"{repeats.sum():,} records are copies of others, up to {repeats.max():,} of one. "
            "Epsilon covers one copy, so a text that is repeated is protected less."
        )
    return Feed(source, room, same_length, subject.layout, subject.usage.task == "seq2seq")


def by_unit(
    feed: Feed, settings: RunSettings, say: Say, collated_users: NDArray[np.uint64] | None = None
) -> Feed:
    """`collated_users` gives each record's user, for records that a script's collator reads."""
    if not settings.protects_users:
        return feed
    assert isinstance(feed.source, Tokens | CollatedAlone)
    most = settings.units.max_records_per_user
    room = (
        feed.room
        if feed.room.tokens
        else replace(feed.room, examples=max(feed.room.examples // most, 1))
    )
    users = replace(feed, source=People(feed.source, most, collated_users), room=room)
    if feed.same_length:
        require_padding_for_users(users)
    say(f"{len(users):,} users, whom batches count. A step takes up to {most} records of each.")
    return users


def tokens_for(items: Items, subject: Subject) -> Tokens:
    assert subject.usage
    tokenizer = subject.tokenizer
    _require_embeddings(max(tokenizer.pad_token_id, items.highest_token), subject.model)
    return Tokens(items, tokenizer.pad_token_id, made_up_item(tokenizer, subject.usage.task))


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
