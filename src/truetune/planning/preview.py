"""Describes a run before it starts: its records as the model will see them, and its schedule."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from truetune.planning.noise_tradeoffs import advice
from truetune.tasks.base import CLOSE, OPEN
from truetune.training.batching.source import TokenDataset
from truetune.training.optim.build import build_schedule
from truetune.training.run import Run

_MOST_TOKENS_IN_A_PART = 120
_MILESTONES = 5


def records_shown(run: Run) -> Iterator[str]:
    """Shows the first record, one of middling length, and the longest."""
    if run.tokenizer is None:
        yield "The model has no tokenizer, so every record is taken to be of the max length."
        return
    tokens = getattr(run.train.source, "tokens", run.train.source)  # of users, too
    assert isinstance(tokens, TokenDataset)
    assert run.task_info
    decode = partial(_text, tokenizer=run.tokenizer)
    lengths, counts = tokens.lengths[:, 0], tokens.items.target_counts
    order = lengths.argsort(kind="stable")
    yield (
        f"Tokens in a record: {lengths.min():,} to {lengths.max():,}, {lengths.mean():,.1f} on "
        f"average, with {counts.mean():,.1f} targets. What is learnt stands in {OPEN} {CLOSE}."
    )
    chosen = {int(order[-1]): "The longest", int(order[len(order) // 2]): "One of middling length"}
    for record, title in reversed((chosen | {0: "The first"}).items()):
        yield ""
        yield f"{title}:"
        lines = tokens.task.preview(tokens.items[record], decode, run.task_info.labels)
        yield from (f"  {line}" for line in lines)


def _text(ids: list[int], tokenizer: Any) -> str:
    if len(ids) > _MOST_TOKENS_IN_A_PART:
        half = _MOST_TOKENS_IN_A_PART // 2
        start, end = _text(ids[:half], tokenizer), _text(ids[-half:], tokenizer)
        return f"{start} ... {len(ids) - 2 * half:,} more tokens ... {end}"
    return str(tokenizer.decode(ids)).replace("\n", "\\n")


def schedule_shown(run: Run) -> Iterator[str]:
    sampler, config = run.sampler, run.optimizer_config
    optimizer = torch.optim.SGD([torch.zeros(1)], config.learning_rate)
    schedule: Any = build_schedule(optimizer, config, sampler.steps)
    evenly = (math.ceil(sampler.steps * k / _MILESTONES) for k in range(1, _MILESTONES + 1))
    steps = {1, min(config.warmup_steps + 1, sampler.steps), *evenly}
    header = f"{'step':>10}{'epoch':>9}{'learning rate':>16}"
    yield f"{header}{'epsilon':>10}" if run.is_private else header
    for step in sorted(step for step in steps if step >= run.start.step):
        rate = config.learning_rate * schedule.lr_lambdas[0](step - 1)
        spent = f"{run.privacy.epsilon_after(step):>10.3f}" if run.privacy else ""
        yield f"{step:>10,}{sampler.epochs_after(step):>9.2f}{rate:>16.3g}{spent}"
    if (plan := run.privacy) and not plan.spent.steps:
        epsilon = run.settings.privacy.target_epsilon or plan.epsilon_after(plan.steps)
        if 0 < epsilon < math.inf:
            yield from ("", *advice(plan, epsilon))
