"""The options that decide the guarantee: epsilon, the clipping, and the unit of privacy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from truetune.errors import InputError
from truetune.settings.options import NOT_NEGATIVE, POSITIVE, PROBABILITY, SEED, Group, option


@dataclass(frozen=True)
class PrivacySettings(Group):
    """Privacy."""

    target_epsilon: float | None = option(
        "Train privately, with the least noise that keeps epsilon at or below this.", limit=POSITIVE
    )
    noise_multiplier: float | None = option(
        "Train privately, with noise whose standard deviation is this times the clipping norm.",
        limit=NOT_NEGATIVE,
    )
    target_delta: float | None = option(
        "The delta of the guarantee; by default well below 1 / records.", limit=PROBABILITY
    )
    per_example_max_grad_norm: float | None = option(
        "The clipping norm, which bounds each example's gradient. By default 0.1, or after a "
        "private head the upper quartile of the gradients' norms, measured with noise.",
        limit=POSITIVE,
    )
    clipping: Literal["flat", "by_layer"] | None = option(
        "`flat` (the default) scales down a gradient that is over the clipping norm, and "
        "`by_layer` clips each tensor separately."
    )
    privacy_ledger: Path | None = option(
        "A file that adds up the epsilon of all runs on this data. A run that would exceed its "
        "budget is refused."
    )
    privacy_budget: float | None = option(
        "The total epsilon that a new --privacy_ledger allows.", limit=POSITIVE
    )
    base_model_data: Literal["public", "other_people"] | None = option(
        "For a base model that truetune trained. `public` declares that its non-private runs saw "
        "only public data, and `other_people` that none of its runs saw anyone in this data."
    )
    clipping_memory: float | None = option(
        "The GiB that a process may use for per-example gradients; if they need more, it takes a "
        "second pass. By default unlimited, or with --gradient_checkpointing a tenth of the "
        "memory of the weights and the optimizer.",
        limit=NOT_NEGATIVE,
    )
    gradient_method: Literal["auto", "reference"] = option(
        "`reference` computes each example's gradient with plain autograd, one at a time, which is "
        "slow. `auto` computes a whole batch at once where it can.",
        "auto",
    )
    insecure_privacy_seed: int | None = option(
        "For tests only: seeds the sampling and the noise, which voids the guarantee.", limit=SEED
    )

    @property
    def enabled(self) -> bool:
        return self.target_epsilon is not None or self.noise_multiplier is not None

    def check_together(self) -> None:
        if self.target_epsilon is not None and self.noise_multiplier is not None:
            raise InputError(
                "Give --target_epsilon or --noise_multiplier, not both: each decides the other."
            )
        if self.privacy_budget and not self.privacy_ledger:
            raise InputError("--privacy_budget needs a --privacy_ledger to keep it in.")
        if self.privacy_ledger and self.insecure_privacy_seed is not None:
            raise InputError("A run with --insecure_privacy_seed has no epsilon for the ledger.")
        for name, value in vars(self).items():
            is_set = value is not None and value is not False and name != "gradient_method"
            if is_set and not self.enabled:
                raise InputError(
                    f"--{name} is for private runs, and this run would not be private. "
                    "Add --target_epsilon or --noise_multiplier, or remove it."
                )


@dataclass(frozen=True)
class UnitSettings(Group):
    """The unit of privacy."""

    user_column: str | None = option(
        "The column that identifies each record's user. A private run then protects all of a "
        "user's records together."
    )
    max_records_per_user: int = option(
        "How many of a user's records a step averages. They are drawn again each time.",
        4,
        limit=POSITIVE,
    )
    num_records: int | None = option(
        "Declare the number of training records (of users, with --user_column) to be public, so "
        "that no epsilon is spent on counting them. A round figure will do.",
        limit=POSITIVE,
    )
