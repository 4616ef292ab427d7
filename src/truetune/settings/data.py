"""The options that say where the records are and how they are read."""

# ruff: noqa: RUF009  # `option` returns a dataclass field

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from truetune.errors import InputError
from truetune.settings.options import POSITIVE, PROBABILITY, TWO_OR_MORE, Group, option

ENCODING_HELP = "The encoding of CSV, JSON and text files, such as cp1252; by default UTF-8."


@dataclass(frozen=True)
class DataSettings(Group):
    """Data."""

    data_path: Path = option(
        "The training records: a CSV, TSV, JSON, JSON Lines, Parquet, Excel or text file, a "
        "folder, a quoted pattern, or a data set's name on the Hub.",
        aliases=("train_file", "dataset_name"),
    )
    eval_data_path: Path | None = option(
        "Held-out records, evaluated before and after training.", None, aliases=("validation_file",)
    )
    eval_fraction: float | None = option(
        "Hold out about this share of the training records, each by a hash of its user or prompt.",
        None,
        limit=PROBABILITY,
    )
    dataset_config_name: str | None = option(
        "The data set's configuration.", None, aliases=("dataset_config",)
    )
    dataset_train_split: str | None = option("The split to train on; by default train.", None)
    dataset_test_split: str | None = option(
        "The split to hold out: of --eval_data_path if it is given, else of --data_path.", None
    )
    sheet_name: str | None = option("The sheet of a workbook that has several.", None)
    eval_sheet_name: str | None = option(
        "The held-out sheet: of --eval_data_path if it is given, else of --data_path.", None
    )
    sample_by: Literal["line", "paragraph", "document"] | None = option(
        "What one record of a text file is. A private run must say; otherwise it is a line.", None
    )
    encoding: str | None = option(ENCODING_HELP, None)
    prompt_column: str | None = option("The column that the model is given.", None)
    target_column: str | None = option("The column that the model learns to write.", None)
    text_column: str | None = option(
        "The column of plain text, or of text to classify.", None, aliases=("dataset_text_field",)
    )
    label_column: str | None = option("The column of classes.", None)
    messages_column: str | None = option("The column of conversations.", None)
    labels: tuple[str, ...] | None = option(
        "A classifier's classes, in order. By default they are read from the data, in a private "
        "run by a census that leaves out the rare ones.",
        None,
    )
    max_length: int | None = option(
        "The most tokens in a record; by default 1024, or the model's limit if lower.",
        None,
        aliases=("model_max_length", "max_seq_length", "seq_length"),
        limit=TWO_OR_MORE,
    )
    max_eval_samples: int | None = option(
        "Evaluate on this many records, evenly spaced through the file.", None, limit=POSITIVE
    )
    skip_bad_records: bool = option("Count and skip broken records instead of stopping.", False)
    data_cache: bool = option(
        "Keep the tokens of large data on disk for the next run. A private run keeps them only "
        "with --data_cache_dir.",
        True,
    )
    data_cache_dir: Path | None = option(
        "Cache tokens here, even for small data or a private run; by default ~/.cache/truetune.",
        None,
    )

    @property
    def holds_out(self) -> bool:
        return self.eval_fraction is not None or bool(self._named_held_out)

    @property
    def _named_held_out(self) -> list[str]:
        names = ("eval_data_path", "dataset_test_split", "eval_sheet_name")
        return [name for name in names if getattr(self, name) is not None]

    def check_together(self) -> None:
        if self.eval_fraction is not None and (others := self._named_held_out):
            raise InputError(f"--eval_fraction and --{others[0]} both hold records out. Give one.")
        if self.data_cache_dir and not self.data_cache:
            raise InputError("--data_cache_dir is not used with --data_cache False. Give one.")
        columns = (self.prompt_column, self.target_column, self.text_column, self.label_column)
        if self.messages_column and any(columns):
            raise InputError("--messages_column holds the whole record. Remove the other columns.")
        check_labels(self.labels)
        check_encoding(self.encoding)


@dataclass(frozen=True)
class UnitSettings(Group):
    """The unit of privacy."""

    user_column: str | None = option(
        "The column that names each record's person. A private run then protects people.", None
    )
    max_records_per_user: int = option(
        "How many of a user's records a step averages; they are drawn anew each time.",
        4,
        limit=POSITIVE,
    )
    num_records: int | None = option(
        "Declares the number of training records (of users, with --user_column) public, so that a "
        "private run takes no census of it. A round figure will do.",
        None,
        limit=POSITIVE,
    )


def check_labels(labels: tuple[str, ...] | None) -> None:
    if labels is not None and (len(set(labels)) < max(2, len(labels)) or "" in labels):
        raise InputError("--labels needs two or more classes, each named once.")


def check_encoding(encoding: str | None) -> None:
    if encoding is None:
        return
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(
            f'--encoding cannot be "{encoding}". Give a name that Python knows, such as cp1252, '
            "mac_roman or utf-16."
        ) from None
