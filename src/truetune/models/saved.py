"""Read a model that training wrote, adapters included, or any that transformers loads."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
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


@dataclass(frozen=True)
class Saved:
    model: Any
    tokenizer: PreTrainedTokenizerBase
    usage: Usage

    @classmethod
    def read(cls, name: str) -> "Saved":
        """Adapters that were trained on 4-bit weights get those weights' values, in fp32."""
        base = _base_of(name) if is_adapter_folder(name) else name
        config, usage = load_config(base), read_usage(Path(name))
        task = usage.task if usage else saved_task(config)
        if task is None:
            raise InputError(f"{name} neither writes text nor classifies it. Train it first.")
        has_tokenizer = (Path(name) / "tokenizer_config.json").is_file()
        tokenizer = load_tokenizer(name if has_tokenizer else base)
        model: Any = load_model(base, config, task, usage.labels if usage else None).model
        fit_to_tokenizer(model, tokenizer, task)
        limit = position_limit(model, config) or sys.maxsize
        usage = usage or Usage(task, "text", min(limit, tokenizer.model_max_length))
        if base != name:
            with refusing(f"The adapters in {name}"):
                model = peft.PeftModel.from_pretrained(model, name, is_trainable=True)
            if usage.base_in_4bit:
                round_as_quantised(model)
        return cls(model.eval(), tokenizer, usage)


def _base_of(adapters: str) -> str:
    with refusing(f"The adapters in {adapters}"):
        return str(peft.PeftConfig.from_pretrained(adapters).base_model_name_or_path)
