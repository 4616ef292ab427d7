"""Which ranks share one copy of the weights and which hold others, and sums over those ranks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from truetune.backend.precision import sum_of_squares
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError
from truetune.settings.distributed import Sharding

_BUCKET_ELEMENTS = 1 << 22
# torch 2.13 renamed it, and warns of the old name.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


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


def _buckets(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """A large tensor gets a bucket to itself, so that it is not copied."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if bucket and size + tensor.numel() > _BUCKET_ELEMENTS:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.numel()
    if bucket:
        yield bucket


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def add_over_replicas(totals: Mapping[str, Tensor], mesh: Mesh) -> None:
    """Afterwards every copy of the model holds the sum of all copies' `totals`."""
    if mesh.replicas is None:
        return
    for bucket in _buckets(totals):
        parts = [local_shard(total) for total in bucket.values()]
        flat = _joined([part.flatten() for part in parts], 0)
        dist.all_reduce(flat, group=mesh.replicas)
        for part, summed in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
            part.copy_(summed.view_as(part))


def add_into_shards(
    totals: Mapping[str, Tensor], mesh: Mesh, write: Callable[[Tensor, str], None]
) -> None:
    """Adds what each rank has to the sharded `totals`. No rank holds more than a bucket of it.

    `write` is given zeros of a whole tensor's shape, with its name, and adds this rank's share.
    """
    assert mesh.shards is not None
    count, device = mesh.shard_count, mesh.ranks.device
    for bucket in _buckets(totals):
        by_rank = []
        for name, total in bucket.items():
            rows = -(-len(total) // count) * count
            padded = torch.zeros(rows, *total.shape[1:], dtype=total.dtype, device=device)
            write(padded[: len(total)], name)
            by_rank.append(padded.view(count, -1))
        sent = _joined(by_rank, 1)
        ours = torch.empty_like(sent[0])
        _reduce_scatter(ours, sent.flatten(), group=mesh.shards.get_group())
        pieces = ours.split([each.shape[1] for each in by_rank])
        for total, piece in zip(bucket.values(), pieces, strict=True):
            part = local_shard(total)
            part += piece[: part.numel()].view_as(part).to(part.device)


def norm_of(tensors: Mapping[str, Tensor], mesh: Mesh) -> float:
    """Returns the norm of all `tensors` together, once every copy of the model holds the same."""
    parts = (local_shard(tensor) for tensor in tensors.values())
    each = [sum_of_squares(part[None]) for part in parts if part.numel()]
    squares = torch.cat(each).double().sum().item() if each else 0.0
    copies = mesh.ranks.world_size // mesh.shard_count
    return (mesh.ranks.all_reduce_sum(squares)[0] / copies) ** 0.5
