"""`truetune export`: a run's release as a whole model, with any adapters merged in."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import peft
from transformers.utils import ADAPTER_CONFIG_NAME

from truetune.backend.architectures import unwrapped
from truetune.console import listed
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError
from truetune.models.for_inference import LoadedModel, adapters_of_any_task
from truetune.models.from_pretrained import refusing
from truetune.models.history import history_of
from truetune.models.save_pretrained import save_pretrained
from truetune.models.stored_model import StoredModel
from truetune.privacy.history import History
from truetune.privacy.model_card import BESIDE_ANOTHER, CARD, is_our_card
from truetune.privacy.model_folder import copy_release, holds_model
from truetune.privacy.release import history_of_folder, verified_statement, write_release
from truetune.privacy.release_files import USAGE_FILE
from truetune.privacy.statement import STATEMENT_FILE
from truetune.settings.groups import ExportSettings, OutputSettings
from truetune.training.checkpoint.output_dir import (
    check_releasable,
    check_usable,
    leftovers_in,
    named_adapters_in,
    reserved,
)
from truetune.training.private.history import require_same_base
from truetune.training.save import WriteModel, name_other_files, saving_to
from truetune.training.terminal import Log


def export_whole(settings: ExportSettings, log: Log) -> None:
    source, folder = Path(settings.model_name_or_path).expanduser(), settings.output_dir
    history, overwrite = history_of_folder(source), settings.overwrite_output_dir
    if not history.runs or not holds_model(source):
        raise InputError(f"{source} holds no finished run. Name the --output_dir of one.")
    check_usable(folder, overwrite, str(source))
    statement = verified_statement(source) if (source / STATEMENT_FILE).exists() else None
    cards = filter(is_our_card, (source / CARD, source / BESIDE_ANOTHER))
    card = next((path.read_text(encoding="utf-8").rstrip("\n") for path in cards), None)
    model, write_model = _whole_model(source, settings)
    base = str(source)
    if isinstance(model, peft.PeftModel):
        base = str(unwrapped(model).name_or_path)
        require_same_base(model)
        history = History.merged([history, history_of(model)])
        with refusing(f"The merged model of {source}"):
            model.merge_and_unload()
    with reserved(OutputSettings(folder), Ranks(), overwrite), saving_to(folder):
        check_usable(folder, overwrite, base)
        if statement is not None:
            _require_no_leftovers(folder, base)
        names = write_release(folder, write_model, history, statement, card)
        if statement is not None:
            name_other_files(folder, names, log)


def _require_no_leftovers(folder: Path, base: str) -> None:
    """An export has no run folder to move them to."""
    check_releasable(folder, base)
    if found := leftovers_in(folder) + named_adapters_in(folder):
        raise InputError(
            f"{folder} holds {listed([path.name for path in found])} from another run, which "
            "epsilon does not cover. Move that away, or choose another --output_dir."
        )


def _whole_model(source: Path, settings: ExportSettings) -> tuple[Any, WriteModel]:
    """Returns the model if it had to be loaded, and what writes it once any adapters are merged."""
    has_adapters = (source / ADAPTER_CONFIG_NAME).is_file()
    copy = partial(copy_release, source, with_model=not has_adapters)
    if not has_adapters and not (source / USAGE_FILE).is_file():
        return None, copy
    stored = StoredModel.read(str(source), settings.revision, settings.trust_remote_code)
    if not has_adapters and stored.task_info and stored.task_info.task.foreign_head(stored.config):
        return None, copy
    if stored.task_info is not None:
        saved = LoadedModel.read(stored)
        task_info = replace(saved.task_info, base_in_4bit=False)
        return saved.model, partial(
            save_pretrained, unwrapped(saved.model), saved.tokenizer, task_info
        )
    model = adapters_of_any_task(stored)

    def write(to: Path) -> None:
        copy(to)
        save_pretrained(unwrapped(model), None, None, to)

    return model, write
