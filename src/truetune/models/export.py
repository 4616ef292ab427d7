"""Write a trained model so that plain transformers or peft loads it, and read it back."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import peft
from torch import nn
from transformers import PreTrainedTokenizerBase

from truetune.data.tokens import Task
from truetune.errors import InputError
from truetune.models.losses import unwrapped
from truetune.models.tasks import TASK_NAMES

USAGE_FILE = "truetune.json"


@dataclass(frozen=True)
class Usage:
    """What it takes to put a prompt to the model as training did."""

    task: Task
    kind: str  # of the records: "text", "pairs" or "labelled"
    max_length: int
    labels: tuple[str, ...] | None = None


def export(model: nn.Module, tokenizer: PreTrainedTokenizerBase, usage: Usage, to: Path) -> None:
    """Write the weights (only the adapters, with LoRA), the tokenizer and `usage` into `to`."""
    inner = unwrapped(model)
    if isinstance(model, peft.PeftModel):
        # "auto" would ask the Hub whether the vocabulary has grown. It never has.
        model.save_pretrained(str(to), save_embedding_layers=False)
        (to / "README.md").unlink(missing_ok=True)  # peft's blank form would replace the user's
    else:
        if usage.task != "classification":  # many published fine-tunes were saved with it off
            inner.config.get_text_config().use_cache = inner.generation_config.use_cache = True
        inner.save_pretrained(to)
    tokenizer.save_pretrained(to)
    (to / USAGE_FILE).write_text(json.dumps(asdict(usage), indent=2) + "\n", encoding="utf-8")


def read_usage(folder: Path) -> Usage | None:
    """None for a model that truetune did not write."""
    path = folder / USAGE_FILE
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        labels = tuple(stored["labels"]) if stored["labels"] else None
        if stored["task"] not in TASK_NAMES:
            raise ValueError(f"unknown task {stored['task']}")
        return Usage(stored["task"], stored["kind"], int(stored["max_length"]), labels)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or train again.") from error
