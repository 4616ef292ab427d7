"""The options of `truetune predict`."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

from truetune.errors import InputError
from truetune.settings.data import check_encoding
from truetune.settings.groups import PretrainedSettings
from truetune.settings.options import POSITIVE, REQUIRED, TWO_OR_MORE, option

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")

# Flags of `train` and `evaluate`, which a user may well copy.
REFUSED = {
    **dict.fromkeys(
        ("label_column", "label_columns", "target_column"),
        "remove it, since labels are not read and every column is kept",
    ),
    **dict.fromkeys(("task", "labels"), "remove it, since the model knows its task and classes"),
}


@dataclass(frozen=True)
class PredictSettings(PretrainedSettings):
    """Prediction."""

    _: KW_ONLY
    data_path: Path = option(
        "The rows, in any form that `train` reads, or any folder of images. They need no labels.",
        REQUIRED,
        aliases=("test_file",),
    )
    output_file: Path = option(
        f"The file for the rows and their predictions: {', '.join(SUFFIXES)}. It may replace an "
        "earlier file of predictions, but no other.",
        REQUIRED,
        aliases=("predictions_file",),
    )
    text_column: str | None = option(
        "The column that the model is given; by default as in training, or one with a usual name.",
        aliases=("prompt_column", "messages_column"),
    )
    prediction_column: str = option("The name of the column that is added.", "prediction")
    skip_bad_records: bool = option(
        "Give a broken record an empty prediction instead of stopping.", False
    )
    encoding: str | None = option(
        "The encoding of CSV, JSON and text files, such as cp1252; by default UTF-8."
    )
    sheet_name: str | None = option("The sheet to read, if a workbook has several.")
    sample_by: Literal["line", "paragraph", "document"] | None = option(
        "What one record of a text file is; by default a line."
    )
    dataset_config_name: str | None = option(
        "The data set's configuration.", aliases=("dataset_config",)
    )
    dataset_test_split: str | None = option("The split to read; by default validation, or test.")
    max_length: int | None = option(
        "The most tokens in a record; by default as in training, or the model's limit.",
        aliases=("max_seq_length",),
        limit=TWO_OR_MORE,
    )
    max_new_tokens: int = option(
        "The most tokens in an answer.", 128, aliases=("generation_max_length",), limit=POSITIVE
    )
    num_beams: int = option(
        "Beams for beam search.", 1, aliases=("generation_num_beams",), limit=POSITIVE
    )
    per_device_eval_batch_size: int = option(
        "Records in a forward pass.", 16, aliases=("batch_size",), limit=POSITIVE
    )
    bf16: bool = option("Compute in bfloat16.", False)
    use_cpu: bool = option("Stay on the CPU even if there is a GPU.", False)

    def check_together(self) -> None:
        check_encoding(self.encoding)
        if self.output_file.suffix.lower() not in SUFFIXES:
            raise InputError(
                f"--output_file {self.output_file} has no suffix that names its format. End it in "
                f"one of {', '.join(SUFFIXES)}."
            )
        if not (self.prediction_column.strip() and self.prediction_column.isprintable()):
            raise InputError("--prediction_column needs a name, such as prediction_2.")
