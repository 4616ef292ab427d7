"""Scores tags by whole entities, with the rules of conlleval and of seqeval's default mode."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from truetune.tasks.class_scores import ClassScores, scores_of

Tags = Sequence[str | None]  # None for a word that got no prediction

_PREFIXED = re.compile(r"([BIESLU])(?:[-_](.*))?", re.DOTALL)


def has_prefix(tag: str) -> bool:
    return bool(_PREFIXED.fullmatch(tag))


def entities(tags: Tags) -> Iterator[tuple[str, int, int]]:
    """Yields each entity's type, start and end, in the schemes IOB1, IOB2, IOBES and BILOU.

    A tag with no prefix, such as NOUN, is an entity of one word.
    """
    current, start = None, 0  # the type of the entity that is open
    for place, tag in enumerate([*tags, None]):
        prefix, kind = _parts(tag)
        if current is not None and (prefix in "OBSU" or kind != current):
            yield current, start, place
            current = None
        if current is None and prefix != "O":
            current, start = kind, place
        if prefix in "ESLU":
            yield kind, start, place + 1
            current = None


def _parts(tag: str | None) -> tuple[str, str]:
    if tag is None or tag == "O":
        return "O", ""
    found = _PREFIXED.fullmatch(tag)
    return (found[1], found[2] or "") if found else ("S", tag)


def scores_by_type(truth: Iterable[Tags], predicted: Iterable[Tags]) -> ClassScores:
    """For each type of entity that occurs or is predicted. Bare B and I tags have the type _."""
    right, found, expected = Counter[str](), Counter[str](), Counter[str]()
    for true_tags, predicted_tags in zip(truth, predicted, strict=True):
        theirs, ours = set(entities(true_tags)), set(entities(predicted_tags))
        for counts, each in ((right, theirs & ours), (found, ours), (expected, theirs)):
            counts.update(kind or "_" for kind, _, _ in each)
    return scores_of((k, right[k], found[k], expected[k]) for k in sorted(found | expected))


def entity_scores(truth: Iterable[Tags], predicted: Iterable[Tags]) -> dict[str, float]:
    """An entity is right only if its type and both its ends are. A share of nothing is 0."""
    right = expected = found = 0
    for true_tags, predicted_tags in zip(truth, predicted, strict=True):
        theirs, ours = set(entities(true_tags)), set(entities(predicted_tags))
        right += len(theirs & ours)
        expected, found = expected + len(theirs), found + len(ours)
    return {
        "f1": 2 * right / max(expected + found, 1),
        "precision": right / max(found, 1),
        "recall": right / max(expected, 1),
    }
