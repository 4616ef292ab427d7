"""Makes inputs that hold no data, for trials whose outcome no record may decide."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.backend.batch import Batch

_ORDINARY_TOKENS = range(4, 64)  # special tokens mostly lie below or far above
_SHORT = 5


@dataclass(frozen=True)
class DummyInputs:
    """Makes batches from the names, shapes and dtypes of other batches, never from their values."""

    tokens: range
    stop_token: int | None = None  # some classifiers pool at it

    @classmethod
    def for_model(cls, model: nn.Module) -> "DummyInputs":
        inner = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
        config = inner.config.get_text_config() if inner else None
        tables = (m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding))
        size = getattr(config, "vocab_size", None) or min(tables, default=2)
        stop = getattr(config, "eos_token_id", None)
        tokens = range(_ORDINARY_TOKENS.start, min(size, _ORDINARY_TOKENS.stop)) or range(size)
        return cls(tokens, stop if isinstance(stop, int) and 0 <= stop < size else None)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """The rows differ from one another, and some are partly masked."""
        generator = torch.Generator().manual_seed(0)
        with torch.device("cpu"):
            return {
                name: self._values(name, like, generator).to(like) for name, like in batch.items()
            }

    def short_example(self, batch: Batch, per_token: Collection[str]) -> dict[str, Tensor]:
        """One row, in which the inputs named in `per_token` have a few tokens."""
        example = {name: each[:1] for name, each in batch.items()}
        for name in per_token:
            example[name] = example[name].new_zeros(*example[name].shape[:-1], _SHORT)
        return self(example)

    def _values(self, name: str, like: Tensor, generator: torch.Generator) -> Tensor:
        shape = like.shape
        rows = torch.arange(len(like)).view(-1, *[1] * (like.ndim - 1))
        positions = torch.arange(shape[-1]).expand(shape).clone() if like.ndim > 1 else rows * 0
        if name == "attention_mask" and like.ndim > 1:
            return positions < shape[-1] - rows % 3 * (shape[-1] // 4)
        if "mask" in name or like.dtype is torch.bool:
            return torch.ones(shape)
        if like.is_floating_point():
            return torch.rand(shape, generator=generator)
        if name.endswith("input_ids"):
            ids = torch.randint(self.tokens.start, self.tokens.stop, shape, generator=generator)
            if self.stop_token is not None:
                ids[..., -1] = self.stop_token
            return ids
        if name == "labels":  # these two are valid as classes and as tokens
            return (positions + rows) % 2
        return positions if name == "position_ids" else torch.zeros(shape)
