"""`--bias_only`: few weights to put noise on, and no product for any weight's gradient."""

from collections.abc import Sequence

from transformers import PreTrainedModel

from truetune.data.tokenization.tokenize import Task
from truetune.errors import InputError
from truetune.models.adapters import trained_in_full


def freeze_all_but_biases(model: PreTrainedModel, task: Task, new_weights: Sequence[str]) -> None:
    """A classifier's head and any new layer stay trainable too."""
    layers = tuple(f"{name}." for name in trained_in_full(model, task, (), new_weights))
    pretrained = {n: w for n, w in model.named_parameters() if not n.startswith(layers)}
    frozen = [weight for name, weight in pretrained.items() if not name.endswith("bias")]
    if len(frozen) == len(pretrained):
        raise InputError(f"--bias_only: {type(model).__name__} has no biases. Try --use_peft.")
    for weight in frozen:
        weight.requires_grad_(False)
