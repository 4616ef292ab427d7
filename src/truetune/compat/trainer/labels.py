"""Finds the classes of a classifier that Trainer loads by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from truetune.compat.trainer.arguments import field_of
from truetune.compat.trainer.dataset_view import DatasetView
from truetune.data.example import IGNORE_INDEX
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError, PrivacyError
from truetune.privacy.census import Census
from truetune.settings.train import RunSettings
from truetune.tasks.registry import saved_task
from truetune.training.checkpoint.resume import ResumePoint, with_resume
from truetune.training.private.census import census_of_labels, kept_labels
from truetune.training.terminal import Log

_DECLARE = 'declare them: model_init_kwargs={"id2label": {0: "first", 1: "second"}}'


@dataclass(frozen=True)
class Labels:
    """A ClassLabel may have been made from the records, so a private run takes a census of it."""

    names: Sequence[str] | None  # None keeps the model's own.
    column: str
    are_from_the_data: bool = False
    census: Census | None = None
    counted: Any = None  # The census was taken of this data set.

    def applied(self, dataset: Any, is_for_training: bool) -> Any:
        """Gives the data set the model's class ids. A class that the census left out gets -100.

        Training leaves such records out, which is the same as counting them as zero.
        """
        theirs = _class_names(dataset, self.column)
        if self.census is None or self.names is None or not theirs or theirs == list(self.names):
            return dataset
        ours: dict[str | None, int] = {name: index for index, name in enumerate(self.names)}
        ids = np.array([ours.get(name, IGNORE_INDEX) for name in _labels_in(dataset, self.column)])
        relabelled = dataset.remove_columns(self.column).add_column(self.column, ids)
        if dataset.format["type"] == "custom":
            relabelled = relabelled.with_transform(dataset.format["format_kwargs"]["transform"])
        else:
            options = dict(dataset.format)
            relabelled = relabelled.with_format(**options.pop("format_kwargs") | options)
        if not is_for_training:
            return relabelled
        return relabelled.select(np.flatnonzero(ids != IGNORE_INDEX), keep_in_memory=True)

    def require_released(self, start: ResumePoint) -> None:
        """Refuses a private run whose head was not built from its own census."""
        if self.are_from_the_data and self.census is None and not start.began_in_format_1:
            raise PrivacyError(
                "The classes were read from the data when the Trainer was made, with no census. "
                f"Make it with its privacy fields and its train_dataset, or {_DECLARE}."
            )
        stored = start.census.histogram if start.census else None
        if self.census and stored is not None and set(stored) != set(self.census.histogram or ()):
            raise InputError(
                "The checkpoint's census kept other classes than this Trainer's. Give "
                "resume_from_checkpoint in args, so that the Trainer is made with those."
            )


def labels_for(
    trainer: Any,
    config: PreTrainedConfig,
    column: str,
    settings: RunSettings,
    ranks: Ranks,
    log: Log,
) -> Labels:
    """A collective."""
    loading = field_of(trainer.args, "model_init_kwargs") or {}
    if declared := loading.get("id2label"):
        names = [str(declared[key]) for key in sorted(declared, key=int)]
        if loading.get("num_labels", len(names)) != len(names):
            raise InputError("model_init_kwargs: num_labels and id2label differ. Give one.")
        return Labels(names, column)
    if count := loading.get("num_labels"):
        return Labels([f"LABEL_{index}" for index in range(count)], column)
    dataset = trainer.train_dataset
    found = _class_names(trainer.eval_dataset if dataset is None else dataset, column)
    task = saved_task(config)
    if not found and not (task and task.pools):
        raise InputError(
            f'How many classes are there in "{column}"? Make it a datasets.ClassLabel, or give '
            'model_init_kwargs={"num_labels": N}.'
        )
    if not found or not settings.privacy.enabled or dataset is None:
        return Labels(found, column, are_from_the_data=bool(found))
    start = ResumePoint.find(with_resume(settings, trainer.args.resume_from_checkpoint))
    if start.began_in_format_1:
        return Labels(found, column, are_from_the_data=True)
    users = [0] * len(dataset)
    if (user_column := settings.units.user_column) is not None:
        users = DatasetView(dataset, "train_dataset").users(user_column).tolist()
    records = zip(users, _labels_in(dataset, column), strict=True)
    labelled = ((user, (label,)) for user, label in records if label is not None)
    census = census_of_labels(labelled, settings, start, ranks)
    kept = kept_labels(census, found, "train_dataset", _DECLARE, log)
    if kept != found:
        log("The class ids are now those of model.config.id2label, also in compute_metrics.")
    return Labels(kept, column, True, census, dataset)


def _class_names(dataset: Any, column: str) -> list[str] | None:
    return getattr(getattr(dataset, "features", {}).get(column), "names", None)


def _labels_in(dataset: Any, column: str) -> list[str | None]:
    names = dict(enumerate(_class_names(dataset, column) or ()))
    return [names.get(index) for index in dataset.with_format(None)[column][:]]
