"""The options of `truetune evaluate`."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from truetune.errors import InputError
from truetune.settings.data import ReadSettings
from truetune.settings.groups import PretrainedSettings
from truetune.settings.options import POSITIVE, REQUIRED, TWO_OR_MORE, option

METRICS = (
    *("loss", "perplexity", "bleu", "rouge"),
    *("accuracy", "f1", "f1_macro", "precision", "recall", "auc", "margin"),
    *("mse", "mae", "r2", "pearson", "spearman"),
)


@dataclass(frozen=True)
class EvaluateSettings(ReadSettings, PretrainedSettings):
    """Evaluation."""

    data_path: Path = option(
        "The records to score, in any form that `train` reads.",
        REQUIRED,
        aliases=("eval_data_path", "validation_file", "test_file"),
    )
    _: KW_ONLY
    labels: tuple[str, ...] | None = option(
        "The data's names for the model's classes, in the model's order."
    )
    ref_model: str | None = option(
        "For preferences, the model that rewards are measured from; by default as in training."
    )
    max_length: int | None = option(
        "The most tokens in a record; by default as in training, or the model's limit.",
        aliases=("max_seq_length",),
        limit=TWO_OR_MORE,
    )
    max_eval_samples: int | None = option(
        "Score this many records, evenly spaced; for pairs, this many prompts.", limit=POSITIVE
    )
    metrics: tuple[str, ...] | None = option(
        f"Any of {', '.join(METRICS)}; by default all that suit the records."
    )
    max_new_tokens: int = option(
        "The most tokens in an answer.", 128, aliases=("generation_max_length",), limit=POSITIVE
    )
    num_beams: int = option(
        "Beams for beam search.", 1, aliases=("generation_num_beams",), limit=POSITIVE
    )
    per_device_eval_batch_size: int = option(
        "Records in a forward pass.", 8, aliases=("batch_size",), limit=POSITIVE
    )
    bf16: bool = option("Compute in bfloat16.", False)
    use_cpu: bool = option("Stay on the CPU even if there is a GPU.", False)
    json: bool = option("Print the scores as one JSON object.", False)
    predictions_file: Path | None = option(
        "Write each record's prediction to this .jsonl or .csv file."
    )

    def check_together(self) -> None:
        super().check_together()
        path = self.predictions_file
        if path is not None and path.suffix.lower() not in (".jsonl", ".csv"):
            raise InputError(f"--predictions_file must end in .jsonl or .csv, and {path} does not.")
