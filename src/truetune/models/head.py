"""Makes a model ready for a private head, which is fitted on the inputs of its output layer.

Only weights and the config change, so plain transformers computes the same on the saved model.
"""

import copy
import json
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from truetune.backend.architectures import unwrapped
from truetune.errors import InputError
from truetune.models.source import ModelSource


class _Dense(NamedTuple):
    """The layer before a text classifier's output layer."""

    path: str
    # An input, times the gain plus the offset, stays where the activation is nearly linear.
    gain: float
    offset: float


_BEFORE_TANH, _BEFORE_RELU = (0.1, 0.0), (1.0, 4.0)
_DENSE_LAYERS = {
    "BertForSequenceClassification": _Dense("bert.pooler.dense", *_BEFORE_TANH),
    "RobertaForSequenceClassification": _Dense("classifier.dense", *_BEFORE_TANH),
    "XLMRobertaForSequenceClassification": _Dense("classifier.dense", *_BEFORE_TANH),
    "CamembertForSequenceClassification": _Dense("classifier.dense", *_BEFORE_TANH),
    "MPNetForSequenceClassification": _Dense("classifier.dense", *_BEFORE_TANH),
    "AlbertForSequenceClassification": _Dense("albert.pooler", *_BEFORE_TANH),
    "DistilBertForSequenceClassification": _Dense("pre_classifier", *_BEFORE_RELU),
    "ElectraForSequenceClassification": _Dense("classifier.dense", *_BEFORE_RELU),
    "DebertaV2ForSequenceClassification": _Dense("pooler.dense", *_BEFORE_RELU),
}
# Their layers have a query, a key, a value, an output and two feed-forward products, in that order.
_CAN_POOL = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet")
_POOLING_GAIN = 64  # The first token's own state, which is added to the mean, then hardly counts.


def output_layer(model: nn.Module) -> nn.Linear | None:
    """Gives the one linear layer outside the model's body that has an output for each label."""
    inner = unwrapped(model)
    bodies = [each for each in inner.children() if isinstance(each, PreTrainedModel)]
    in_a_body = {module for body in bodies for module in body.modules()}
    found = [
        layer
        for name, layer in inner.named_modules()
        if isinstance(layer, nn.Linear)
        and layer.out_features == inner.config.num_labels
        and layer not in in_a_body
        and "original_module" not in name  # peft trains a copy in its place.
    ]
    return found[-1] if found else None


def head_layers(model: nn.Module) -> list[nn.Module]:
    """Gives the output layer and any that `set_dense_layer` set, which the steps leave alone."""
    inner = unwrapped(model)
    if (layer := output_layer(model)) is None:
        raise InputError(
            f"{type(inner).__name__} has no linear output layer, so it cannot have a private head. "
            "Add --private_head False."
        )
    dense = _DENSE_LAYERS.get(type(inner).__name__)
    return [layer, *([inner.get_submodule(dense.path)] if dense else [])]


def was_trained_to_pool(source: ModelSource, config: PreTrainedConfig) -> bool:
    """Whether this is a sentence-transformers model that stands for a text by its tokens' mean."""
    path = source.file("1_Pooling/config.json") if config.model_type in _CAN_POOL else None
    if path is None:
        return False
    pooling = json.loads(path.read_bytes())
    return bool(pooling.get("pooling_mode_mean_tokens")) or pooling.get("pooling_mode") == "mean"


def with_pooling_layer(config: PreTrainedConfig) -> PreTrainedConfig:
    """transformers' classifiers read the first token, so one more layer must put the mean there."""
    config = copy.deepcopy(config)
    config.num_hidden_layers += 1
    return config


def set_pooling_layer(model: PreTrainedModel) -> nn.Module:
    """Makes the last layer attend evenly to all tokens, and hand on their normalised mean."""
    layers = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
    layer, width = layers[-1], model.config.hidden_size
    linears = [each for each in layer.modules() if isinstance(each, nn.Linear)]
    for linear, gain in zip(linears, (0, 0, 1, _POOLING_GAIN, 0, 0), strict=True):
        _assign(linear, gain * torch.eye(*linear.weight.shape), 0)
    for norm in (each for each in layer.modules() if isinstance(each, nn.LayerNorm)):
        _assign(norm, torch.ones(width), 0)
    return layer


def set_dense_layer(model: PreTrainedModel) -> str | None:
    """Makes the layer before the output layer hand on its input, and returns that layer's name.

    With random weights it would scramble the features, and BERT's pretrained one saturates.
    """
    if (dense := _DENSE_LAYERS.get(type(model).__name__)) is None:
        return None
    layer: Any = model.get_submodule(dense.path)
    _assign(layer, dense.gain * torch.eye(*layer.weight.shape), dense.offset)
    return dense.path


def _assign(layer: nn.Module, weight: Tensor, bias: float) -> None:
    """The old weights may still lie in their file, where they cannot be written."""
    layer.weight = nn.Parameter(weight)
    layer.bias = nn.Parameter(torch.full(weight.shape[:1], float(bias)))
