"""Puts prompts to a model, sharded or not, in exactly the format that it was trained on."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truetune.backend.architectures import mixes_cached_rows, unwrapped
from truetune.backend.parameters import is_sharded
from truetune.data.example import TokenizedExample
from truetune.data.reading.examples import Example, input_of
from truetune.data.reading.records import BadRecordError, Record
from truetune.data.tokenization.tokenize import Encoding
from truetune.distributed.lockstep import Lockstep
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError
from truetune.gradients.verification.trial_modes import in_fp32
from truetune.models.for_inference import LoadedModel
from truetune.models.from_pretrained import position_limit
from truetune.models.fsdp import device_of
from truetune.models.objectives.task_loss import ComputeContext, TaskLosses
from truetune.models.padding import depends_on_padding
from truetune.tasks.text_generation import stop_tokens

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
_FP32, _ONE_RANK = ComputeContext(), Ranks()


@dataclass(frozen=True)
class GenerationOptions:
    max_new_tokens: int
    num_beams: int = 1
    do_sample: bool = False
    temperature: float = 1.0
    top_p: float = 1.0


@dataclass(frozen=True)
class Answer:
    text: str
    is_cut: bool  # It ran out of tokens before the model ended it.


def encode_prompt(saved: LoadedModel, prompt: str, where: str = "--prompt") -> list[int]:
    if not (ids := _ids(saved, prompt, saved.task_info.max_length)):
        raise InputError(f"{where}: the tokenizer makes no tokens of this text. Give some words.")
    return ids


def is_cut(saved: LoadedModel, prompt: str) -> bool:
    if not saved.task_info.task.generates:
        return _unlabelled(saved, prompt)[1].truncated
    kept = _ids(saved, prompt, saved.task_info.max_length)
    return len(kept) < len(_ids(saved, prompt, sys.maxsize))


@torch.no_grad()
def answer(
    saved: LoadedModel, prompt: str, options: GenerationOptions, computing: ComputeContext = _FP32
) -> str:
    """What the model writes for one prompt, or else what it predicts."""
    task = saved.task_info.task
    if task.generates:
        return generate(saved, [encode_prompt(saved, prompt)], options, computing)[0].text
    record, inputs = _unlabelled(saved, prompt)
    batch = task.batch_of([inputs], saved.tokenizer)
    on_device = {name: each.to(device_of(saved.model)) for name, each in batch.items()}
    logits, labels = (
        TaskLosses(task, computing.precision).logits(saved.model, on_device).float(),
        task.labels_of(saved.model.config),
    )
    return task.answer(record, task.predict(logits[0].cpu(), record, inputs, labels))


def _unlabelled(saved: LoadedModel, prompt: str) -> tuple[Example, TokenizedExample]:
    info, inputs = saved.task_info, None
    if prompt.strip():
        try:
            record = input_of(Record({"prompt": prompt}, "--prompt"), "prompt", info.kind)
            (inputs,) = info.task.inputs_of([record], Encoding(saved.tokenizer, info.max_length))
        except BadRecordError as fault:
            raise InputError(f"--prompt: {fault}.") from None
    if inputs is None:
        raise InputError("--prompt: the tokenizer makes no tokens of this text. Give some words.")
    return record, inputs


def new_token_limit(saved: LoadedModel, prompt_length: int, max_new_tokens: int) -> int:
    """How many tokens may be written, given the positions that the model has."""
    model = unwrapped(saved.model)
    limit = position_limit(model, model.config) or sys.maxsize
    return max(1, min(max_new_tokens, limit - _tokens_before_answer(saved, prompt_length)))


def batches_of(
    saved: LoadedModel, lengths: Sequence[int], max_new_tokens: int, size: int, pads: bool
) -> Iterator[list[int]]:
    """Groups prompts that may share a batch. The longest come first, so memory fails early.

    `pads` tells whether the model `ignores_padding`.
    """
    groups = {n: new_token_limit(saved, n, max_new_tokens) if pads else n for n in set(lengths)}
    ordered = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    for _, group in groupby(ordered, lambda index: groups[lengths[index]]):
        indices = list(group)
        yield from (indices[start : start + size] for start in range(0, len(indices), size))


@torch.no_grad()
def generate(
    saved: LoadedModel,
    prompts: Sequence[list[int]],
    options: GenerationOptions,
    computing: ComputeContext = _FP32,
    ranks: Ranks = _ONE_RANK,
) -> list[Answer]:
    """What the model writes for each encoded prompt. A collective, if the model is sharded.

    An answer is the one that its prompt gets alone, if the prompts have one `new_token_limit`
    and either have one length or the model `ignores_padding`.
    """
    longest = max(map(len, prompts))
    arguments = _arguments(saved, prompts)
    arguments["max_new_tokens"] = new_token_limit(saved, longest, options.max_new_tokens)
    arguments |= {"num_beams": options.num_beams, "do_sample": options.do_sample}
    if options.do_sample:
        arguments |= {"temperature": options.temperature, "top_p": options.top_p, "top_k": 0}
    written = call_generate(saved.model, arguments, computing, ranks).sequences
    rows = written[:, _tokens_before_answer(saved, longest) :].tolist()
    return [_decoded(saved, row) for row in rows]


def call_generate(
    model: Any, arguments: dict[str, Any], computing: ComputeContext, ranks: Ranks
) -> Any:
    """Returns `model.generate(**arguments)`. A collective, if the model is sharded."""
    fixed = {"synced_gpus": False}
    if mixes_cached_rows(unwrapped(model).config) and not _is_one_row(arguments):
        fixed["use_cache"] = False
    write = partial(model.generate, **arguments | fixed)
    if is_sharded(model):
        return computing.of(model, partial(_in_lockstep, write, unwrapped(model), ranks))
    return computing.of(model, write)


def _is_one_row(arguments: dict[str, Any]) -> bool:
    """An option that is left out comes from a generation config, which may ask for more rows."""
    copies = (arguments.get(name) for name in ("num_beams", "num_return_sequences"))
    return len(arguments.get("input_ids", ())) == 1 and all(each == 1 for each in copies)


def _in_lockstep(write: Callable[[], Any], model: Any, ranks: Ranks) -> Any:
    """A rank that has finished takes dummy passes until the last one has.

    transformers' own `synced_gpus` goes on with a cache and a mask that no longer fit.
    """
    token = torch.zeros(1, 1, dtype=torch.long, device=ranks.device)
    dummy_inputs: dict[str, Any] = {"input_ids": token}
    lockstep = Lockstep(ranks, lambda: model(**dummy_inputs, use_cache=False))

    def before_pass(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        lockstep.before_pass()
        if (encoded := kwargs.get("encoder_outputs")) is not None:
            shortened = type(encoded)(last_hidden_state=encoded[0][:1, :1])
            dummy_inputs.update(input_ids=None, encoder_outputs=shortened, decoder_input_ids=token)

    with model.register_forward_pre_hook(before_pass, with_kwargs=True):
        written = write()
    lockstep.wait_for_the_others()
    return written


@torch.no_grad()
def ignores_padding(saved: LoadedModel) -> bool:
    """Whether prompts of different lengths may share a batch. The model alone decides it."""
    model, task = saved.model, saved.task_info.task
    neutral = _READ_THE_PROMPT | (_READ_THE_HISTORY if task.is_causal else {})
    if any(getattr(model.generation_config, k, None) not in (None, v) for k, v in neutral.items()):
        return False
    if depends_on_padding(model, saved.tokenizer, task, model.device):
        return False
    # On the left, padding also shifts the positions, which not every model undoes.
    return not task.is_causal or not _left_padding_moves_logits(saved)


def _left_padding_moves_logits(saved: LoadedModel) -> bool:
    ids = saved.tokenizer("one two three four")["input_ids"][-3:]
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "num_beams": 1, "do_sample": False}

    def first_logits(prompts: list[list[int]]) -> Tensor:
        written = saved.model.generate(**_arguments(saved, prompts), **options, output_logits=True)
        return torch.stack(written.logits)[:, 0]

    with in_fp32(device_of(saved.model)):  # Some of the weights may be held in half precision.
        alone, padded = first_logits([ids]), first_logits([ids, 2 * ids])
    return not (padded - alone).abs().max() <= _TOLERANCE * alone.abs().max()


def _arguments(saved: LoadedModel, prompts: Sequence[list[int]]) -> dict[str, Any]:
    saved.require_generation()
    return {**_inputs(saved, prompts), "num_return_sequences": 1, "return_dict_in_generate": True}


def _decoded(saved: LoadedModel, row: list[int]) -> Answer:
    stops = stop_tokens(unwrapped(saved.model))
    # What follows the stop token only fills the batch.
    end = next((place + 1 for place, token in enumerate(row) if token in stops), None)
    return Answer(str(saved.tokenizer.decode(row[:end], skip_special_tokens=True)), end is None)


def _tokens_before_answer(saved: LoadedModel, prompt_length: int) -> int:
    """These are the prompt's, or a decoder's start token."""
    return prompt_length if saved.task_info.task.is_causal else 1


def _ids(saved: LoadedModel, prompt: str, max_length: int) -> list[int]:
    encoding = Encoding(saved.tokenizer, max_length)
    return saved.task_info.task.encode_prompt(prompt, encoding, saved.task_info.kind)


def _inputs(saved: LoadedModel, prompts: Sequence[list[int]]) -> dict[str, Tensor]:
    side = "left" if saved.task_info.task.is_causal else "right"
    rows = [torch.tensor(prompt, device=device_of(saved.model)) for prompt in prompts]
    return {
        "input_ids": pad_sequence(rows, True, saved.tokenizer.pad_token_id, side),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True, 0, side),
    }
