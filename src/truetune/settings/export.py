"""The options of `truetune export`."""

# ruff: noqa: RUF009  # `option` returns a dataclass field

from dataclasses import dataclass
from pathlib import Path

from truetune.settings.groups import REVISION_HELP, TRUST_HELP
from truetune.settings.options import Group, option


@dataclass(frozen=True)
class ExportSettings(Group):
    """Export."""

    model_name_or_path: str = option(
        "A run's output folder. The flag itself may be left out.", aliases=("model_name",)
    )
    output_dir: Path = option("The folder for the whole model.")
    revision: str | None = option(REVISION_HELP, None, aliases=("model_revision",))
    trust_remote_code: bool = option(TRUST_HELP, False)
    overwrite_output_dir: bool = option(
        "Replace the model in a folder that is not empty. Other files are kept.", False
    )
