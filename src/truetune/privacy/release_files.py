"""The files that a private release may hold, and their digests."""

import hashlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from truetune.privacy.history import HISTORY_FILE

RUN_MARKER = "NOT_FOR_RELEASE.txt"
USAGE_FILE, SYNTHETIC_FILE = "truetune.json", "synthetic.csv"
MANIFEST = ".manifest.json"  # It lists a model that is on its way into the folder.
WEIGHT_FILES = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "pytorch_model.bin",
    "pytorch_model-?????-of-?????.bin",
)
# Loaders read these, so an earlier model's must not stay beside a new one.
MODEL_FILES = (
    *WEIGHT_FILES,
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "adapter_config.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    USAGE_FILE,
    HISTORY_FILE,
)
# A private release may also hold vocabularies, a processor's settings, a model's own code, and
# adapters that have a name.
ALLOWED_FILES = (
    *MODEL_FILES,
    *("*vocab*", "merges.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "tekken.json"),
    *("*.tokenizer", "dict.txt", "emoji.json", "byte_maps.json", "normalizer.json", "word_*.json"),
    *("*processor_config.json", "additional_chat_templates/*.jinja", "*.py"),
    *("*/adapter_config.json", "*/adapter_model.safetensors"),
)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def names_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return sorted(path.relative_to(folder).as_posix() for path in files)


def files_like(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted(path for path in folder.iterdir() if matches(path.name, patterns))


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
