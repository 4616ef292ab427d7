"""The output folder: what may be released at its top, and what may not under run/."""

import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from truetune.errors import InputError
from truetune.models.export import USAGE_FILE
from truetune.privacy.card import BESIDE_ANOTHER, CARD, is_our_card
from truetune.privacy.ledger import FILE_NAME as LEDGER_FILE
from truetune.privacy.ledger import Ledger
from truetune.privacy.statement import FILE_NAME as STATEMENT_FILE
from truetune.ranks.group import Ranks
from truetune.training.checkpoints import set_aside_after

LOG_FILE = "log.jsonl"
_WHOLE_LINE = re.compile(r'\{"step": (\d+),.*\}\n')
_MARKER = "NOT_FOR_RELEASE.txt"
_WARNING = """\
This folder is not for release.

Its losses and counts are computed from the records without noise, so epsilon does not cover them.
Delete it before you share the model in the folder above.
"""

# What an earlier model may have left that would be loaded with, or taken to describe, the new one.
# The statement goes first, so that it never stands beside weights that it does not cover.
_CLAIMS = (STATEMENT_FILE, CARD, BESIDE_ANOTHER)
_OLD_MODEL = (
    STATEMENT_FILE,
    USAGE_FILE,
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-?????-of-?????.bin",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def check_usable(folder: Path, overwrite: bool, model: str) -> None:
    """Refuse a folder that the run could not, or should not, write to. Nothing is created."""
    try:
        nearest = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
        if not nearest.is_dir():
            raise InputError(f"--output_dir: {nearest} is a file, not a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"--output_dir: you may not write to {nearest}.")
        if nearest == folder:
            _check_replaceable(folder, overwrite, Path(model))
    except OSError as error:
        raise InputError(f"--output_dir: {folder} cannot be used: {error.strerror}.") from error


def _check_replaceable(folder: Path, overwrite: bool, model: Path) -> None:
    if model.is_dir() and model.samefile(folder):
        raise InputError(f"{folder} holds the model to be trained. Choose another --output_dir.")
    if not overwrite and any(folder.iterdir()):
        raise InputError(
            f"{folder} is not empty. Choose another --output_dir, or pass "
            "--overwrite_output_dir. If it holds a checkpoint, --resume_from_checkpoint goes on."
        )
    if (folder / "run").exists() and not (folder / "run").is_dir():
        raise InputError(f"{folder / 'run'} is a file, where the log's folder goes. Move it.")


def run_folder(folder: Path) -> Path:
    return folder / "run"


def is_ours(run: Path) -> bool:
    return (run / _MARKER).exists()


def open_log(folder: Path, ranks: Ranks, resumed_after: int | None, spent: Ledger) -> TextIO:
    """A collective. Only the first rank writes. A resumed run keeps the lines up to its step."""
    run = run_folder(folder)
    try:
        if ranks.is_first:
            _prepare_run_folder(run, resumed_after, spent)
        ranks.wait()
        if ranks.most(not is_ours(run)):  # checkpoints would lose some of their shards
            raise InputError(f"--output_dir: not every node sees {folder}. Use a shared folder.")
        return (run / LOG_FILE).open("a", encoding="utf-8") if ranks.is_first else io.StringIO()
    except OSError as error:
        raise InputError(f"--output_dir: {run} cannot be written: {error.strerror}.") from error


def _prepare_run_folder(run: Path, resumed_after: int | None, spent: Ledger) -> None:
    run.mkdir(parents=True, exist_ok=True)
    (run / _MARKER).write_text(_WARNING, encoding="utf-8")
    kept = []
    set_aside_after(resumed_after or 0, run)  # another run's must never be taken for this one's
    if spent.steps:
        spent.write(run)
    else:
        (run / LEDGER_FILE).unlink(missing_ok=True)
    if resumed_after and (run / LOG_FILE).exists():
        lines = (run / LOG_FILE).read_text(encoding="utf-8", errors="replace").splitlines(True)
        steps = ((_WHOLE_LINE.fullmatch(line), line) for line in lines)
        kept = [line for step, line in steps if step and int(step[1]) <= resumed_after]
    (run / LOG_FILE).write_text("".join(kept), encoding="utf-8")


@contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """A folder to write the new model to. The old one is untouched until the new one is whole."""
    staging = run_folder(folder) / ".unfinished"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for card in filter(is_our_card, (folder / CARD, folder / BESIDE_ANOTHER)):
            card.unlink()
        if (staging / BESIDE_ANOTHER).exists() and not (folder / CARD).exists():
            (staging / BESIDE_ANOTHER).rename(staging / CARD)
        for pattern in _OLD_MODEL:
            for old in folder.glob(pattern):
                old.unlink()
        for new in sorted(staging.iterdir(), key=lambda path: path.name in _CLAIMS):
            if new.is_dir():
                shutil.copytree(new, folder / new.name, dirs_exist_ok=True)
            else:
                new.replace(folder / new.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):  # unless it holds a run's files
            staging.parent.rmdir()
