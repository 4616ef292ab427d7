"""Finds the tasks, and tells which one a model and a file of records make together."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from transformers import PreTrainedConfig

from truetune import tasks
from truetune.backend.architectures import other_task
from truetune.data.reading.columns import LABEL_KINDS, PREFERENCE_KINDS, Columns, Kind
from truetune.errors import InputError
from truetune.settings.data import ReadSettings
from truetune.tasks.base import Task


@cache
def all_tasks() -> dict[str, Task]:
    """Every module of this package that defines `TASK`, in the order of the modules' names."""
    found: dict[str, Task] = {}
    for module in sorted(each.name for each in pkgutil.iter_modules(tasks.__path__)):
        if task := getattr(import_module(f"{tasks.__name__}.{module}"), "TASK", None):
            if task.name in found:
                raise ValueError(f"two tasks are named {task.name}")
            found[task.name] = task
    return found


def task_named(name: str) -> Task:
    if name not in all_tasks():
        raise ValueError(f"unknown task {name}")
    return all_tasks()[name]


def asked_task(name: str) -> Task:
    if name not in all_tasks():
        raise InputError(f'--task cannot be "{name}". Choose from: {", ".join(all_tasks())}.')
    return all_tasks()[name]


def implied_label_kind(config: PreTrainedConfig, trained_for: Task | None) -> Kind | None:
    """How labelled records are read for a model, if it says: by its last task, or its only one."""
    suited = [task for task in all_tasks().values() if task.suits(config)]
    task = trained_for or (suited[0] if len(suited) == 1 and suited[0].reads_images else None)
    return task.label_kind if task and task.label_kind != "labelled" else None


def named_columns(flags: ReadSettings, kind: Kind | None) -> Columns:
    """The columns that the flags name, for the kind of records that a task or a model asks for."""
    return Columns(
        flags.prompt_column,
        flags.target_column,
        flags.text_column,
        flags.label_column,
        known_task_columns=tuple(task.columns for task in all_tasks().values() if task.columns),
        label_kind=kind if kind in LABEL_KINDS else None,
        label_columns=flags.label_columns or (),
        chosen_column=flags.chosen_column or ("chosen" if kind in PREFERENCE_KINDS else None),
        rejected_column=flags.rejected_column,
    )


def tasks_that_read(kind: Kind) -> list[Task]:
    return [task for task in all_tasks().values() if kind in task.kinds]


def task_of(config: PreTrainedConfig, kind: Kind, model: str, asked: Task | None = None) -> Task:
    """The first task that reads this kind of records and that the model suits, or a refusal."""
    candidates = tasks_that_read(kind)
    if asked is not None:
        if asked.suits(config):
            return asked
        if asked.is_causal and candidates == [asked]:  # The command may have chosen it.
            raise InputError(asked.refusal(config, model, kind))
        raise InputError(
            f"--task {asked.name} does not suit {model} ({config.model_type}). Choose another "
            "model, or another task."
        )
    for task in candidates:
        if task.suits(config):
            return task
    raise InputError(candidates[0].refusal(config, model, kind))


def saved_task(config: PreTrainedConfig) -> Task | None:
    """The task that a saved model was built for. One that its head names is preferred."""
    candidates = [task for task in all_tasks().values() if task.is_saved_in(config)]
    return min(candidates, key=lambda task: task.title != other_task(config), default=None)


def stock_task(model: Any) -> Task | None:
    """The task of a model whose class is the one that transformers builds for it."""
    return next((task for task in all_tasks().values() if task.is_done_by(model)), None)
