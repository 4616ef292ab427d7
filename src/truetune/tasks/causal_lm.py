"""Causal language modelling: the model continues a text, a prompt or a conversation."""

from collections.abc import Callable, Iterator
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig

from truetune.backend.architectures import auto_map_of
from truetune.backend.batch import Batch
from truetune.data.example import IGNORE_INDEX, TokenizedExample
from truetune.data.reading.columns import Kind
from truetune.data.reading.examples import Example, Examples
from truetune.data.tokenization.chat_template import ChatFormat, TemplateMarkers
from truetune.data.tokenization.formats import Frame, plain_ids, stop_token
from truetune.data.tokenization.tokenize import Encoding, chunks, encode_each
from truetune.tasks.base import CLOSE, OPEN, Result, kind_name, model_inputs
from truetune.tasks.seq2seq import Seq2Seq
from truetune.tasks.text_generation import TextGenerationTask

if TYPE_CHECKING:
    from truetune.evaluation.evaluator import Evaluator

# This ends a prompt. Every pretrained model knows it as a boundary, it costs one token, and
# byte-level tokenizers do not merge it with the word that follows.
SEPARATOR = "\n"


class CausalLM(TextGenerationTask):
    """An example's labels are aligned with its input ids, and `targets` shifts them."""

    name, title = "causal_lm", "causal language model"
    auto_class, model_mapping = "AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING"
    peft_type = "CAUSAL_LM"
    kinds: tuple[Kind, ...] = ("text", "pairs", "chat")
    is_causal = True

    def encode(self, records: Examples, encoding: Encoding) -> Iterator[TokenizedExample | None]:
        tokenizer = encoding.tokenizer
        if records.kind == "chat":
            chat = ChatFormat(tokenizer, encoding.max_length)
            yield from encode_each(records, chat.example, encoding.counts)
            return
        causal, markers = CausalFormat(encoding), TemplateMarkers.of(tokenizer)
        start, stop = tokenizer.bos_token, tokenizer.eos_token
        for chunk in chunks(records.items):
            rendered = (not record.prompt and markers.are_in(record.target) for record in chunk)
            encoding.counts.rendered += sum(rendered)
            # The two are tokenised apart, so that no token straddles the start of the target.
            prompts = plain_ids(tokenizer, [_with_separator(r.prompt, markers) for r in chunk])
            targets = plain_ids(tokenizer, [_trimmed(r.target, start, stop) for r in chunk])
            yield from map(causal.example, prompts, targets)

    def encode_prompt(self, prompt: str, encoding: Encoding, kind: Kind) -> list[int]:
        tokenizer = encoding.tokenizer
        if kind == "chat":
            return ChatFormat(tokenizer, encoding.max_length).prompt_ids(prompt)
        if kind != "text":  # The opening of a text to continue gets no separator.
            prompt = _with_separator(prompt, TemplateMarkers.of(tokenizer))
        return CausalFormat(encoding).prompt_ids(plain_ids(tokenizer, [prompt])[0])

    def encode_input(self, record: Example, encoding: Encoding, kind: Kind) -> list[int]:
        if record.turns:
            return ChatFormat(encoding.tokenizer, encoding.max_length).ids_before_answer(record)
        return super().encode_input(record, encoding, kind)

    def dummy_example(self, ids: list[int], classes: int = 0) -> TokenizedExample:
        return _example(ids, 1)

    def canary(
        self, prompt: list[int], target: list[int], classes: int, draw: np.random.Generator
    ) -> TokenizedExample:
        return _example(prompt + target, len(prompt))

    def suits(self, config: PreTrainedConfig) -> bool:
        # BERT and its kin load as causal models too, but attend to the token they should predict.
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_encoder = is_encoder or "AutoModelForMaskedLM" in auto_map_of(config)
        if is_encoder and not getattr(config, "is_decoder", False):
            return False
        return super().suits(config)

    def refusal(self, config: PreTrainedConfig, model: str, kind: Kind) -> str:
        if Seq2Seq().suits(config):
            return (
                f"{model} is an encoder-decoder and needs pairs, but the records are "
                f"{kind_name(kind)}. Give --prompt_column and --target_column."
            )
        return (
            f"{model} ({config.model_type}) does not write text. To train it as a classifier, give "
            "--text_column and --label_column, or --task; otherwise choose a model such as GPT-2 "
            "or T5."
        )

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """[examples, positions, vocabulary]."""
        return model(**model_inputs(batch), use_cache=False).logits

    def targets(self, batch: Batch) -> Tensor:
        """Shifting the logits instead would copy them."""
        return F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)

    def evaluate(self, evaluator: "Evaluator") -> Result:
        """Plain text and conversations have a loss and no answer."""
        request, trained_on = evaluator.request, evaluator.saved.task_info.kind
        if request.examples.kind != "pairs":
            return self.evaluate_losses(evaluator, request.records())
        if trained_on != "pairs":
            how = "as a user's turn" if trained_on == "chat" else "as a text to continue"
            evaluator.log(
                f"truetune did not train this model on pairs. For answers it gets the prompt "
                f"{how}; for the loss, the prompt and a line break."
            )
        return super().evaluate(evaluator)

    def prompt_of(self, example: TokenizedExample) -> list[int]:
        ignored = takewhile(lambda label: label == IGNORE_INDEX, example.labels)
        return example.input_ids[: len(list(ignored))]

    def preview(
        self, example: TokenizedExample, decode: Callable[[list[int]], str], labels: Any
    ) -> list[str]:
        line, pairs = "", zip(example.input_ids, example.labels, strict=True)
        for is_supervised, part in groupby(pairs, lambda pair: pair[1] != IGNORE_INDEX):
            text = decode([token for token, _ in part])
            line += OPEN + text + CLOSE if is_supervised else text
        return [line]


class CausalFormat:
    """Joins the start token, the prompt, the target and the stop token. The last two are learnt."""

    def __init__(self, encoding: Encoding) -> None:
        self._frame = Frame(Frame.of(encoding.tokenizer).start, [stop_token(encoding.tokenizer)])
        self.capacity = self._frame.capacity(encoding.max_length, least=2)

    def prompt_ids(self, prompt: list[int]) -> list[int]:
        return self._frame.start + _last(self._frame.without_start(prompt), self.capacity - 1)

    def example(self, prompt: list[int], target: list[int]) -> TokenizedExample | None:
        frame, capacity = self._frame, self.capacity
        prompt, target = frame.without_start(prompt), frame.strip(target)
        if not target:
            return None
        truncated = len(prompt) + len(target) > capacity
        # The prompt gives way to a target that can be kept whole. Otherwise both are cut.
        prompt = _last(prompt, capacity - len(target) if len(target) < capacity else capacity // 2)
        input_ids = frame.around(prompt + target[: capacity - len(prompt)])
        # Nothing comes before position 0, so it is never predicted.
        return _example(input_ids, max(1, len(frame.start) + len(prompt)), truncated)


def _example(ids: list[int], unsupervised: int, truncated: bool = False) -> TokenizedExample:
    labels = [IGNORE_INDEX] * unsupervised + ids[unsupervised:]
    return TokenizedExample.of(ids, labels, len(ids) - unsupervised, truncated)


def _with_separator(prompt: str, markers: TemplateMarkers) -> str:
    """A prompt that a chat template has rendered ends as that template ends it."""
    if rendered := markers.as_prompt(prompt):
        return rendered
    return prompt if not prompt or prompt.endswith(SEPARATOR) else prompt + SEPARATOR


def _trimmed(text: str, start: Any, stop: Any) -> str:
    """White space outside a text's own start or stop token would get that token doubled."""
    if start and text.lstrip().startswith(str(start)):
        text = text.lstrip()
    return text.rstrip() if stop and text.rstrip().endswith(str(stop)) else text


def _last(ids: list[int], count: int) -> list[int]:
    return ids[max(0, len(ids) - count) :]


TASK = CausalLM()
