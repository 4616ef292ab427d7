"""Applies the field `class_weights` to a script's classifier.

A private run takes the weights from the field or from its census, and never from the exact counts.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truetune.backend.architectures import unwrapped
from truetune.backend.precision import at_least_fp32
from truetune.compat.trainer.data import DataBuilder
from truetune.compat.trainer.labels import Labels
from truetune.errors import InputError
from truetune.models.objectives.user_loss import UserLoss, target_counts, without_cache
from truetune.privacy.census import Census
from truetune.tasks.base import Task
from truetune.tasks.class_names import listed_names
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.per_record_collator import CollatorSource
from truetune.training.batching.user_level import UserLevelSource
from truetune.training.checkpoint.resume import ResumePoint
from truetune.training.private.census import census_of_labels
from truetune.training.run import ModelBundle, Row
from truetune.training.setup import class_weights


class Weighted(NamedTuple):
    """What a run is built from, once any class weights are applied."""

    bundle: ModelBundle
    census: Census | None
    notes: tuple[str, ...] = ()  # for the statement
    rows: tuple[Row, ...] = ()  # for the summary


def weighted(
    bundle: ModelBundle,
    loader: MicroBatchLoader,
    data: DataBuilder,
    labels: Labels | None,
    start: ResumePoint,
    census: Census | None,
) -> Weighted:
    """A collective. `census` is the one of these records' labels, if it has been taken."""
    settings, is_private = data.settings, data.settings.privacy.enabled
    if settings.recipe.class_weights is None:
        return Weighted(bundle, census)
    task, names = _task_and_classes(bundle, data)
    are_public = not (is_private and labels and labels.census)
    if (weights := settings.recipe.given_class_weights) is not None:
        _require_one_for_each(weights, names, are_public)
        note, how = class_weights.GIVEN_IN_PUBLIC, ""
    elif is_private:
        records = _labelled(loader, names)
        census = census or census_of_labels(records, settings, start, bundle.mesh.ranks)
        weights = class_weights.balanced_by_census(task, names, census, data.log)
        note, how = class_weights.BALANCED_BY_CENSUS, " (balanced by the census)"
    else:
        counts = Counter(name for _, own in _labelled(loader, names) for name in own)
        weights = class_weights.balanced_exactly(task, names, counts, len(loader))
        note, how = "", " (balanced)"
    assert isinstance(bundle.losses_of, UserLoss)
    losses_of = replace(bundle.losses_of, compute_loss=partial(_weighted_loss, task, weights))
    text = ", ".join(f"{name} {weight:.4g}" for name, weight in zip(names, weights, strict=True))
    notes = (note,) if is_private and are_public else ()
    rows = (("class weights", text + how),)
    return Weighted(replace(bundle, losses_of=losses_of), census, notes, rows)


def _task_and_classes(bundle: ModelBundle, data: DataBuilder) -> tuple[Task, Sequence[str]]:
    info, inner = bundle.task_info, unwrapped(bundle.model)
    if not data.has_stock_loss:
        raise InputError(
            "class_weights does not go with compute_loss, compute_loss_func or label smoothing. "
            "Give the weights to your own loss instead, as in cross_entropy(weight=...)."
        )
    is_known = info and not info.task.foreign_head(inner.config, type(inner).__name__)
    if not (info and is_known and info.task.weighs_classes and info.labels):
        raise InputError(
            "class_weights needs one of transformers' classifiers of texts, tokens or images, with "
            f"its processing_class. For this {type(inner).__name__}, remove it, or give the "
            "weights to a loss of your own in compute_loss_func."
        )
    return info.task, info.labels


def _require_one_for_each(weights: Sequence[float], names: Sequence[str], are_public: bool) -> None:
    if not are_public:
        raise InputError(
            "class_weights lists a weight for each class, but this run learns its classes from the "
            'census. Declare them as id2label in model_init_kwargs, or give "balanced".'
        )
    if len(weights) != len(names):
        raise InputError(
            f"class_weights needs {len(names):,} weights, not {len(weights):,}. Give one for each "
            f"class, in this order: {listed_names(names)}."
        )


def _labelled(
    loader: MicroBatchLoader, names: Sequence[str]
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Gives each record's user, or 0, and the name of each of its targets."""
    source, users = loader.source, None
    if isinstance(source, UserLevelSource):
        users = source.collated_users
        source = source.tokens
    assert isinstance(source, CollatorSource)
    for record in range(len(source.lengths)):
        if not isinstance(labels := source.labels_of([record]), Tensor):
            raise InputError(f"class_weights needs labels, and train_dataset[{record}] has none.")
        values = labels.flatten()
        ids = (values > 0.5).nonzero()[:, 0] if values.is_floating_point() else values
        own = tuple(names[index] for index in ids.tolist() if 0 <= index < len(names))
        yield (0 if users is None else int(users[record])), own


def _weighted_loss(
    task: Task, weights: Sequence[float], model: nn.Module, inputs: dict[str, Any], **_: Any
) -> Tensor:
    """The weighted sum over the number of targets, which no size of micro-batch changes."""
    if (counts := target_counts(inputs, shifts_labels=False)) is None:
        raise InputError(f"class_weights needs labels, and a batch has only {', '.join(inputs)}.")
    labels = inputs.pop("labels")
    logits = at_least_fp32(model(**without_cache(model, inputs))[0])
    if logits.ndim == 2 and not labels.is_floating_point():
        labels = labels.flatten()  # transformers also takes each class in a list of its own.
    by_class = torch.tensor(weights, dtype=logits.dtype, device=logits.device)
    losses = task.weighted_losses(logits, labels, by_class)
    return (losses * counts).sum() / counts.sum().clamp(min=1)
