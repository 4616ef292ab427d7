"""Read a model that training wrote, adapters included, or any that transformers loads."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import PreTrainedTokenizerBase

from truetune.errors import InputError
from truetune.models.export import Usage, read_usage
from truetune.models.load import (
    is_adapter_folder,
    load_config,
    load_model,
    load_tokenizer,
    position_limit,
    refusing,
)
from truetune.models.quantised import round_as_quantised
from truetune.models.setup import fit_to_tokenizer
from truetune.models.tasks import saved_task
from truetune.privacy.release import recover


@dataclass(frozen=True)
class Saved:
    model: Any
    tokenizer: PreTrainedTokenizerBase
    usage: Usage

    @classmethod
    def read(cls, name: str, device: torch.device | None = None) -> "Saved":
        """Adapters that were trained on 4-bit weights get those weights' values, in fp32."""
        recover(Path(name))
        base = _base_of(name) if is_adapter_folder(name) else name
        config, usage = load_config(base), read_usage(Path(name))
        task = usage.task if usage else saved_task(config)
        if task is None:
            raise InputError(f"{name} neither writes text nor classifies it. Train it first.")
        if usage is None and base != name and task != "classification":
            _refuse_unknown_classes(name)
        has_tokenizer = (Path(name) / "tokenizer_config.json").is_file()
        tokenizer = load_tokenizer(name if has_tokenizer else base)
        loaded = load_model(base, config, task, usage.labels if usage else None)
        if loaded.new_weights and base == name:  # adapters bring their own head
            raise InputError(
                f"{name} has no weights for {loaded.new_weights[0]}, so its outputs would be "
                "random. Train it first, or restore its files."
            )
        model: Any = loaded.model
        fit_to_tokenizer(model, tokenizer, task)
        limit = position_limit(model, config) or sys.maxsize
        usage = usage or Usage(task, "text", min(limit, tokenizer.model_max_length))
        if base != name:
            with refusing(f"The adapters in {name}"):
                model = peft.PeftModel.from_pretrained(model, name, is_trainable=True)
            if usage.base_in_4bit:
                round_as_quantised(model)
        return cls(model.to(device).eval(), tokenizer, usage)


def _refuse_unknown_classes(adapters: str) -> None:
    if peft.PeftConfig.from_pretrained(adapters).task_type == peft.TaskType.SEQ_CLS:
        raise InputError(
            f"The adapters in {adapters} classify, but do not name their classes. Merge them into "
            "their base model with peft, and give the result."
        )


def _base_of(adapters: str) -> str:
    with refusing(f"The adapters in {adapters}"):
        return str(peft.PeftConfig.from_pretrained(adapters).base_model_name_or_path)
