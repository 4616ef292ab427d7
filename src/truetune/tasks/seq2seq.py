"""Sequence to sequence: an encoder reads the prompt, and a decoder writes the target."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from truetune.backend.architectures import unwrapped
from truetune.backend.batch import Batch
from truetune.data.example import TokenizedExample
from truetune.data.reading.examples import Examples
from truetune.data.tokenization.formats import EncoderFormat, Frame, plain_ids, stop_token
from truetune.data.tokenization.tokenize import Encoding, chunks
from truetune.tasks.base import CLOSE, OPEN, model_inputs
from truetune.tasks.text_generation import TextGenerationTask


class Seq2Seq(TextGenerationTask):
    name, title = "seq2seq", "sequence to sequence"
    auto_class, model_mapping = "AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"
    peft_type = "SEQ_2_SEQ_LM"
    kinds = ("pairs",)
    has_decoder = True
    learning_rate = 1e-4

    def encode(self, records: Examples, encoding: Encoding) -> Iterator[TokenizedExample | None]:
        """The prompt and the target are each cut to the maximum length."""
        tokenizer = encoding.tokenizer
        encoder = EncoderFormat(tokenizer, encoding.max_length)
        frame = Frame.of(tokenizer, as_target=True)
        if not frame.end:
            frame = Frame(frame.start, [stop_token(tokenizer)])
        capacity = frame.capacity(encoding.max_length)

        def example(prompt: list[int], target: list[int]) -> TokenizedExample | None:
            input_ids, target = encoder.input_ids(prompt), frame.strip(target)
            if not input_ids or not target:
                return None
            labels = frame.around(target[:capacity])
            truncated = encoder.cuts(prompt) or len(target) > capacity
            return TokenizedExample.of(input_ids, labels, len(labels), truncated)

        for chunk in chunks(records.items):
            prompts = plain_ids(tokenizer, [record.prompt for record in chunk])
            targets = plain_ids(tokenizer, [record.target for record in chunk], as_target=True)
            yield from map(example, prompts, targets)

    def dummy_example(self, ids: list[int], classes: int = 0) -> TokenizedExample:
        return TokenizedExample.of(ids, ids, len(ids))

    def canary(
        self, prompt: list[int], target: list[int], classes: int, draw: np.random.Generator
    ) -> TokenizedExample:
        return TokenizedExample.of(prompt, target, len(target))

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """[examples, positions, vocabulary]."""
        inputs = model_inputs(batch)
        if "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = _decoder_inputs(unwrapped(model), batch["labels"])
        return model(**inputs, use_cache=False).logits

    def preview(
        self, example: TokenizedExample, decode: Callable[[list[int]], str], labels: Any
    ) -> list[str]:
        prompt, target = decode(example.input_ids), decode(example.labels)
        return [f"encoder: {prompt}", f"decoder: {OPEN}{target}{CLOSE}"]


def _decoder_inputs(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):  # mBART starts from a language id.
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    # Ignored labels lie after the last target, where any token will do.
    return F.pad(labels[:, :-1].clamp(min=0), (1, 0), value=model.config.decoder_start_token_id)


TASK = Seq2Seq()
