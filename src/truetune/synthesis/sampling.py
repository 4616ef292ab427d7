"""Samples rows from a model. It reads the saved folder and the flags, and never a record."""

import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)

from truetune.backend.architectures import mixes_cached_rows, unwrapped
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
_FIRST_LENGTH, _TOKENS_IN_A_BATCH = 48, 16_384
_FIRST_ROUND, _LARGEST_ROUND = 64, 4096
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
        """`size` is the most rows in a batch. By default their length decides."""
        assert saved.task_info.table
        saved.require_generation()
        self._saved, self._computing, self._size = saved, computing, size
        self._format = RowFormat(saved.task_info.table.columns)
        self._stops = stop_tokens(model := unwrapped(saved.model))
        # A model's own config may penalise repeated words, which records are full of.
        model.generation_config = GenerationConfig(
            do_sample=False,
            eos_token_id=self._stops,
            pad_token_id=saved.tokenizer.pad_token_id,
            return_dict_in_generate=True,
            use_cache=not mixes_cached_rows(model.config),
        )
        self._takes_cache = "cache" in inspect.signature(model.forward).parameters
        nucleus = [TopPLogitsWarper(asked.top_p)] if asked.top_p < 1 else []
        steps = [TemperatureLogitsWarper(asked.temperature), *nucleus, _draw_a_token]
        self._processors = LogitsProcessorList(steps)
        self.broken = self._whole = 0  # rows
        self.given_up: list[str] = []  # labels

    def rows(self, count: int, seed: int, advance: Callable[[int], None]) -> list[Row]:
        """Each label gets its quota. If too few of its rows parse, the others take the rest."""
        counts, rows = dict(self._saved.task_info.label_counts or {"": 1}), list[Row]()
        with seeded(seed):
            while len(rows) < count:
                if not any(counts.values()):
                    raise TrainingError(
                        f"Only {self._whole:,} of {self._whole + self.broken:,} rows were whole, "
                        "so the model has not learnt their form. It is saved, but no row was "
                        "written. Train for longer, with fewer --columns, or with a higher "
                        "--max_length."
                    )
                for label, quota in quotas(counts, count - len(rows)).items():
                    for batch in self._rounds(label, quota):
                        rows += batch
                        advance(len(batch))
                counts = {label: n for label, n in counts.items() if label not in self.given_up}
        random.Random(seed).shuffle(rows)
        return rows

    def _rounds(self, label: str, quota: int) -> Iterator[list[Row]]:
        """A round draws enough to make up for the rows that will not parse, and keeps the first."""
        prompt = encode_prompt(self._saved, self._format.prompt(label))
        drawn = whole = 0
        while (missing := quota - whole) > 0:
            if drawn > max(_MOST_DRAWS_FOR_A_ROW * whole, _FEWEST_DRAWS):
                self.given_up.append(label)
                return
            size = self._round_size(missing)
            texts = self._written(prompt, size)
            rows = list(filter(None, (self._format.parsed(label, text) for text in texts)))
            drawn, whole = drawn + size, whole + len(rows)
            self.broken, self._whole = self.broken + size - len(rows), self._whole + len(rows)
            yield rows[:missing]

    def _round_size(self, missing: int) -> int:
        """Each round waits for its longest row, so spare rows cost less than one more round."""
        if not self._whole:
            return _FIRST_ROUND if self.broken else min(missing, _FIRST_ROUND)
        failures = missing * self.broken / self._whole
        return min(missing + math.ceil(1.25 * failures + 2 * math.sqrt(failures)), _LARGEST_ROUND)

    def _written(self, prompt: list[int], size: int) -> list[str]:
        """Gives the texts that end within the length of training, in the order of their draws.

        All have one prompt, so none needs padding. A pass with few rows is slow for each, so the
        batches stop at one length, and their unfinished rows go on together to twice that.
        """
        most, ended = self._saved.task_info.max_length, dict[int, list[int]]()
        going, length = dict.fromkeys(range(size), prompt), len(prompt)
        while going and length < most:
            length = min(max(2 * length, length + _FIRST_LENGTH), most)
            numbers, rows = list(going), self._size or max(_TOKENS_IN_A_BATCH // length, 1)
            for start in range(0, len(numbers), rows):
                batch = {number: going.pop(number) for number in numbers[start : start + rows]}
                for number, ids in self._continued(batch, length):
                    has_ended = any(token in self._stops for token in ids[len(prompt) :])
                    (ended if has_ended else going)[number] = ids
        decode = self._saved.tokenizer.decode
        return [decode(ended[k][len(prompt) :], skip_special_tokens=True) for k in sorted(ended)]

    @torch.no_grad()
    def _continued(self, rows: dict[int, list[int]], length: int) -> Iterator[tuple[int, Any]]:
        """Writes on until each row has ended or has `length` tokens.

        transformers goes on computing a finished row, so we take those out every few tokens.
        """
        model, cache = self._saved.model, None
        numbers, ids, stops = (
            torch.tensor(list(each), device=model.device)
            for each in (rows, rows.values(), self._stops)
        )

        def write() -> object:
            with quick_products(model):
                return model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=min(length - ids.size(1), _TOKENS_AT_A_TIME),
                    logits_processor=self._processors,
                    **({} if cache is None else {"cache": cache}),
                )

        while len(ids):
            output: Any = self._computing.of(model, write)
            is_done = torch.isin(output.sequences[:, ids.size(1) :], stops).any(1)
            is_done |= output.sequences.size(1) >= length
            yield from zip(
                numbers[is_done].tolist(), output.sequences[is_done].tolist(), strict=True
            )
            going: Any = (~is_done).nonzero()[:, 0]
            numbers, ids, cache = numbers[going], output.sequences[going], output.cache
            # A model's own kind of cache may keep state that `reorder_cache` does not reach.
            if not (self._takes_cache and type(cache) is DynamicCache and len(ids)):
                cache = None  # The next call reads the ids anew.
            elif is_done.any():
                cache.reorder_cache(going)


def _draw_a_token(_: Tensor, scores: Tensor) -> Tensor:
    """Leaves a greedy search one token. `torch.multinomial` would draw a number for every word."""
    cumulative = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise TrainingError(
            "The model's probabilities are not finite, so no row was written. Raise --temperature, "
            "or leave out --fp16."
        )
    points = torch.rand_like(cumulative[:, :1]) * cumulative[:, -1:]
    return torch.zeros_like(scores).scatter_(
        1, torch.searchsorted(cumulative, points, right=True), 1
    )
