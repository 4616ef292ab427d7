"""The options that say where the records are and how they are read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from truetune.errors import InputError
from truetune.settings.options import POSITIVE, PROBABILITY, REQUIRED, TWO_OR_MORE, Group, option

NAMES_OF_HELD_OUT = ("eval_data_path", "dataset_test_split", "eval_sheet_name")


@dataclass(frozen=True, kw_only=True)
class ReadSettings(Group):
    """How `train` and `evaluate` read a file."""

    task: str | None = option(
        "One of causal_lm, seq2seq, classification, multi_label, regression, token_classification, "
        "image_classification, preference and synthesis. It is needed only if the columns and the "
        "model leave it open."
    )
    prompt_column: str | None = option("The column that the model is given.")
    target_column: str | None = option("The column that the model should write.")
    chosen_column: str | None = option("For preference tuning, the column of the better answer.")
    rejected_column: str | None = option("For preference tuning, the column of the worse answer.")
    text_column: str | None = option(
        "The column of plain text, or of what is labelled: a text, a list of words or an image.",
        aliases=("dataset_text_field",),
    )
    label_column: str | None = option("The column of classes, lists of labels, tags or numbers.")
    label_columns: tuple[str, ...] | None = option(
        "For multi-label classification, a column of 0 or 1 for each label."
    )
    labels: tuple[str, ...] | None = option(
        "A classifier's classes, in order. By default they are read from the data; a private run "
        "counts them with noise, and leaves out the rare ones."
    )
    encoding: str | None = option(
        "The encoding of CSV, JSON and text files, such as cp1252; by default UTF-8."
    )
    skip_bad_records: bool = option("Count and skip broken records instead of stopping.", False)

    @property
    def declared_labels(self) -> tuple[str, ...] | None:
        return self.labels or self.label_columns

    def check_together(self) -> None:
        others = self.target_column, self.text_column, self.label_column, self.label_columns
        if (self.chosen_column or self.rejected_column) and any(others):
            raise InputError(
                "--chosen_column and --rejected_column go with --prompt_column. Remove the other "
                "columns."
            )
        if names := self.label_columns:
            if self.label_column or self.labels or self.prompt_column or self.target_column:
                raise InputError(
                    "--label_columns names the labels and their columns. Remove --labels, "
                    "--label_column, --prompt_column and --target_column."
                )
            if len({name.casefold() for name in names}) < max(2, len(names)):
                raise InputError("--label_columns needs two or more columns, each named once.")
        labels = self.labels
        if labels is not None and (len(set(labels)) < max(2, len(labels)) or "" in labels):
            raise InputError("--labels needs two or more classes, each named once.")
        check_encoding(self.encoding)


def check_encoding(name: str | None) -> None:
    try:
        "a".encode("utf-8" if name is None else name)
    except (LookupError, ValueError):
        raise InputError(
            f'--encoding cannot be "{name}". Give a name that Python knows, such as cp1252, '
            "mac_roman or utf-16."
        ) from None


@dataclass(frozen=True)
class DataSettings(ReadSettings):
    """Data."""

    data_path: Path = option(
        "The training records: a CSV, TSV, JSON, JSON Lines, Parquet, Excel or text file, a "
        "folder, a quoted pattern, a data set's name on the Hub, or class folders of images.",
        REQUIRED,
        aliases=("train_file", "dataset_name"),
    )
    eval_data_path: Path | None = option(
        "Held-out records, evaluated before and after training.", aliases=("validation_file",)
    )
    eval_fraction: float | None = option(
        "Hold out about this share of the records, chosen by a hash of the user or the prompt.",
        limit=PROBABILITY,
    )
    dataset_config_name: str | None = option(
        "The data set's configuration.", aliases=("dataset_config",)
    )
    dataset_train_split: str | None = option("The split to train on; by default train.")
    dataset_test_split: str | None = option(
        "The split to evaluate on, from --eval_data_path if that is given, or from --data_path."
    )
    sheet_name: str | None = option("The sheet to read, if a workbook has several.")
    eval_sheet_name: str | None = option(
        "The sheet to evaluate on, from --eval_data_path if that is given, or from --data_path."
    )
    sample_by: Literal["line", "paragraph", "document"] | None = option(
        "What one record of a text file is. It is required in a private run, and otherwise a line."
    )
    messages_column: str | None = option("The column of conversations.")
    columns: tuple[str, ...] | None = option(
        "The columns of synthetic rows, in order; by default all but --user_column."
    )
    max_length: int | None = option(
        "The most tokens in a record; by default 1024, or the model's limit if lower.",
        aliases=("model_max_length", "max_seq_length", "seq_length"),
        limit=TWO_OR_MORE,
    )
    max_eval_samples: int | None = option(
        "Evaluate on this many records, evenly spaced through the file.", limit=POSITIVE
    )
    data_cache: bool = option(
        "Keep the tokens of large data on disk for the next run. A private run keeps them only "
        "with --data_cache_dir.",
        True,
    )
    data_cache_dir: Path | None = option(
        "Cache tokens here, even for small data or a private run; by default ~/.cache/truetune."
    )

    @property
    def holds_out(self) -> bool:
        return self.eval_fraction is not None or bool(self._named_held_out)

    @property
    def _named_held_out(self) -> list[str]:
        return [name for name in NAMES_OF_HELD_OUT if getattr(self, name) is not None]

    def check_together(self) -> None:
        if self.eval_fraction is not None and (others := self._named_held_out):
            raise InputError(f"--eval_fraction and --{others[0]} both hold records out. Give one.")
        if self.data_cache_dir and not self.data_cache:
            raise InputError("--data_cache_dir is not used with --data_cache False. Give one.")
        columns: tuple[str | None, ...]
        columns = (self.prompt_column, self.target_column, self.text_column, self.label_column)
        columns += (self.chosen_column, self.rejected_column)
        if self.columns and len({name.casefold() for name in self.columns}) < len(self.columns):
            raise InputError("--columns names a column twice. Remove one.")
        if self.messages_column and (any(columns) or self.label_columns):
            raise InputError("--messages_column holds the whole record. Remove the other columns.")
        super().check_together()
