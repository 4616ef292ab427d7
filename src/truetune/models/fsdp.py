"""Shards a model with FSDP2, and runs it with its weights gathered."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from truetune.backend import torch_private
from truetune.backend.parameters import declare_gathered
from truetune.distributed.mesh import Mesh
from truetune.errors import InputError
from truetune.models.fsdp_groups import IntegersStayFrozen, adapt_unit, reduce_unused_gradients
from truetune.models.half_weights import DTYPES, multiplied_weights
from truetune.models.lazy_weights import holders_of_weights, materialize
from truetune.settings.distributed import Sharding
from truetune.settings.groups import Precision

T = TypeVar("T")
_ROOT = "_truetune_root"


class _Root(nn.Module):
    """FSDP2 acts in `forward`, so this module makes any use of the model a forward pass.

    It refuses a model that changes in place a view which one of the units returned. That drops the
    hook by which FSDP2 gathers the unit's weights for the backward pass. FSDP2 warns of every view,
    though nearly all, like T5's position bias, are only read.
    """

    def __init__(self, model: nn.Module, device: torch.device, units: list[nn.Module]) -> None:
        super().__init__()
        self.model, self.device = model, device
        self._views: list[tuple[nn.Module, torch.Tensor, int]] | None = None
        for unit in units:
            unit.register_forward_hook(self._record_views)
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")

    def _record_views(self, unit: nn.Module, _: Any, output: Any) -> None:
        if self._views is not None:
            self._views += [
                (unit, tensor, torch_private.version_of(tensor))
                for tensor in torch_private.tensors_in(output)
                if tensor.requires_grad and torch_private.is_view(tensor)
            ]

    def forward(self, use: Callable[[], T]) -> T:
        self._views = []
        try:
            result = use()
        finally:
            views, self._views = self._views, None
        for unit, view, version in views:
            if torch_private.version_of(view) != version:
                name = type(unit).__name__.removeprefix("FSDP")
                raise InputError(
                    f"The model changes the output of {name} in place, and FSDP2 cannot follow "
                    "that. Name a class that contains the change in "
                    "--fsdp_transformer_layer_cls_to_wrap, or leave out --fsdp."
                )
        return result


def device_of(model: nn.Module) -> torch.device:
    """Gives the device that the model computes on. Offloaded weights lie elsewhere."""
    root = vars(model).get(_ROOT)
    return next(model.parameters()).device if root is None else root.device


def with_root(model: nn.Module) -> nn.Module:
    """Gives the module that holds all of FSDP2's units, or the model if it is not sharded."""
    return vars(model).get(_ROOT, model)


def with_gathered_weights(model: nn.Module, use: Callable[[], T]) -> T:
    """Calls `use` with the model ready to run. If it is sharded, all ranks must do the same."""
    root = vars(model).get(_ROOT)
    if root is None:
        return use()
    result = root(use)
    if not torch.is_grad_enabled():  # No backward pass will free the weights.
        for unit in fsdp_units(root):
            unit.reshard()
    return result


@contextmanager
def reducing_gradients(model: nn.Module) -> Iterator[None]:
    """Lets FSDP2 reduce the clipped sums in `.grad`, even if some ranks have none."""
    units = fsdp_units(vars(model)[_ROOT])
    for unit in units:
        reduce_unused_gradients(unit, True)
    yield
    for unit in units:
        reduce_unused_gradients(unit, False)


def apply_fsdp(
    model: nn.Module,
    mesh: Mesh,
    sharding: Sharding,
    is_private: bool,
    precision: Precision = "fp32",
) -> None:
    """Shards the model one unit at a time. Of a lazy weight, only this rank's rows are read."""
    _require_shardable(model)
    pins = mesh.ranks.device.type == "cuda"
    offload = CPUOffloadPolicy(pin_memory=pins) if sharding.offloads else OffloadPolicy()
    units = _units(model, sharding.unit_classes)
    multiplied = multiplied_weights(model) if precision != "fp32" else ()
    halves = {place for _, holders in multiplied for place in holders}
    root = _Root(model, mesh.ranks.device, units)
    for unit in (*units, root):
        materialize(unit, own_rows=mesh.own_rows)
        frees = sharding.frees_after_forward and unit is not root
        with IntegersStayFrozen():
            sharded: Any = fully_shard(
                unit, mesh=mesh.shards, reshard_after_forward=frees, offload_policy=offload
            )
        sharded.set_gradient_divide_factor(1)  # A step divides once, when it is complete.
        sharded.set_force_sum_reduction_for_comms(True)
        # Ranks may use different experts. A private pass leaves FSDP2 no gradient to add up.
        reduce_unused_gradients(sharded, not is_private)
        adapt_unit(sharded, halves, DTYPES[precision])
    vars(model)[_ROOT] = root
    with torch.no_grad():
        root(lambda: None)  # FSDP2 learns which unit is the root.
    gathered = gather_each_unit(model, fsdp_units(root))
    for name, weight in model.named_parameters():
        if weight.requires_grad:  # A gradient is added up in fp32, however its weight is gathered.
            gathered[name].grad_dtype = weight.dtype
    declare_gathered(model, gathered)


def _units(model: nn.Module, classes: tuple[str, ...]) -> list[nn.Module]:
    """Lists inner units first. One that shares a weight with the rest is left to the root."""
    own = {name for m in model.modules() for name in getattr(m, "_no_split_modules", None) or ()}
    present = {type(module).__name__ for module in model.modules()}
    if missing := [name for name in classes if name not in present]:
        raise InputError(
            f"--fsdp_transformer_layer_cls_to_wrap: the model has no {missing[0]}. "
            f"Its blocks are: {', '.join(sorted(own & present)) or 'not named'}."
        )
    listed = (m for m in model.modules() if isinstance(m, nn.ModuleList))
    wanted = set(classes) or own & present or {type(m).__name__ for each in listed for m in each}
    everywhere = holders_of_weights(model)
    return [
        unit
        for unit in reversed(list(model.modules()))
        if type(unit).__name__ in wanted
        and all(len(at) == len(everywhere[w]) for w, at in holders_of_weights(unit).items())
    ]


def _require_shardable(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if weight.ndim == 0:
            raise InputError(f"FSDP2 cannot shard {name}, which has no axis. Leave out --fsdp.")
    for module in model.modules():
        if getattr(module, "layerdrop", 0):
            raise InputError(
                f"{type(module).__name__} skips layers at random, which sharded ranks cannot do "
                "each on their own. Add --disable_dropout, or set its layerdrop to 0."
            )


def fsdp_units(root: nn.Module) -> list[FSDPModule]:
    return [module for module in root.modules() if isinstance(module, FSDPModule)]


def gather_each_unit(model: nn.Module, units: list[FSDPModule]) -> dict[str, nn.Parameter]:
    """A collective. Gives the whole weights, which FSDP2 keeps for good and only refills."""
    found: dict[str, nn.Parameter] = {}
    for unit in units:
        unit.unshard()
        found |= {n: w for n, w in model.named_parameters() if not isinstance(w, DTensor)}
        unit.reshard()
    return {name: found[name] for name, _ in model.named_parameters()}
