"""What is chosen when the user does not say.

Each choice depends on the settings, the model and the number of records, which is treated as
public. None looks at what the records hold.
"""

import math

from truetune.data.tokens import Task
from truetune.settings.groups import StepSettings

CLIPPING_NORM = 0.1  # below nearly every example's norm, so that none is drowned by needless noise
MAX_LENGTH = 1024
MICRO_BATCH = 16
_TRAINER_MICRO_BATCH = 8  # what a Hugging Face script means by accumulation steps alone
_LARGE_MODEL = 500_000_000


def batch_sizes(
    steps: StepSettings, records: int, private: bool, ranks: int = 1
) -> tuple[int, int]:
    """Examples in a step over all ranks, and in one rank's forward pass."""
    total, micro = steps.global_batch_size, steps.per_device_train_batch_size
    passes = steps.gradient_accumulation_steps
    if total is None and (micro or passes):
        micro = micro or _TRAINER_MICRO_BATCH
        return micro * (passes or 1) * ranks, micro
    total = total or min(records, _private_batch_size(records) if private else MICRO_BATCH)
    return total, min(
        total, micro or (math.ceil(total / passes / ranks) if passes else MICRO_BATCH)
    )


def _private_batch_size(records: int) -> int:
    """A larger batch averages more noise away: a power of two near 4 sqrt(records)."""
    return min(1024, int(2 ** round(math.log2(4 * math.sqrt(records)))))


def epochs(records: int, batch_size: int, private: bool) -> int:
    """Three; or up to ten in a private run, whose large batches would leave under 100 steps."""
    return min(10, max(3, math.ceil(100 * batch_size / records))) if private else 3


def adaptive_learning_rate(task: Task, private: bool, lora: bool, weights: int) -> float:
    """For AdamW and Adafactor. Noise fills their denominator, so a private run needs more."""
    large = weights > _LARGE_MODEL
    if lora:
        return (5e-4 if large else 2e-3) if private else (2e-4 if large else 5e-4)
    if large:
        return 1e-4 if private else 2e-5
    if private:
        return 5e-4 if task == "classification" else 1e-3
    return 1e-4 if task == "seq2seq" else 5e-5


def sgd_learning_rate(clipping_norm: float | None) -> float:
    """Clipped gradients shrink with the clipping norm, and SGD does not scale them back."""
    return 1e-2 if clipping_norm is None else 0.1 / clipping_norm
