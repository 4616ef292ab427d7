"""Undo the padding of a batch whose collator we cannot see."""

from collections.abc import Sequence

from torch import Tensor

from truetune.backend.batch import Batch, pick, size_of

_MASK_NAMES = ("attention_mask", "mask")


class Unpadding:
    """Picks rows as a collator would have padded them, going by the batch's mask."""

    def __init__(self, batch: Batch, trims: bool = True) -> None:
        self._batch = batch
        self._mask = _padding_mask(batch) if trims else None
        self._padded = [] if self._mask is None else _padded_like(batch, self._mask)

    @property
    def sizes(self) -> list[int]:
        return [1] * size_of(self._batch) if self._mask is None else self._mask.sum(1).tolist()

    def __call__(self, examples: Sequence[int]) -> Batch:
        picked = pick(self._batch, examples)
        if self._mask is None:
            return picked
        used = self._mask[list(examples)].any(0).nonzero()
        span = slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(None)
        return picked | {name: picked[name][:, span] for name in self._padded}


def _padding_mask(batch: Batch) -> Tensor | None:
    """None also if no example fills the batch: a fixed length is then part of each example."""
    mask = next((batch[name] for name in _MASK_NAMES if name in batch), None)
    if mask is None or mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all():
        return None
    return mask.bool() if mask.bool().all(1).any() else None


def _padded_like(batch: Batch, mask: Tensor) -> list[str]:
    """Tensors as long as the mask that hold one filler value wherever it is off."""
    return [
        name
        for name, tensor in batch.items()
        if tensor.shape[:2] == mask.shape and len(tensor[~mask.to(tensor.device)].unique()) <= 1
    ]
