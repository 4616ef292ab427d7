"""The options of `truetune evaluate`."""

# ruff: noqa: RUF009  # `option` returns a dataclass field

from dataclasses import dataclass
from pathlib import Path

from truetune.errors import InputError
from truetune.settings.data import ENCODING_HELP, check_encoding, check_labels
from truetune.settings.groups import REVISION_HELP, TRUST_HELP
from truetune.settings.options import POSITIVE, TWO_OR_MORE, Group, option

METRICS = ("loss", "perplexity", "accuracy", "f1", "auc", "bleu", "rouge")
WRITING_OPTIONS = ("max_new_tokens", "num_beams")


@dataclass(frozen=True)
class EvaluateSettings(Group):
    """Evaluation."""

    model_name_or_path: str = option(
        "A run's output folder, or any model's name. The flag itself may be left out.",
        aliases=("model_name",),
    )
    data_path: Path = option(
        "The records to score, in any form that `train` reads.",
        aliases=("eval_data_path", "validation_file", "test_file"),
    )
    revision: str | None = option(REVISION_HELP, None, aliases=("model_revision",))
    trust_remote_code: bool = option(TRUST_HELP, False)
    encoding: str | None = option(ENCODING_HELP, None)
    prompt_column: str | None = option("The column that the model is given.", None)
    target_column: str | None = option("The column that its answers are compared with.", None)
    text_column: str | None = option(
        "The column of plain text, or of text to classify.", None, aliases=("dataset_text_field",)
    )
    label_column: str | None = option("The column of classes.", None)
    labels: tuple[str, ...] | None = option(
        "What the records call each of the model's classes, in the model's order.", None
    )
    max_length: int | None = option(
        "The most tokens in a record; by default as in training, or the model's limit.",
        None,
        aliases=("max_seq_length",),
        limit=TWO_OR_MORE,
    )
    max_eval_samples: int | None = option(
        "Score this many records, evenly spaced; for pairs, this many prompts.",
        None,
        limit=POSITIVE,
    )
    skip_bad_records: bool = option("Count and skip broken records instead of stopping.", False)
    metrics: tuple[str, ...] | None = option(
        f"Any of {', '.join(METRICS)}; by default all that suit the records.", None
    )
    max_new_tokens: int = option(
        "The most tokens in an answer.", 128, aliases=("generation_max_length",), limit=POSITIVE
    )
    num_beams: int = option(
        "Beams to search with.", 1, aliases=("generation_num_beams",), limit=POSITIVE
    )
    per_device_eval_batch_size: int = option(
        "Records in a forward pass.", 8, aliases=("batch_size",), limit=POSITIVE
    )
    bf16: bool = option("Compute in bfloat16.", False)
    use_cpu: bool = option("Stay on the CPU even if there is a GPU.", False)
    json: bool = option("Print the scores as one JSON object.", False)
    predictions_file: Path | None = option(
        "Write what the model gave for each record to this .jsonl or .csv file.", None
    )

    def check_together(self) -> None:
        for name in self.metrics or ():
            if name not in METRICS:
                raise InputError(
                    f'--metrics cannot be "{name}". Choose from: {", ".join(METRICS)}.'
                )
        check_labels(self.labels)
        check_encoding(self.encoding)
        path = self.predictions_file
        if path is not None and path.suffix.lower() not in (".jsonl", ".csv"):
            raise InputError(f"--predictions_file must end in .jsonl or .csv, and {path} does not.")
