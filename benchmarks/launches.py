"""What a pass asks of a GPU, counted on a CPU: kernels, waits and shapes.

    .venv/bin/python -m benchmarks.launches

GPT-2 has its real depth and vocabulary, in bf16, and the engine takes its paths for a GPU. A kernel
is an operator that computes something, so one that a GPU splits in two still counts as one.
"""

from collections import Counter
from unittest.mock import patch

import numpy as np
import torch
import transformers

from tests.gradients.as_on_a_gpu import as_on_a_gpu
from tests.gradients.tracing.stand_ins import cuda_kernels
from truetune.backend import torch_private
from truetune.backend.batch import FixedShape
from truetune.data.batching.collate import Buckets, split_micro_batches
from truetune.gradients.api import build_engine
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.fused import cross_entropy, dropout
from truetune.gradients.replay import cache
from truetune.gradients.tracing.op_call import op_info
from truetune.models.objectives.task_loss import TaskLosses, with_head
from truetune.tasks.registry import task_named
from truetune.training.setup.defaults import _ON_A_GPU

ROWS, TOKENS, WIDTH = 2, 16, 128
# The output layer gets as many spans as it has in a real pass of this many tokens.
REAL_TOKENS = 1536


class Counting(torch_private.BottomMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.waits = Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        info = op_info(op)
        self.waits += info.reveals_values and torch.is_tensor(args[0])
        if not (info.is_view or info.allocates or info.reveals_values):
            self.kernels[info.name] += 1
        return op(*args, **kwargs or {})


def counted(work):
    counting, usual = Counting(), torch.Tensor.tolist

    def tolist(tensor):
        counting.waits += 1
        return usual(tensor)

    with patch.object(torch.Tensor, "tolist", tolist), counting:
        work()
    return counting


def launches():
    config = transformers.GPT2Config(n_embd=WIDTH, n_head=2, attn_pdrop=0.0)
    model = transformers.GPT2LMHeadModel(config).train()
    plain = TaskLosses(task_named("causal_lm"), "bf16", needs_mask=False)
    ours, engine, ids = with_head(plain, model), build_engine(), torch.randint(999, (ROWS, TOKENS))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

    def private():
        return engine.add_clipped(model, ours, batch, Clipping(1.0), FixedShape(ROWS))

    for _ in range(4):
        private()
    theirs = counted(lambda: plain(model, batch).sum().backward())
    with patch.object(
        engine.recordings, "still_holds", lambda *_: True
    ):  # `counted` patches torch.
        assert private().replayed, engine.recordings.problem
        return counted(private), theirs


def shapes(median, sigma, passes=300, batch=1024):
    draw, buckets = np.random.default_rng(0), Buckets((1024,), batch)
    found, totals = set(), Counter()
    while totals["passes"] < passes:
        lengths = np.sort(draw.lognormal(np.log(median), sigma, batch).astype(int).clip(2, 1024))
        for width, count in Counter(buckets.width(int(each)) for each in lengths).items():
            rows = buckets.rows(width, 4, _ON_A_GPU)
            found.add((rows, width))
            totals.update(passes=-(-count // rows), tokens=-(-count // rows) * rows * width)
        parts = [lengths[::-1][at] for at in split_micro_batches(lengths[::-1, None], _ON_A_GPU)]
        totals.update(steps=1, real=lengths.sum(), sorted=sum(len(p) * p.max() for p in parts))
    more = (f"{totals['tokens'] / totals[base] - 1:.0%}" for base in ("real", "sorted"))
    return median, sigma, len(found), round(totals["passes"] / totals["steps"]), *more


def main():
    share = REAL_TOKENS // (ROWS * TOKENS)
    at_a_time = {name: size // share for name, size in cross_entropy._ELEMENTS_AT_A_TIME.items()}
    with (
        as_on_a_gpu(lambda left, right, dtype: left.to(dtype) @ right.to(dtype)),
        cuda_kernels("flash"),
        patch.object(cache, "_LARGE_ON_A_CPU", np.inf),
        patch.object(torch_private, "is_watched", lambda: False),  # or the modes would stop replay
        patch.dict(cross_entropy._ELEMENTS_AT_A_TIME, at_a_time),
        patch.object(dropout, "_LEAST_ELEMENTS", np.inf),
    ):
        ours, theirs = launches()
    kernels = ours.kernels.total(), theirs.kernels.total()
    print("Kernels: {:,} in a private pass, {:,} in a plain one".format(*kernels), end=", ")
    print(f"a ratio of {kernels[0] / kernels[1]:.2f}. Waits: {ours.waits} and {theirs.waits}.\n")
    print(
        "| median length | sigma | shapes | passes a step | more than real tokens | than sorted |"
    )
    print("| --- " * 6 + "|")
    for lengths in ((33, 0.5), (60, 0.6), (100, 0.6), (200, 0.7)):
        print("|", " | ".join(map(str, shapes(*lengths))), "|")


if __name__ == "__main__":
    main()
