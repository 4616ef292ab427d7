"""`truetune export`: a run's release as a whole model, with any adapters merged in."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import peft

from truetune.errors import InputError, PrivacyError
from truetune.models.export import export, read_usage
from truetune.models.history import history_of, revision_of
from truetune.models.saved import Saved
from truetune.privacy.card import BESIDE_ANOTHER, CARD, is_our_card
from truetune.privacy.history import History
from truetune.privacy.release import history_of_folder, verified_statement, write_release
from truetune.privacy.statement import FILE_NAME as STATEMENT_FILE
from truetune.ranks.group import Ranks
from truetune.settings.export import ExportSettings
from truetune.settings.groups import OutputSettings
from truetune.settings.text import listed
from truetune.training.checkpoint.output_dir import (
    check_releasable,
    check_usable,
    leftovers_in,
    named_adapters_in,
    reserved,
)
from truetune.training.outputs import name_other_files, saving_to
from truetune.training.terminal import Say


def export_whole(settings: ExportSettings, say: Say) -> None:
    source, folder = Path(settings.model_name_or_path).expanduser(), settings.output_dir
    history, overwrite = history_of_folder(source), settings.overwrite_output_dir
    if read_usage(source) is None:
        raise InputError(f"{source} holds no finished run. Name the --output_dir of one.")
    check_usable(folder, overwrite, str(source))
    statement = verified_statement(source) if (source / STATEMENT_FILE).exists() else None
    cards = filter(is_our_card, (source / CARD, source / BESIDE_ANOTHER))
    card = next((path.read_text(encoding="utf-8").rstrip("\n") for path in cards), None)
    saved = Saved.read(str(source))
    model, base = saved.model, str(source)
    if isinstance(model, peft.PeftModel):
        base = str(model.get_base_model().name_or_path)
        if statement is not None:
            _require_same_base(statement, base, source)
        history = History.merged([history, history_of(model)])
        model = model.merge_and_unload()
    write_model = partial(export, model, saved.tokenizer, replace(saved.usage, base_in_4bit=False))
    with reserved(OutputSettings(folder), Ranks(), overwrite), saving_to(folder):
        check_usable(folder, overwrite, base)
        if statement is not None:
            _require_no_leftovers(folder, base)
        names = write_release(folder, write_model, history, statement, card)
        if statement is not None:
            name_other_files(folder, names, say)


def _require_no_leftovers(folder: Path, base: str) -> None:
    """An export has no run folder to move them to."""
    check_releasable(folder, base)
    if found := leftovers_in(folder) + named_adapters_in(folder):
        raise InputError(
            f"{folder} holds {listed([path.name for path in found])} from another run, which "
            "epsilon does not cover. Move that away, or choose another --output_dir."
        )


def _require_same_base(statement: dict[str, Any], base: str, source: Path) -> None:
    stated = statement.get("base_model", {}).get("revision")
    if stated and Path(base).is_dir() and revision_of(base) != stated:
        raise PrivacyError(
            f"The weights in {base} are not those that the adapters in {source} were trained on, "
            "so the guarantee would not cover the merged model. Restore the base model."
        )
