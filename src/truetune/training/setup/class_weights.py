"""Turns --class_weights into one weight for each class.

A private run takes them from the flag or from its census, and never from the exact counts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from truetune.errors import InputError
from truetune.privacy.census import Census
from truetune.settings.train import RunSettings
from truetune.tasks.base import Task
from truetune.tasks.class_names import listed_names
from truetune.training.checkpoint.resume import CLASS_WEIGHTS, ResumePoint
from truetune.training.terminal import Log

S = TypeVar("S", bound=RunSettings)

GIVEN_IN_PUBLIC = "The class weights were given, and are treated as public."
BALANCED_BY_CENSUS = (
    "The class weights come from the census. The names of the classes were declared, and are "
    "treated as public."
)


def with_class_weights(settings: S, task: Task, start: ResumePoint) -> S:
    """Gives a resumed run the flag that it began with. The same records give the same weights."""
    asked = settings.recipe.weighting
    if asked and not task.weighs_classes:
        raise InputError(f"--class_weights needs classes, and {task.title} has none. Remove it.")
    if start.meta is None:
        return settings
    earlier = start.meta.must_match.get(CLASS_WEIGHTS)
    if asked not in (None, earlier):
        raise InputError(
            f"{start.checkpoint} cannot be resumed with other --class_weights: it had "
            f"{earlier or 'none'}, and this run has {asked}. Leave it out, or start a new run."
        )
    words = tuple(earlier.split()) if earlier else None
    return replace(settings, recipe=replace(settings.recipe, class_weights=words))


def given_weights(
    settings: RunSettings, labels: Sequence[str], are_public: bool
) -> tuple[float, ...] | None:
    """The flag's numbers. Whoever types them cannot know which classes a census will keep."""
    if (weights := settings.recipe.given_class_weights) is None:
        return None
    if settings.privacy.enabled and not are_public:
        raise InputError(
            "--class_weights lists a weight for each class, but a private run learns its classes "
            "from the census. Declare them in that order with --labels, or give `balanced`."
        )
    if len(weights) != len(labels):
        raise InputError(
            f"--class_weights needs {len(labels):,} weights, not {len(weights):,}. Give one for "
            f"each class, in this order: {listed_names(labels)}."
        )
    return weights


def balanced_by_census(
    task: Task, labels: Sequence[str], census: Census, log: Log
) -> tuple[float, ...]:
    """A class that the census did not release is taken to be as common as its threshold."""
    assert census.histogram is not None
    floor = max(census.threshold or 1, 1)
    if rare := [label for label in labels if label not in census.histogram]:
        log(
            f"The census found too few of {listed_names(rare)} to count, so each is weighted as if "
            f"{floor:,.0f} held it. If that leaves the others too light, list the weights instead."
        )
    counts = [max(census.histogram.get(label, 0), floor) for label in labels]
    return task.balanced_weights(counts, census.count, floor)


def balanced_exactly(
    task: Task, labels: Sequence[str], counts: Mapping[str, int], records: int
) -> tuple[float, ...]:
    """For an ordinary run. No loss reads the weight of a class that no record has, which is 1."""
    found = [label for label in labels if counts.get(label)]
    weights = task.balanced_weights([counts[label] for label in found], records, 1)
    by_label = dict(zip(found, weights, strict=True))
    return tuple(by_label.get(label, 1.0) for label in labels)
