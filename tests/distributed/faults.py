"""What tests do to a rank before its command starts. Each takes the rank's number."""

import errno
import os
import runpy
import signal
from pathlib import Path

import torch
from torch.distributed.checkpoint import filesystem

from truetune.tasks.causal_lm import CausalLM
from truetune.training.checkpoint.checkpointer import Checkpointer


def _after_step(number, act):
    usual = Checkpointer.stop_if_told

    def after_step(self, step):
        if step.number == number:
            act()
        usual(self, step)

    Checkpointer.stop_if_told = after_step


def is_told_to_stop(rank):
    if rank == 1:
        _after_step(2, lambda: os.kill(os.getpid(), signal.SIGTERM))


def dies(rank):
    if rank == 1:
        _after_step(2, lambda: os.kill(os.getpid(), signal.SIGKILL))


def runs_out_of_memory(rank):
    def fail():
        raise torch.OutOfMemoryError

    if rank == 1:
        _after_step(2, fail)


def fills_the_disk(rank):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if rank == 1:
        _after_step(1, lambda: setattr(filesystem, "_write_item", fail))


def cannot_be_traced(rank):
    usual = CausalLM.logits

    def logits(task, model, batch):
        assert batch["input_ids"].min().item() >= 0
        return usual(task, model, batch)

    if rank == 1:
        CausalLM.logits = logits


def recomputes(rank):
    from truetune.gradients.fused import cross_entropy

    cross_entropy._MOST_KEPT_ELEMENTS = 0


def writes_small_files(rank):
    from truetune.models import save_pretrained

    save_pretrained._FILE_BYTES = 4000


def runs_the_flan_example(rank):
    return runpy.run_path(Path(__file__).parents[2] / "examples/jobs/flan_t5_zero3.py")["main"]


def changes_a_view_in_place(rank):
    from transformers.models.gpt2.modeling_gpt2 import GPT2Block

    usual = GPT2Block.__call__
    GPT2Block.__call__ = lambda *given, **named: usual(*given, **named).mul_(2)
    inner = GPT2Block.forward
    GPT2Block.forward = lambda *given, **named: inner(*given, **named)[:]


def replays_on_one_rank(rank):
    """The other traces every pass, so their collectives must match."""
    from truetune.gradients.replay import cache

    usual = cache.ReplayedPass.run

    def run(self, *arguments):
        if self.recording.replays == 1:
            print("A recording is in use.")
        return usual(self, *arguments)

    cache.ReplayedPass.run = run
    if rank == 0:
        never_replays(rank)


def never_replays(rank):
    from truetune.gradients.replay import cache

    cache._MOST_RECORDINGS = 0
