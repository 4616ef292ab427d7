"""What is chosen when the user does not say, apart from the choices of `recipe.py`.

Each choice depends on the settings, the model and the number of records, which in a private run
is the census's. None looks at what the records hold.
"""

import math
from dataclasses import replace

from truetune.data.batching.collate import MicroBatchLimit
from truetune.distributed.mesh import Mesh
from truetune.settings.groups import StepSettings
from truetune.settings.train import RunSettings
from truetune.tasks.base import Task

CLIPPING_NORM = 0.1  # below nearly every example's norm, so that none is drowned by needless noise
MOMENTUM = 0.9
MAX_LENGTH = 1024
ENOUGH_STEPS = 100
_ON_A_CPU = MicroBatchLimit(examples=32, tokens=2048, cost=128)
_ON_A_GPU = MicroBatchLimit(examples=64, tokens=8192, cost=2048)
_TRAINER_MICRO_BATCH = 8  # what a Hugging Face script means by accumulation steps alone
_LARGE_MODEL = 500_000_000


def given_batch_size(steps: StepSettings, ranks: int) -> int | None:
    """Returns the examples in a step, over all ranks, if the flags say."""
    micro, passes = steps.per_device_train_batch_size, steps.gradient_accumulation_steps
    if steps.global_batch_size is None and (micro or passes):
        return (micro or _TRAINER_MICRO_BATCH) * (passes or 1) * ranks
    return steps.global_batch_size


def batch_size(steps: StepSettings, records: int, private: bool, ranks: int = 1) -> int:
    usual = 16
    if private:  # A larger batch averages more noise away: a power of two near 4 sqrt(records).
        usual = min(1024, int(2 ** round(math.log2(4 * math.sqrt(records)))))
    return given_batch_size(steps, ranks) or min(records, usual)


def micro_batch_limit(steps: StepSettings, mesh: Mesh) -> MicroBatchLimit:
    """A size that the user gives limits the examples of a pass. Otherwise tokens do."""
    usual = _ON_A_CPU if mesh.ranks.device.type == "cpu" else _ON_A_GPU
    if mesh.shard_count > 1:  # each pass gathers every weight
        usual = replace(usual, cost=usual.tokens)
    total, passes = steps.global_batch_size, steps.gradient_accumulation_steps
    implied = passes and (
        -(-total // (passes * mesh.ranks.world_size)) if total else _TRAINER_MICRO_BATCH
    )
    examples = steps.per_device_train_batch_size or implied
    return replace(usual, examples=examples, tokens=None) if examples else usual


def epochs(records: int, batch_size: int, private: bool) -> int:
    """A private run takes up to ten, as its large batches would leave few steps in three."""
    return min(10, max(3, math.ceil(ENOUGH_STEPS * batch_size / records))) if private else 3


def adaptive_learning_rate(task: Task | None, settings: RunSettings, weights: int) -> float:
    """Noise fills the denominator of AdamW and Adafactor, so a private run needs more."""
    # Noise already slows new adapters, which barely move at a lower rate.
    is_private_lora = settings.privacy.enabled and settings.lora.use_peft
    share = 1.0 if is_private_lora else (task or Task).learning_rate_share
    return share * _usual_rate(task, settings, weights)


def _usual_rate(task: Task | None, settings: RunSettings, weights: int) -> float:
    private, large = settings.privacy.enabled, weights > _LARGE_MODEL
    if settings.model.bias_only:
        return 5e-3 if private else 1e-3
    if settings.lora.use_peft:
        return (5e-4 if large else 2e-3) if private else (2e-4 if large else 5e-4)
    if large:
        return 1e-4 if private else 2e-5
    usual = task or Task
    return usual.private_learning_rate if private else usual.learning_rate


def sgd_learning_rate(clipping_norm: float | None) -> float:
    """Clipped gradients shrink with the clipping norm, and SGD does not scale them back."""
    return 1e-2 if clipping_norm is None else 0.1 / clipping_norm
