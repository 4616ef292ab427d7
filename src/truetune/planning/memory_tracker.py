"""Counts what a rank holds and sends, operator by operator.

torch's own tracker does not serve: it is a mode that the engine steps out of, and it patches
storages for the whole process.
"""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truetune.backend import torch_private
from truetune.distributed.mesh import local_shard


class Kind(StrEnum):
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer state"
    GATHERED = "gathered weights"
    ACTIVATIONS = "activations"
    WORKING = "working memory"


SHARDED = (Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER)
# Which argument is the whole tensor, and how often it goes round the ring of ranks.
_COLLECTIVES = {"_allgather_base_": (0, 1), "_reduce_scatter_base_": (1, 1), "allreduce_": (0, 2)}


@dataclass
class _Block:
    """One storage. Its kind may be known only later, as a gradient's is."""

    storage: "weakref.ref[torch.UntypedStorage]"
    kind: Kind
    size: int = 0


class MemoryTracker:
    def __init__(self) -> None:
        self.sent = 0.0
        self._blocks: dict[int, _Block] = {}
        self._changes: list[tuple[_Block, int]] = []
        self._filled: dict[int, _Block] = {}  # FSDP2 empties these with no operator

    def declare(self, kind: Kind, tensors: Iterable[Tensor | None]) -> None:
        for tensor in tensors:
            if tensor is not None:
                self._see(local_shard(tensor), kind).kind = kind

    def watch(self, op: Any, args: Any, result: Any) -> None:
        if op.namespace == "c10d":
            self._note_traffic(op, args)
            return
        if op.is_view:
            return
        for block in list(self._filled.values()):
            self._measure(block)
        is_forward = torch.is_grad_enabled() and torch_private.running_backward_node() is None
        for output in result if isinstance(result, list | tuple) else (result,):
            if isinstance(output, Tensor):
                self._see(output, Kind.ACTIVATIONS if is_forward else Kind.WORKING)

    def peak(self, left_out: Iterable[Kind] = ()) -> Counter[Kind]:
        """Returns the bytes of each kind at the moment when their sum was largest."""
        changes = [(b.kind, size) for b, size in self._changes if b.kind not in left_out]
        totals = list(accumulate(size for _, size in changes))
        held: Counter[Kind] = Counter()
        for kind, size in changes[: totals.index(max(totals)) + 1]:
            held[kind] += size
        return held

    def _see(self, tensor: Tensor, kind: Kind) -> _Block:
        storage = tensor.untyped_storage()
        if (block := self._blocks.get(key := id(storage))) is None:
            reference = weakref.ref(storage, lambda _: self._measure(self._blocks.pop(key)))
            block = self._blocks[key] = _Block(reference, kind)
        self._measure(block)
        return block

    def _measure(self, block: _Block) -> None:
        size = 0 if (storage := block.storage()) is None else storage.size()
        if size != block.size:
            self._changes.append((block, size - block.size))
            block.size = size
        if size and block.kind == Kind.GATHERED:
            self._filled[id(block)] = block
        else:
            self._filled.pop(id(block), None)

    def _note_traffic(self, op: Any, args: Any) -> None:
        place, rounds = _COLLECTIVES.get(op.overloadpacket.__name__, (0, 0))
        group = next(each for each in args if isinstance(each, torch.ScriptObject))
        ranks = dist.ProcessGroup.unbox(group).size()
        size = sum(tensor.nbytes for tensor in torch_private.tree_leaves(args[place]))
        self.sent += rounds * size * (ranks - 1) / ranks
