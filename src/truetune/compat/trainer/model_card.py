"""`create_model_card`. A private run's card is its statement, and gets no losses or metrics."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from transformers.modelcard import TrainingSummary

from truetune.privacy.model_card import BESIDE_ANOTHER, CARD, ORDINARY_MARK, is_our_card
from truetune.privacy.release import verified_statement
from truetune.privacy.statement import FILE_NAME as STATEMENT_FILE
from truetune.storage import write_atomically
from truetune.training.save import name_other_files
from truetune.training.terminal import Log


def holds_statement(folder: Path) -> bool:
    return (folder / STATEMENT_FILE).is_file()


def released_files(folder: Path) -> list[str]:
    """Those that a private run wrote. Refuses a folder in which they have changed."""
    return [*verified_statement(folder).get("sha256", ()), STATEMENT_FILE]


def write_card(
    trainer: Any, folder: Path, fields: Mapping[str, Any], is_private: bool, log: Log
) -> None:
    """`fields` are the arguments of `create_model_card`."""
    if holds_statement(folder):
        _add_metadata(folder / (CARD if is_our_card(folder / CARD) else BESIDE_ANOTHER), fields)
        log("The model card holds the privacy statement, and so no losses or metrics.")
        name_other_files(folder, released_files(folder), log)
    elif is_private:
        log("The model card is written with the model, after a private run has trained it.")
    elif (folder / CARD).exists() and not is_our_card(folder / CARD):
        log(f"{folder / CARD} is your own, so no model card was written over it.")
    else:
        # With the mark, the card and its metrics go when another run replaces the model.
        text = TrainingSummary.from_trainer(trainer, **fields).to_model_card()
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / CARD, f"{text}\n{ORDINARY_MARK}\n")


def _add_metadata(path: Path, fields: Mapping[str, Any]) -> None:
    """Adds what the Hub files a model under. Paths on this machine are left out."""
    if not is_our_card(path):
        return
    card = ModelCard(path.read_text(encoding="utf-8"))
    names = {"base_model": fields["finetuned_from"], "datasets": fields["dataset_tags"]}
    metadata = {key: [n for n in _listed(v) if not Path(n).exists()] for key, v in names.items()}
    tags = (*_listed(card.data.get("tags")), *_listed(fields["tags"]), *_listed(fields["tasks"]))
    metadata |= {"tags": list(dict.fromkeys(tags))}
    for key, value in (metadata | {key: fields[key] for key in ("language", "license")}).items():
        if value:
            card.data[key] = value
    write_atomically(path, str(card).rstrip())


def _listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())
