"""The weights of a model that FSDP2 has sharded.

Autograd never sees the shards: it accumulates into whole weights that FSDP2 fills for each pass.
Gradients are taken there, before FSDP2 could add up those of different ranks' examples.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from torch import nn

from truetune.errors import InputError, TrainingError

_GATHERED: WeakKeyDictionary[nn.Module, dict[str, nn.Parameter]] = WeakKeyDictionary()


class CollectiveDesyncError(TrainingError):
    """A pass failed half way through its collectives, so no rank can take another."""


class RefusedInPass(CollectiveDesyncError, InputError):
    """It failed because the model cannot be used as given."""


def declare_gathered(model: nn.Module, weights: dict[str, nn.Parameter]) -> None:
    """The caller keeps the ranks in step: each must take as many passes as the others."""
    _GATHERED[model] = weights


def is_sharded(model: nn.Module) -> bool:
    return model in _GATHERED


@contextmanager
def ending_the_job_on_error(model: nn.Module) -> Iterator[None]:
    """For a pass. If the model is sharded, an error becomes one that no caller recovers from."""
    try:
        yield
    except Exception as error:
        if not is_sharded(model):
            raise
        if isinstance(error, InputError):
            raise RefusedInPass(str(error)) from error
        raise CollectiveDesyncError(f"{type(error).__name__}: {error}") from error


def gathered_weights(model: nn.Module) -> list[nn.Parameter]:
    return list(_GATHERED.get(model, {}).values())


def unsharded_params(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trainable weights, as autograd meets them."""
    weights = _GATHERED.get(model) or dict(model.named_parameters())
    return {name: weight for name, weight in weights.items() if weight.requires_grad}
