"""Put prompts to a saved model, in exactly the format that it was trained on."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truetune.data.tokenization.chat_template import ChatFormat
from truetune.data.tokenization.tokenize import encode_prompt
from truetune.errors import InputError
from truetune.models.for_inference import LoadedModel
from truetune.models.from_pretrained import position_limit
from truetune.models.objectives.task_loss import TaskLosses
from truetune.models.padding import depends_on_padding

# A model's generation config may set these. They read the prompt's ids, padding included.
_READ_THE_PROMPT = {"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0}
_READ_THE_HISTORY = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "bad_words_ids": None,
    "sequence_bias": None,
}
_TOLERANCE = 1e-4  # relative; fp32 rounding stays well below it


@dataclass(frozen=True)
class Search:
    max_new_tokens: int
    num_beams: int = 1
    do_sample: bool = False
    temperature: float = 1.0
    top_p: float = 1.0


@dataclass(frozen=True)
class Answer:
    text: str
    is_cut: bool  # it ran out of tokens before the model ended it


def encode(saved: LoadedModel, prompt: str, where: str = "--prompt") -> list[int]:
    if not (ids := _ids(saved, prompt, saved.usage.max_length)):
        raise InputError(f"{where}: the tokenizer makes no tokens of this text. Give some words.")
    return ids


def cuts(saved: LoadedModel, prompt: str) -> bool:
    return len(_ids(saved, prompt, sys.maxsize)) > len(_ids(saved, prompt, saved.usage.max_length))


@torch.no_grad()
def classify(saved: LoadedModel, text: str) -> tuple[str, float]:
    """The likeliest label, and its probability."""
    inputs = _inputs(saved, [encode(saved, text)])
    probability, index = (
        TaskLosses("classification").logits(saved.model, inputs)[0].softmax(0).max(0)
    )
    return saved.model.config.id2label[int(index)], float(probability)


def room_after(saved: LoadedModel, prompt: list[int], max_new_tokens: int) -> int:
    """How many tokens may be written, given the positions that the model has."""
    limit = position_limit(saved.model, saved.model.config) or sys.maxsize
    return max(1, min(max_new_tokens, limit - _given(saved, len(prompt))))


@torch.no_grad()
def write(saved: LoadedModel, prompts: Sequence[list[int]], search: Search) -> list[Answer]:
    """What the model writes after each encoded prompt, or in answer to it.

    An answer is the one that its prompt gets alone, if the prompts have the same `room_after`
    and either have one length or the model `ignores_padding`.
    """
    longest = max(prompts, key=len)
    sampling = {"temperature": search.temperature, "top_p": search.top_p, "top_k": 0}
    written = _generate(
        saved,
        prompts,
        max_new_tokens=room_after(saved, longest, search.max_new_tokens),
        num_beams=search.num_beams,
        do_sample=search.do_sample,
        **(sampling if search.do_sample else {}),
    )
    rows = written.sequences[:, _given(saved, len(longest)) :].tolist()
    return [_answer(saved, row) for row in rows]


@torch.no_grad()
def ignores_padding(saved: LoadedModel) -> bool:
    """Whether prompts of different lengths may share a batch. Decided from the model alone."""
    model, continues = saved.model, saved.usage.task == "causal_lm"
    neutral = _READ_THE_PROMPT | (_READ_THE_HISTORY if continues else {})
    if any(getattr(model.generation_config, k, None) not in (None, v) for k, v in neutral.items()):
        return False
    if depends_on_padding(model, saved.tokenizer, saved.usage.task, model.device):
        return False
    # On the left, padding also shifts the positions, which not every model undoes.
    return not continues or not _left_padding_moves_logits(saved)


def _left_padding_moves_logits(saved: LoadedModel) -> bool:
    ids = saved.tokenizer("one two three four")["input_ids"][-3:]
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "num_beams": 1, "do_sample": False}
    alone, padded = (
        torch.stack(_generate(saved, prompts, output_logits=True, **options).logits)[:, 0]
        for prompts in ([ids], [ids, 2 * ids])
    )
    return not (padded - alone).abs().max() <= _TOLERANCE * alone.abs().max()


def _generate(saved: LoadedModel, prompts: Sequence[list[int]], **options: Any) -> Any:
    saved.require_generation()
    inputs = _inputs(saved, prompts)
    return saved.model.generate(
        **inputs, **options, num_return_sequences=1, return_dict_in_generate=True
    )


def _answer(saved: LoadedModel, row: list[int]) -> Answer:
    stops = saved.model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else stops or ()
    # What follows the stop token only fills the batch.
    end = next((place + 1 for place, token in enumerate(row) if token in stops), None)
    return Answer(str(saved.tokenizer.decode(row[:end], skip_special_tokens=True)), end is None)


def _given(saved: LoadedModel, prompt_length: int) -> int:
    """The tokens that come before the answer: the prompt, or a decoder's start token."""
    return prompt_length if saved.usage.task == "causal_lm" else 1


def _ids(saved: LoadedModel, prompt: str, max_length: int) -> list[int]:
    usage, tokenizer = saved.usage, saved.tokenizer
    if usage.kind == "chat":
        return ChatFormat(tokenizer, max_length).prompt_ids(prompt)
    return encode_prompt(prompt, tokenizer, usage.task, max_length, plain_text=usage.kind == "text")


def _inputs(saved: LoadedModel, prompts: Sequence[list[int]]) -> dict[str, Tensor]:
    side = "left" if saved.usage.task == "causal_lm" else "right"
    rows = [torch.tensor(prompt, device=saved.model.device) for prompt in prompts]
    return {
        "input_ids": pad_sequence(rows, True, saved.tokenizer.pad_token_id, side),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True, 0, side),
    }
