"""Models that come with their own code, which runs only under `--trust_remote_code`."""

from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from truetune.errors import InputError
from truetune.models.source import ModelSource


def auto_map_of(config: PreTrainedConfig) -> dict[str, Any]:
    """For each of transformers' auto classes, the model's own class."""
    return getattr(config, "auto_map", None) or {}


def has_remote_code(model: Any) -> bool:
    return isinstance(model, PreTrainedModel) and model._auto_class is not None


def untrusted(name: str) -> InputError:
    return InputError(
        f"{name} needs its own Python code to be run. Read that code, then add --trust_remote_code."
    )


def remote_class(source: ModelSource, config: PreTrainedConfig, auto_class: str) -> Any:
    """Saving a model of this class also saves its code.

    It is not added to transformers' tables, where a later load would find it without any trust.
    """
    if not source.trust_remote_code:
        raise untrusted(source.name)
    reference = auto_map_of(config)[auto_class]
    found: Any = get_class_from_dynamic_module(reference, source.name, revision=source.commit)
    found.register_for_auto_class(auto_class)
    return add_generation_mixin_to_remote_model(found)
