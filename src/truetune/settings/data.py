"""The options that say where the records are and how they are read."""

# ruff: noqa: RUF009  # `option` returns a dataclass field

from dataclasses import dataclass
from pathlib import Path

from truetune.errors import InputError
from truetune.settings.options import POSITIVE, Group, Limit, option


@dataclass(frozen=True)
class DataSettings(Group):
    """Data."""

    data_path: Path = option(
        "The training records: CSV, JSON or JSON Lines, gzipped or not.",
        aliases=("train_file", "dataset_name"),
    )
    eval_data_path: Path | None = option(
        "Held-out records, evaluated before and after training.", None, aliases=("validation_file",)
    )
    prompt_column: str | None = option("The column that the model is given.", None)
    target_column: str | None = option("The column that the model learns to write.", None)
    text_column: str | None = option(
        "The column of plain text, or of text to classify.", None, aliases=("dataset_text_field",)
    )
    label_column: str | None = option("The column of classes.", None)
    labels: tuple[str, ...] | None = option(
        "A classifier's classes, in order; by default they are read from the data.", None
    )
    max_length: int | None = option(
        "The most tokens in a record; by default 1024, or the model's limit if lower.",
        None,
        aliases=("model_max_length", "max_seq_length", "seq_length"),
        limit=Limit("2 or more", lambda value: value >= 2),
    )
    max_eval_samples: int | None = option(
        "Evaluate on this many records, evenly spaced through the file.", None, limit=POSITIVE
    )
    skip_bad_records: bool = option("Count and skip broken records instead of stopping.", False)

    @property
    def holds_out(self) -> bool:
        return self.eval_data_path is not None

    def check_together(self) -> None:
        labels = self.labels
        if labels is not None and (len(set(labels)) < max(2, len(labels)) or "" in labels):
            raise InputError("--labels needs two or more classes, each named once.")
