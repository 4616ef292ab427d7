"""Which ranks share one copy of the weights, and which hold other copies."""

from dataclasses import dataclass, field

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from truetune.distributed.process_group import Ranks
from truetune.errors import InputError
from truetune.settings.distributed import Sharding


@dataclass(frozen=True)
class Mesh:
    ranks: Ranks = field(default_factory=Ranks)
    shards: DeviceMesh | None = None  # the ranks that hold one copy between them
    replicas: dist.ProcessGroup | None = None  # the ranks that hold the same part as this one

    @classmethod
    def of(cls, ranks: Ranks, sharding: Sharding | None) -> "Mesh":
        if ranks.is_simulated:
            return cls(ranks)
        if sharding is None:
            return cls(ranks, None, dist.group.WORLD if ranks.world_size > 1 else None)
        size = ranks.local_world_size if sharding.within_nodes else ranks.world_size
        if sharding.within_nodes and len(set(ranks.all_gather(size))) > 1:
            raise InputError("hybrid_shard needs the same number of processes on every node.")
        if size == ranks.world_size:
            return cls(ranks, init_device_mesh(ranks.device.type, (size,)))
        names = ("replicas", "shards")
        mesh = init_device_mesh(
            ranks.device.type, (ranks.world_size // size, size), mesh_dim_names=names
        )
        return cls(ranks, mesh["shards"], mesh["replicas"].get_group())

    @property
    def shard_count(self) -> int:
        return 1 if self.shards is None else self.shards.size()

    def own_rows(self, rows: int) -> range:
        """Returns the rows of a tensor that FSDP2 gives to this rank. There may be none."""
        each = -(-rows // self.shard_count)
        start = 0 if self.shards is None else each * self.shards.get_local_rank()
        return range(min(start, rows), min(start + each, rows))

    def first_coordinate(self, tensor: Tensor) -> int:
        """Returns where this rank's part starts, in the row-major order of the whole tensor."""
        if self.shards is None:
            return 0
        return self.own_rows(len(tensor)).start * tensor.shape[1:].numel()


def local_shard(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a weight or gradient, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """A collective, for a tensor that is sharded."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
