"""Finds the mesh of a model that the user's script has wrapped in DDP or sharded with FSDP2."""

from collections.abc import Sized
from typing import Any, cast

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Subset

from truetune.backend.parameters import declare_gathered
from truetune.distributed.mesh import Mesh
from truetune.distributed.process_group import Ranks
from truetune.errors import PrivacyError
from truetune.models.fsdp import fsdp_units, gather_each_unit

_OPACUS_WRAPPER = "DifferentiallyPrivateDistributedDataParallel"
_BY_ROWS = ((Shard(0),), (Replicate(), Shard(0)))


def without_ddp(module: nn.Module) -> nn.Module:
    """Gives the model inside torch's DDP or Opacus's."""
    is_wrapper = isinstance(module, DistributedDataParallel)
    return module.module if is_wrapper or type(module).__name__ == _OPACUS_WRAPPER else module  # type: ignore[return-value]


def mesh_of(module: nn.Module) -> Mesh:
    """A collective. A model that is neither wrapped nor sharded belongs to its process alone."""
    units = fsdp_units(module)
    if without_ddp(module) is module and not units:
        return Mesh()
    if units:
        return _sharded(module, units)
    device = next(module.parameters()).device
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), device=device)
    if dist.get_world_size(getattr(module, "process_group", None)) != ranks.world_size:
        raise PrivacyError("The model's DDP spans only some ranks. Leave out process_group.")
    return Mesh(ranks, replicas=dist.group.WORLD)


def require_same_on_all(ranks: Ranks, dataset: Any, **settings: Any) -> None:
    """A collective. Ranks split the records by index, so each must number them alike."""
    settings["number of records"] = len(cast(Sized, dataset))
    chosen = []
    while isinstance(dataset, Subset):
        chosen.append(hash(tuple(map(int, dataset.indices))))
        dataset = dataset.dataset
    settings["choice of records (seed random_split)"] = chosen
    for theirs in ranks.all_gather(settings):
        if differing := [name for name in settings if theirs[name] != settings[name]]:
            raise PrivacyError(
                f"The ranks differ in their {differing[0]}. Give each the whole data set and the "
                "same arguments: make_private splits every batch between them."
            )


def _sharded(model: nn.Module, units: list[FSDPModule]) -> Mesh:
    for unit in units:
        unit.reshard()
    weights: dict[str, Any] = dict(model.named_parameters())
    device_mesh: Any = getattr(next(iter(weights.values())), "device_mesh", None)
    for name, weight in weights.items():
        is_by_rows = isinstance(weight, DTensor) and weight.placements in _BY_ROWS
        is_on_the_mesh = is_by_rows and weight.device_mesh == device_mesh
        if not is_on_the_mesh or device_mesh.size() != dist.get_world_size():
            raise PrivacyError(
                f"{name} is not sharded by rows over all the ranks. Call fully_shard on the whole "
                "model last, with one mesh and the default placement."
            )
    gathered = gather_each_unit(model, units)
    declare_gathered(model, gathered)
    device = next(iter(gathered.values())).device
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), device=device)
    if device_mesh.ndim == 1:
        return Mesh(ranks, device_mesh)
    return Mesh(ranks, device_mesh[device_mesh.mesh_dim_names[1]], device_mesh.get_group(0))
