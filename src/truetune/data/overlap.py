"""Finds a record, or a user, that the held-out and the training records share."""

import hashlib
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from truetune.data.reading.examples import Example
from truetune.data.reading.records import BadRecordError

Place = TypeVar("Place")


def first_shared(
    held_out: Iterable[tuple[Place, Any]],
    train: Iterable[tuple[Place, Any]],
    keys: Collection[tuple[str, Callable[[Any], Hashable]]],
) -> tuple[Place, str, Place] | None:
    """The places of the first two records that agree in a key, with that key's name between them.

    Each side is read once, and only the held-out records' keys are kept.
    """
    seen: dict[Hashable, Place] = {}
    for place, record in held_out:
        for _, key in keys:
            seen.setdefault((key, key(record)), place)
    for place, record in train:
        for name, key in keys:
            if (found := (key, key(record))) in seen:
                return seen[found], name, place
    return None


def overlap(
    held_out: Iterable[Example], train: Iterable[Example], has_labels: bool, has_users: bool
) -> str | None:
    """The first pair of examples that are one record or one user's, in words."""
    keys: dict[str, Callable[[Example], Hashable]] = {}
    keys["has the same content as"] = lambda example: _content_digest(example, has_labels)
    if has_users:
        keys["has the same user as"] = lambda example: example.user
    pair = first_shared(
        ((e.place, e) for e in held_out), ((e.place, e) for e in train), keys.items()
    )
    return " ".join(pair) if pair else None


def _content_digest(example: Example, has_label: bool) -> bytes:
    """A copy of a record may differ in its label, its system turn, its case or its spacing."""
    if example.image:
        with suppress(BadRecordError):  # A file that cannot be read is named later.
            return hashlib.blake2b(example.image.read(), digest_size=16).digest()
    # A pair of answers is the same record whichever of them is chosen.
    texts = sorted(_content(each, has_label) for each in (example, example.rejected) if each)
    return hashlib.blake2b("".join(texts).encode(), digest_size=16).digest()


def _content(example: Example, has_label: bool) -> str:
    parts = [example.prompt, "" if has_label else example.target]
    for turn in example.turns:
        if turn.role != "system":
            parts += [turn.content, *map(str, turn.calls)]
    return "".join(unicodedata.normalize("NFKC", "".join(parts)).casefold().split())
