"""The options of `truetune export`."""

# ruff: noqa: RUF009  # `option` returns a dataclass field

from dataclasses import dataclass
from pathlib import Path

from truetune.settings.options import Group, option


@dataclass(frozen=True)
class ExportSettings(Group):
    """Export."""

    model_name_or_path: str = option(
        "A run's output folder. The flag itself may be left out.", aliases=("model_name",)
    )
    output_dir: Path = option("The folder for the whole model.")
    overwrite_output_dir: bool = option(
        "Replace the model in a folder that is not empty. Other files are kept.", False
    )
