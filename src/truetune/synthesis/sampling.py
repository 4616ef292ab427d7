"""Samples rows from a model. It reads the saved folder and the flags, and never a record."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import Cache, GenerationConfig

from truetune.backend.architectures import unwrapped
from truetune.backend.rng import seeded
from truetune.errors import TrainingError
from truetune.gradients.fused.cpu_matmul import quick_products
from truetune.models.for_inference import LoadedModel
from truetune.models.generate import encode_prompt
from truetune.models.objectives.task_loss import ComputeContext
from truetune.settings.synthesize import SynthesisSettings
from truetune.tasks.synthesis import RowFormat
from truetune.tasks.text_generation import stop_tokens

Row = dict[str, str]  # by the columns' keys

_TOKENS_AT_A_TIME = 4
_FIRST_BATCH, _LARGEST_BATCH, _TOKENS_IN_A_BATCH = 32, 512, 16_384
_MOST_DRAWS_FOR_A_ROW, _FEWEST_DRAWS = 20, 200


def quotas(counts: Mapping[str, float], rows: int) -> dict[str, int]:
    """Divides the rows in proportion to `counts`, by the method of largest remainders."""
    exact = {label: rows * count / sum(counts.values()) for label, count in counts.items()}
    whole = {label: int(share) for label, share in exact.items()}
    by_remainder = sorted(exact, key=lambda label: whole[label] - exact[label])
    return whole | {label: whole[label] + 1 for label in by_remainder[: rows - sum(whole.values())]}


class RowSampler:
    def __init__(
        self,
        saved: LoadedModel,
        asked: SynthesisSettings,
        computing: ComputeContext,
        size: int | None,
    ) -> None:
        """`size` is the most rows in a batch. By default the rows' lengths so far decide."""
        assert saved.task_info.table
        saved.require_generation()
        self._saved, self._computing, self._size = saved, computing, size
        self._format = RowFormat(saved.task_info.table.columns)
        self._stops = stop_tokens(model := unwrapped(saved.model))
        # A model's own config may penalise repeated words, which records are full of.
        model.generation_config = GenerationConfig(
            do_sample=True,
            temperature=asked.temperature,
            top_p=asked.top_p,
            top_k=0,
            eos_token_id=self._stops,
            pad_token_id=saved.tokenizer.pad_token_id,
            return_dict_in_generate=True,
            use_cache=True,
        )
        self.draws, self._tokens = Counter[str](), 0
        self.given_up: list[str] = []  # labels

    def rows(self, count: int, seed: int, advance: Callable[[int], None]) -> list[Row]:
        """Each label gets its quota. If too few of its rows parse, the others take the rest."""
        counts, rows = dict(self._saved.task_info.label_counts or {"": 1}), list[Row]()
        with seeded(seed):
            while len(rows) < count:
                if not any(counts.values()):
                    raise TrainingError(
                        f"Only {len(rows):,} of {self.draws.total():,} rows were whole, so the "
                        "model has not learnt their form. It is saved, but no row was written. "
                        "Train for longer, with fewer --columns, or with a higher --max_length."
                    )
                for label, quota in quotas(counts, count - len(rows)).items():
                    for batch in self._batches(label, quota):
                        rows += batch
                        advance(len(batch))
                counts = {label: n for label, n in counts.items() if label not in self.given_up}
        random.Random(seed).shuffle(rows)
        return rows

    def _batches(self, label: str, quota: int) -> Iterator[list[Row]]:
        """A batch has one label, so its prompts need no padding."""
        prompt, done = encode_prompt(self._saved, self._format.prompt(label)), 0
        earlier = self.draws[label]
        while done < quota:
            if self.draws[label] - earlier > max(_MOST_DRAWS_FOR_A_ROW * done, _FEWEST_DRAWS):
                self.given_up.append(label)
                return
            self.draws[label] += (size := min(self._batch_size(), quota - done))
            parsed = (self._format.parsed(label, text) for text in self._written(prompt, size))
            done += len(batch := list(filter(None, parsed)))
            yield batch

    def _batch_size(self) -> int:
        """A batch's last steps have few rows, and are slow for each, so batches should be large."""
        if self._size or not self._tokens:
            return self._size or _FIRST_BATCH
        fitting = _TOKENS_IN_A_BATCH * self.draws.total() // self._tokens
        return max(min(fitting, _LARGEST_BATCH), 1)

    @torch.no_grad()
    def _written(self, prompt: list[int], size: int) -> list[str]:
        """Gives the texts that end within the length of training.

        transformers goes on computing a finished row, so we take those out every few tokens.
        """
        model, tokenizer = self._saved.model, self._saved.tokenizer
        ids, cache, texts = torch.tensor([prompt] * size, device=model.device), None, []
        self._tokens += ids.numel()
        stops = torch.tensor(self._stops, device=model.device)

        def write() -> object:
            with quick_products(model):
                return model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=min(room, _TOKENS_AT_A_TIME),
                    **({} if cache is None else {"cache": cache}),
                )

        while len(ids) and (room := self._saved.task_info.max_length - ids.size(1)) > 0:
            output: Any = self._computing.of(model, write)
            self._tokens += output.sequences.numel() - ids.numel()
            written = output.sequences[:, len(prompt) :]
            has_ended = torch.isin(written, stops).any(1)
            texts += tokenizer.batch_decode(written[has_ended], skip_special_tokens=True)
            going: Any = (~has_ended).nonzero()[:, 0]
            ids, cache = output.sequences[going], output.cache
            if not isinstance(cache, Cache) or not len(ids):  # The next call reads the ids anew.
                cache = None
            elif has_ended.any():
                cache.reorder_cache(going)
        return texts
