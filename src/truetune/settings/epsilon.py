"""The options of `truetune epsilon`."""

# ruff: noqa: RUF009  # `option` returns a dataclass field

from dataclasses import dataclass
from pathlib import Path

from truetune.errors import InputError
from truetune.settings.options import NOT_NEGATIVE, POSITIVE, PROBABILITY, RATE, Group, option

_OF_A_PLANNED_RUN = (
    "noise_multiplier",
    "target_epsilon",
    "sample_rate",
    "records",
    "global_batch_size",
    "steps",
    "num_train_epochs",
)


@dataclass(frozen=True)
class EpsilonSettings(Group):
    """Accounting."""

    output_dir: Path | None = option(
        "A private run's folder, or a --privacy_ledger. The flag itself may be left out.", None
    )
    noise_multiplier: float | None = option(
        "Find the epsilon that this noise gives.", None, limit=NOT_NEGATIVE
    )
    target_epsilon: float | None = option(
        "Find the noise that this epsilon needs.", None, limit=POSITIVE
    )
    sample_rate: float | None = option("A record's chance to be in a step.", None, limit=RATE)
    records: int | None = option(
        "The number of training records.", None, aliases=("dataset_size",), limit=POSITIVE
    )
    global_batch_size: int | None = option(
        "With --records, in place of --sample_rate.", None, aliases=("batch_size",), limit=POSITIVE
    )
    steps: int | None = option("Steps taken.", None, aliases=("max_steps",), limit=NOT_NEGATIVE)
    num_train_epochs: float | None = option(
        "Passes over the data, in place of --steps.", None, aliases=("epochs",), limit=POSITIVE
    )
    target_delta: float | None = option(
        "Delta; by default the run's own, or what training would choose for --records.",
        None,
        aliases=("delta",),
        limit=PROBABILITY,
    )

    def check_together(self) -> None:
        if self.output_dir is not None:
            for name in _OF_A_PLANNED_RUN:
                if getattr(self, name) is not None:
                    raise InputError(f"--{name} cannot change a finished run. Leave one out.")
            return
        self._require_one("noise_multiplier", "target_epsilon", ", or a private run's folder")
        self._require_one("sample_rate", "global_batch_size")
        self._require_one("steps", "num_train_epochs")
        if self.records is None and self.global_batch_size is not None:
            raise InputError("--global_batch_size needs --records, to make a sample rate.")
        if self.records is None and self.target_delta is None:
            raise InputError("Give --target_delta, or --records to have it chosen.")

    def _require_one(self, first: str, second: str, otherwise: str = "") -> None:
        if (getattr(self, first) is None) == (getattr(self, second) is None):
            raise InputError(f"Give exactly one of --{first} and --{second}{otherwise}.")
