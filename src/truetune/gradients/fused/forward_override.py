"""Replaces the `forward` of layers of known classes with a quicker one, for one pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from truetune.backend import torch_private

# A class, by module and name, as the engine imports neither peft nor transformers.
Kind = tuple[str, str]
# From a layer and its one input, the output; or None for the layer's own code.
Overrides = Mapping[Kind, Callable[[Any, Tensor], Tensor | None]]


def kind_of(module: nn.Module) -> Kind:
    return type(module).__module__, type(module).__qualname__


def is_unpatched(module: nn.Module) -> bool:
    """Tells whether nobody has replaced its `forward`, in the instance or in the class."""
    own = vars(module).get("forward")
    is_original = is_written_in(type(module).forward, type(module).__module__)
    return is_original and (own is None or type(own) is _ForwardOverride)


def is_written_in(function: Any, module_name: str) -> bool:
    """This goes by the function's globals, which `functools.wraps` does not copy."""
    return getattr(function, "__globals__", {}).get("__name__") == module_name


@contextmanager
def override_forwards(model: nn.Module, overrides: Overrides) -> Iterator[None]:
    """This must span the backward pass too, in which checkpointing runs layers again."""
    found = [
        (vars(module), _ForwardOverride(module, forward))
        for module in model.modules()
        if (forward := overrides.get(kind_of(module))) and is_unpatched(module)
    ]
    try:
        for attributes, override in found:
            attributes.setdefault("forward", override)
        yield
    finally:
        for attributes, override in found:
            if attributes.get("forward") is override:
                del attributes["forward"]


class _ForwardOverride:
    __slots__ = ("_forward", "_layer", "_was_watched")

    def __init__(self, layer: nn.Module, forward: Callable[[Any, Tensor], Tensor | None]) -> None:
        self._layer, self._forward, self._was_watched = layer, forward, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 1 and not kwargs and not torch_private.is_transforming()
        if is_usual and not self._is_watched():
            result = self._forward(self._layer, args[0])
            if result is not None:
                return result
        return type(self._layer).forward(self._layer, *args, **kwargs)

    def _is_watched(self) -> bool:
        """The answer is kept: checkpointing must run the same code once the watcher has gone."""
        is_watched = self._was_watched or _has_a_foreign_mode() or _has_hooks_inside(self._layer)
        self._was_watched |= is_watched and torch.is_grad_enabled()
        return is_watched

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer gets its own code."""
        return getattr, (self._layer, "forward")


def _has_a_foreign_mode() -> bool:
    homes = (type(mode).__module__ for mode in torch_private.function_modes())
    return not all(home.startswith(("truetune.", "torch.utils._device")) for home in homes)


def _has_hooks_inside(layer: nn.Module) -> bool:
    parts = torch_private.registries(layer)[2].values()
    return any(
        p is not None and (torch_private.has_hooks(p) or _has_hooks_inside(p)) for p in parts
    )
