"""Which private runs need shapes that depend on each record alone, and what limits those shapes."""

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from truetune.backend import torch_private
from truetune.data.batching.collate import Buckets
from truetune.gradients.verification.trial_modes import HALF_DTYPES
from truetune.models.dummy_inputs import DummyInputs
from truetune.models.from_pretrained import position_limit
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.run import Run

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def rounds_coarsely(run: Run) -> bool:
    """Says whether any of the model's arithmetic is less precise than fp32."""
    model, settings, device = run.model, run.settings.model, run.mesh.ranks.device
    if settings.precision != "fp32" or torch_private.has_reduced_matmul_precision():
        return True
    if any(weight.dtype in HALF_DTYPES for weight in model.parameters()):
        return True
    if any(getattr(module, "compute_dtype", None) in HALF_DTYPES for module in model.modules()):
        return True  # these are the 4-bit layers of bitsandbytes
    return device.type == "cuda" and (settings.tf32 or _cudnn_uses_tf32(model))


def _cudnn_uses_tf32(model: nn.Module) -> bool:
    """cuDNN uses TF32 unless it is told not to."""
    cudnn: Any = torch.backends.cudnn
    kinds = ((cudnn.conv, _CONVOLUTIONS + _TRANSPOSED_CONVOLUTIONS), (cudnn.rnn, (nn.RNNBase,)))
    return any(
        switch.fp32_precision == "tf32" and isinstance(module, layers)
        for module in model.modules()
        for switch, layers in kinds
    )


def with_fixed_shapes(run: Run) -> MicroBatchLoader:
    """Returns the run's loader, changed so that no record affects the shape of another's pass.

    Only the flags, the model and the expected batch size are read.
    """
    dummy_inputs = DummyInputs.for_model(run.model)
    return replace(
        run.train, buckets=_buckets(run), dummy_inputs=dummy_inputs, has_same_inputs=True
    )


def with_recurring_shapes(run: Run) -> MicroBatchLoader:
    """On a GPU, a run in fp32 also keeps to a few shapes, so that its passes can be replayed."""
    loader, is_on_a_cpu = run.train, run.mesh.ranks.device.type == "cpu"
    if is_on_a_cpu or loader.buckets or loader.same_length or not _positions(run.model):
        return loader
    dummy = loader.dummy_batch().tensors
    if not loader.source.padding(dummy) and dummy.keys() - {"pixel_values", "labels"}:
        return loader  # Each length would be a shape of its own.
    return replace(loader, buckets=replace(_buckets(run), is_binding=False))


def _buckets(run: Run) -> Buckets:
    positions = _positions(run.model)
    limits = {positions, min(run.task_info.max_length, positions)} if run.task_info else {positions}
    return Buckets(tuple(sorted(limits)), -(-run.sampler.batch_size // run.mesh.ranks.world_size))


def _positions(model: nn.Module) -> int:
    """Returns the length that any record may be padded to, or 0 if the model does not tell."""
    limits = [
        position_limit(module, module.config) or sys.maxsize
        for module in model.modules()
        if isinstance(module, PreTrainedModel)
    ]
    prompt = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0
    return min(limits) - prompt if limits else 0
