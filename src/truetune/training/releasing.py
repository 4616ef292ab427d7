"""From a run's output folder to one that holds a whole model, its guarantee and nothing else."""

import shutil
from dataclasses import replace
from pathlib import Path

import peft
from safetensors import SafetensorError

from truetune.errors import InputError, TrainingError
from truetune.models.export import export, read_usage
from truetune.models.saved import Saved
from truetune.privacy.card import BESIDE_ANOTHER, CARD, is_our_card
from truetune.privacy.statement import FILE_NAME as STATEMENT_FILE
from truetune.settings.export import ExportSettings
from truetune.training.folder import check_usable, replacing_model


def release(settings: ExportSettings) -> None:
    source, folder = Path(settings.model_name_or_path).expanduser(), settings.output_dir
    if read_usage(source) is None:
        raise InputError(f"{source} holds no finished run. Name the --output_dir of one.")
    check_usable(folder, settings.overwrite_output_dir, str(source))
    saved = Saved.read(str(source))
    model = saved.model
    if isinstance(model, peft.PeftModel):
        model = model.merge_and_unload()
    try:
        with replacing_model(folder) as staging:
            export(model, saved.tokenizer, replace(saved.usage, base_in_4bit=False), staging)
            if (source / STATEMENT_FILE).exists():
                shutil.copy(source / STATEMENT_FILE, staging)
            for card in filter(is_our_card, (source / CARD, source / BESIDE_ANOTHER)):
                shutil.copy(card, staging / BESIDE_ANOTHER)
    except (OSError, SafetensorError) as error:
        raise TrainingError(f"The model could not be saved to {folder}: {error}") from error
