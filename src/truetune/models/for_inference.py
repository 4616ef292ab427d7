"""Loads a trained model, with any adapters, to generate, evaluate or merge it."""

import sys
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers

from truetune.backend.architectures import auto_map_of, other_task, unwrapped
from truetune.errors import InputError
from truetune.models.from_pretrained import (
    LoadResult,
    load_as,
    load_model,
    position_limit,
    refusing,
)
from truetune.models.half_weights import round_frozen_weights
from truetune.models.lazy_weights import materialize
from truetune.models.quantised import round_as_quantised
from truetune.models.save_pretrained import TaskInfo
from truetune.models.source import remote_class
from truetune.models.stored_model import StoredModel
from truetune.settings.groups import Precision
from truetune.tasks.base import Task
from truetune.tasks.registry import saved_task

_OTHER_PEFT_TASKS = {
    "QUESTION_ANS": "question answering",
    "FEATURE_EXTRACTION": "feature extraction",
}


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    tokenizer: Any  # or an `ImageEncoder`
    task_info: TaskInfo

    @classmethod
    def read(
        cls,
        name: str | StoredModel,
        device: torch.device | None = None,
        precision: Precision = "fp32",
    ) -> "LoadedModel":
        """Weights that are stored in 4 bits, or that adapters saw so, have those values in fp32.

        With another `precision`, the model must be run under autocast.
        """
        stored = StoredModel.read(name) if isinstance(name, str) else name
        task, task_info = task_of_stored(stored), stored.task_info
        tokenizer = stored.tokenizer(task)
        labels = task_info.labels if task_info else None
        state_dict = stored.lazy_state_dict() if stored.quant_type else None
        loaded = load_model(stored.base, stored.config, task, labels, state_dict=state_dict)
        task.fit_to_tokenizer(loaded.model, tokenizer)
        if task_info is None:
            limit = position_limit(loaded.model, stored.config) or sys.maxsize
            length = (
                tokenizer.patches if task.reads_images else min(limit, tokenizer.model_max_length)
            )
            task_info = TaskInfo(task, task.label_kind or "text", length)
        model = _with_adapters(loaded, stored, device)
        if precision != "fp32":
            round_frozen_weights(model.requires_grad_(False), precision)
        return cls(model.to(device).eval(), tokenizer, task_info)

    def require_generation(self) -> None:
        if not (model := unwrapped(self.model)).can_generate():
            raise InputError(
                f"{type(model).__name__} has no `generate`, so it cannot write text. Make it "
                "inherit from transformers.GenerationMixin."
            )


def adapters_of_any_task(stored: StoredModel) -> peft.PeftModel:
    """Loads adapters that describe their base model's head, as those of a `Trainer` run do."""
    assert stored.adapters
    architecture, config = stored.adapters.head.get("architecture"), stored.config
    own = {str(path).rpartition(".")[2]: auto for auto, path in auto_map_of(config).items()}
    if architecture in own and stored.base.trust_remote_code:
        with refusing(f"The code of {stored.base.name}"):
            model_class = remote_class(stored.base, config, own[architecture])
    elif (model_class := getattr(transformers, str(architecture), None)) is None:
        remedy = "Add --trust_remote_code" if architecture in own else "Merge them with peft"
        raise InputError(
            f"The adapters in {stored.name} belong to {architecture or 'a class'}, which truetune "
            f"cannot build. {remedy}."
        )
    state_dict = stored.lazy_state_dict() if stored.quant_type else None
    loaded = load_as(model_class, stored.base, config, True, state_dict=state_dict)
    return _with_adapters(loaded, stored)


def _with_adapters(
    loaded: LoadResult, stored: StoredModel, device: torch.device | None = None
) -> Any:
    stored.record_on(model := loaded.model)
    materialize(model)
    if stored.adapters is not None:
        model = stored.adapters.added_to(model, loaded.new_weights)
        if stored.adapters_saw_4_bits:
            round_as_quantised(model, device)
    elif loaded.new_weights:
        raise InputError(
            f"{stored.name} has no weights for {loaded.new_weights[0]}, so its outputs would be "
            "random. Train it first, or restore its files."
        )
    return model


def task_of_stored(stored: StoredModel) -> Task:
    name, task_info, adapters = stored.name, stored.task_info, stored.adapters
    peft_task = adapters.config.task_type if adapters else None
    other = _OTHER_PEFT_TASKS.get(peft_task or "")
    if adapters is None or adapters.head:  # Else the config tells only of the base model.
        other = other_task(stored.config)
    task = task_info.task if task_info else saved_task(stored.config)
    if other and (task is None or other != task.title):
        raise InputError(
            f"{name} is a model for {other}, with a head that this command cannot use. Train it "
            "first, or use it through truetune.Trainer or transformers.pipeline."
        )
    if peft_task in ("SEQ_CLS", "TOKEN_CLS") and (task is None or task.peft_type != peft_task):
        raise InputError(
            f"The adapters in {name} classify, but do not name their classes. Merge them into "
            "their base model with peft, and give the result."
        )
    if task is None:
        kind = next(iter(stored.config.architectures or ()), stored.config.model_type)
        raise InputError(f"{name} ({kind}) neither writes text nor classifies it. Train it first.")
    return task
