"""Preference tuning by DPO (Rafailov et al., 2023). A pair of answers is one example."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from truetune.data.batching.collate import Tensors
from truetune.data.example import IGNORE_INDEX, TokenizedExample
from truetune.data.reading.columns import PREFERENCE_KINDS, Kind
from truetune.data.reading.examples import Example, Examples
from truetune.data.reading.lists import common_prefix_length
from truetune.data.tokenization.chat_template import ChatFormat
from truetune.data.tokenization.tokenize import Encoding, encode_each
from truetune.tasks.base import Result, pad_id_of
from truetune.tasks.causal_lm import CausalLM

if TYPE_CHECKING:
    from truetune.evaluation.evaluator import Evaluator

REF_LOG_PROBS = "ref_log_probs"  # [pairs, 2], of the two answers under the reference model


class Preference(CausalLM):
    """An example's arrays are [2, tokens]: the prompt with the chosen answer, then the rejected.

    `logits` and `losses` are a causal model's, on single sequences. `PreferenceLosses` joins them.
    """

    name, title = "preference", "preference tuning"
    kinds = tuple(PREFERENCE_KINDS)
    records_wanted = 'the columns "prompt", "chosen" and "rejected"'
    needs_reference = True
    # Nothing in this loss mends the language that large steps, or their noise, would damage.
    learning_rate_share = 0.1
    validation_metrics = ("loss", "accuracy", "margin")

    def encode(self, records: Examples, encoding: Encoding) -> Iterator[TokenizedExample | None]:
        def joined(*pair: TokenizedExample | None) -> TokenizedExample | None:
            chosen, rejected = pair
            return chosen and rejected and _fitted(chosen, rejected, encoding)

        if records.kind == "chat_preferences":
            chat = ChatFormat(encoding.tokenizer, sys.maxsize)
            yield from encode_each(
                records, lambda each: joined(*map(chat.example, _both(each))), encoding.counts
            )
            return
        answers = (answer for record in records.items for answer in _both(record))
        uncut = replace(encoding, max_length=sys.maxsize)
        sequences = super().encode(replace(records, items=answers), uncut)
        yield from map(joined, sequences, sequences)

    def dummy_example(self, ids: list[int], classes: int = 0) -> TokenizedExample:
        """The rejected answer has each token's neighbour in the vocabulary."""
        answers = ids, [ids[0], *(abs(token - 1) for token in ids[1:])]
        return pair_of([CausalLM.dummy_example(self, each) for each in answers], 0)

    def shortened(self, example: TokenizedExample, most: int) -> TokenizedExample:
        """Keeps the place where the answers part, as only that has a gradient."""
        first = max(_first_difference(*answers_of(example)) - most // 4, 0)
        kept = slice(first, first + most // 2)
        return pair_of([_cut(each, kept) for each in answers_of(example)], example.input_ids[0][0])

    def collate(self, examples: Sequence[TokenizedExample], pad_token_id: int) -> Tensors:
        """The source of the batch fills in the reference's values."""
        batch = super().collate(examples, pad_token_id)
        return batch | {REF_LOG_PROBS: torch.zeros(len(examples), 2, dtype=torch.float32)}

    def refusal(self, config: PreTrainedConfig, model: str, kind: Kind) -> str:
        return (
            f"{model} ({config.model_type}) cannot be tuned on preferences. Choose a causal "
            "language model, such as GPT-2."
        )

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return means

    def evaluate(self, evaluator: "Evaluator") -> Result:
        records = evaluator.usable(evaluator.request.records())
        _, scores = evaluator.run(records)
        rows = [
            {"place": record.place} | {name: each[k].item() for name, each in scores.items()}
            for k, record in enumerate(records)
        ]
        means = evaluator.request.wanted(self.means(scores, [1] * len(records)))
        return {"records": len(records), **means}, rows

    def prompt_of(self, example: TokenizedExample) -> list[int]:
        return super().prompt_of(answers_of(example)[0])

    def describe(self, label: Any, tokenizer: Any, labels: Sequence[str] | None) -> str:
        return super().describe(label[0], tokenizer, labels)

    def preview(
        self, example: TokenizedExample, decode: Callable[[list[int]], str], labels: Any
    ) -> list[str]:
        lines = (CausalLM.preview(self, each, decode, labels)[0] for each in answers_of(example))
        return list(map("{}: {}".format, ("chosen", "rejected"), lines))


def pair_of(answers: Sequence[TokenizedExample], pad_token_id: int) -> TokenizedExample:
    """Pads the shorter of the two. The pair counts as one target, so all pairs weigh the same."""
    batch = CausalLM().collate(answers, pad_token_id)
    arrays = {name: each.numpy() for name, each in batch.items()}
    return TokenizedExample(arrays, 1, any(each.truncated for each in answers))


def answers_of(pair: TokenizedExample) -> list[TokenizedExample]:
    rows = zip(pair.input_ids, pair.labels, np.sum(pair.arrays["attention_mask"], 1), strict=True)
    return [TokenizedExample.of(ids[:length], labels[:length], 0) for ids, labels, length in rows]


def _both(record: Example) -> tuple[Example, Example]:
    assert record.rejected
    return record, record.rejected


def _fitted(
    chosen: TokenizedExample, rejected: TokenizedExample, encoding: Encoding
) -> TokenizedExample:
    """Both lose the same tokens from the front, until half the length is left where they differ."""
    most, longest = encoding.max_length, max(chosen.lengths[0], rejected.lengths[0])
    first = max(min(_first_difference(chosen, rejected) - most // 2, longest - most), 0)
    answers = [_cut(each, slice(first, first + most)) for each in (chosen, rejected)]
    return pair_of(answers, pad_id_of(encoding.tokenizer))


def _first_difference(chosen: TokenizedExample, rejected: TokenizedExample) -> int:
    return common_prefix_length(chosen.input_ids, rejected.input_ids)


def _cut(answer: TokenizedExample, kept: slice) -> TokenizedExample:
    ids, labels = answer.input_ids[kept], [IGNORE_INDEX, *answer.labels[kept][1:]]
    return TokenizedExample.of(ids, labels, 0, len(ids) < answer.lengths[0])


TASK = Preference()
