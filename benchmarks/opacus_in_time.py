"""Opacus with truetune's tokens, defaults and accountant, and as much work as fits in a given time.

Only its steps count as its time, and it gets truetune's matrix back end. Its mode is the quickest
that works, and what it cannot afford is taken from the batch size and the number of steps in equal
shares. It takes the number of records and the labels as public, so it spends nothing on a census.
"""

import copy
import math
import random
import sys
import time
from dataclasses import replace

import opacus
import torch
from opacus.utils.uniform_sampler import UniformWithReplacementSampler

from benchmarks.peers import GivenLosses, example_losses
from truetune.cli.train import PARSER
from truetune.gradients.fused.cpu_matmul import quick_products
from truetune.models.save_pretrained import save_pretrained
from truetune.privacy.accounting import noise_for
from truetune.settings.train import TrainSettings
from truetune.training.optim.build import build_optimizer, build_schedule
from truetune.training.setup.from_flags import prepare

MICRO_BATCH = 8  # for the modes that store each example's gradient


def _stepper(run, model, mode, noise):
    """Returns a function that takes a step on the records that it is given."""
    optimizer = build_optimizer(model, run.optimizer_config)
    schedule = build_schedule(optimizer, run.optimizer_config, run.privacy.steps)
    wrapped, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        criterion=GivenLosses(),
        data_loader=torch.utils.data.DataLoader(range(len(run.train)), run.privacy.batch_size),
        noise_multiplier=noise,
        max_grad_norm=run.privacy.mechanism.max_grad_norm,
        poisson_sampling=False,  # `train` uses its sampler, at the exact rate.
        loss_reduction="sum",
        grad_sample_mode=mode,
    )
    limit = run.train.limit if mode == "ghost" else replace(run.train.limit, examples=MICRO_BATCH)
    loader = replace(run.train, limit=limit)

    def step(records):
        batches = list(loader.micro_batches(records))
        for batch in batches:
            with quick_products(model):
                losses = example_losses(run.task_info.task.name, wrapped, model, batch.tensors)
                (rest[0](losses, None) if mode == "ghost" else losses.sum()).backward()
            optimizer.signal_skip_step(batch is not batches[-1])
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()

    return step


def _timed(step, records):
    began = time.process_time()
    step(records)
    return time.process_time() - began


def _affordable_share(run, mode, seconds):
    """Returns the share of both the batch size and the steps that fits in that time."""
    plan, lengths = run.privacy, run.train.lengths[:, 0]
    # A real step sorts a large batch, so its passes have little padding.
    typical = abs(lengths - lengths.mean()).argsort()[: 2 * MICRO_BATCH + 1].tolist()
    try:
        step = _stepper(run, copy.deepcopy(run.model), mode, 1.0)
        _, one, all_of_them = (_timed(step, each) for each in (typical[:1], typical[:1], typical))
    except Exception as error:
        print(f"  Opacus {mode} fails: {' '.join(str(error).split())[:90]}", file=sys.stderr)
        return 0
    a_batch = (all_of_them - one) / (len(typical) - 1) * plan.batch_size
    return (math.sqrt(one**2 + 4 * a_batch * seconds / plan.steps) - one) / (2 * a_batch)


def _corrected(run, mode, share, seconds):
    """A step of the real size takes longer than short ones suggest, so one is timed."""
    size = min(math.ceil(run.privacy.batch_size * share), len(run.train))
    records = random.Random(0).sample(range(len(run.train)), size)
    a_step = _timed(_stepper(run, copy.deepcopy(run.model), mode, 1.0), records)
    return math.sqrt(share * seconds / (a_step * run.privacy.steps))


def _prepared(flags):
    run = prepare(TrainSettings.of(PARSER.parse(flags)), lambda _: None, will_write=False)
    for name, weight in run.model.named_parameters():
        if name.endswith("mask_token"):  # Ghost clipping fails on a weight that no pass uses.
            weight.requires_grad_(False)
    return run


def train(flags, seconds, folder):
    run = _prepared(flags)
    shares = {mode: _affordable_share(run, mode, seconds) for mode in ("hooks", "ghost", "ew")}
    mode, units = max(shares, key=shares.get), len(run.train)
    if not shares[mode]:
        sys.exit("No mode of Opacus can train this model.")
    share = _corrected(run, mode, shares[mode], seconds)
    steps = math.ceil(run.privacy.steps * share)
    size = min(math.ceil(run.privacy.batch_size * share), units)
    run = _prepared([*flags, "--max_steps", str(steps), "--global_batch_size", str(size)])
    noise = noise_for(run.settings.privacy.target_epsilon, size / units, steps, run.privacy.delta)
    step = _stepper(run, run.model, mode, noise)
    draws = UniformWithReplacementSampler(num_samples=units, sample_rate=size / units, steps=steps)
    spent = sum(_timed(step, drawn) for drawn in draws)
    print(
        f"  Opacus {mode}: {steps} steps of {size}, {spent:.0f} s of {seconds:.0f}", file=sys.stderr
    )
    folder.mkdir(exist_ok=True)
    save_pretrained(run.model, run.tokenizer, run.task_info, folder)
    return steps
