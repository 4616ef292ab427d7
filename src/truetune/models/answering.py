"""What the model writes for tokenised records, sharded or not."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from truetune.backend.architectures import unwrapped
from truetune.backend.parameters import is_sharded
from truetune.data.example import IGNORE_INDEX, TokenizedExample
from truetune.distributed.lockstep import Lockstep
from truetune.distributed.process_group import Ranks
from truetune.models.from_pretrained import position_limit
from truetune.models.objectives.task_loss import ComputeContext, TaskLosses


@dataclass(frozen=True)
class Answering:
    max_new_tokens: int
    num_beams: int


def target_of(item: TokenizedExample, tokenizer: PreTrainedTokenizerBase) -> str:
    assert isinstance(item.labels, list)
    ids = [label for label in item.labels if label != IGNORE_INDEX]
    return str(tokenizer.decode(ids, skip_special_tokens=True))


def answers_to(
    items: Sequence[TokenizedExample],
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    losses_of: TaskLosses,
    answering: Answering,
    ranks: Ranks,
) -> list[str]:
    """A collective, if the model is sharded."""
    continues, inner, device = losses_of.task == "causal_lm", unwrapped(model), ranks.device
    prompts = [prompt_of(item) if continues else item.input_ids for item in items]
    side = "left" if continues else "right"
    ids = _padded(prompts, tokenizer.pad_token_id, side).to(device)
    mask = _padded([[1] * len(prompt) for prompt in prompts], 0, side).to(device)
    given = ids.size(1) if continues else 1
    room = (position_limit(inner, inner.config) or sys.maxsize) - given

    options: dict[str, Any] = {
        "max_new_tokens": max(1, min(answering.max_new_tokens, room)),
        "do_sample": False,
    }
    options |= {"input_ids": ids, "attention_mask": mask, "num_beams": answering.num_beams}
    written = generated(model, options, losses_of.computing, ranks)
    return list(tokenizer.batch_decode(written[:, given:], skip_special_tokens=True))


def generated(
    model: Any, options: dict[str, Any], computing: ComputeContext, ranks: Ranks
) -> Tensor:
    """`model.generate(**options)`. A collective, if the model is sharded."""
    write = partial(model.generate, **options | {"synced_gpus": False})
    if is_sharded(model):
        return computing.of(model, partial(_in_step, write, unwrapped(model), ranks))
    return computing.of(model, write)


def _in_step(write: Callable[[], Tensor], model: Any, ranks: Ranks) -> Tensor:
    """A rank that has finished takes idle passes until the last one has.

    transformers' own `synced_gpus` goes on with a cache and a mask that no longer fit.
    """
    token = torch.zeros(1, 1, dtype=torch.long, device=ranks.device)
    idle_inputs: dict[str, Any] = {"input_ids": token}
    lockstep = Lockstep(ranks, lambda: model(**idle_inputs, use_cache=False))

    def before_pass(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        lockstep.before_pass()
        if (encoded := kwargs.get("encoder_outputs")) is not None:
            shortened = type(encoded)(last_hidden_state=encoded[0][:1, :1])
            idle_inputs.update(input_ids=None, encoder_outputs=shortened, decoder_input_ids=token)

    with model.register_forward_pre_hook(before_pass, with_kwargs=True):
        written = write()
    lockstep.wait_for_the_others()
    return written


def prompt_of(item: TokenizedExample) -> list[int]:
    assert isinstance(item.labels, list)
    return item.input_ids[: len(list(takewhile(lambda label: label == IGNORE_INDEX, item.labels)))]


def _padded(rows: list[list[int]], filler: int, side: str) -> Tensor:
    return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, filler, side)
