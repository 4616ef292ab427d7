"""Opacus with truetune's tokens, defaults and accountant, and as much work as fits in a given time.

Only its steps count as its time, and it gets truetune's matrix back end. Its mode is the quickest
that works, and what it cannot afford is taken from the batch size and the number of steps in equal
shares. It takes the number of records and the labels as public, so it spends nothing on a census.
"""

import copy
import itertools
import math
import sys
import time

import opacus
import torch
from opacus.utils.uniform_sampler import UniformWithReplacementSampler

from benchmarks.peers import GivenLosses, example_losses
from truetune.cli.train import PARSER
from truetune.gradients.fused.cpu_matmul import quick_products
from truetune.models.save_pretrained import save_pretrained
from truetune.privacy.accounting import noise_for
from truetune.settings.train import TrainSettings
from truetune.training.setup.from_flags import prepare

MICRO_BATCH = 8


def _steps(run, model, mode, batch_size, noise):
    """Takes a Poisson step each time it is advanced, and yields the number of its records."""
    records, norm = range(len(run.train)), run.privacy.mechanism.max_grad_norm
    wrapped, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.AdamW(
            model.parameters(), run.optimizer_config.learning_rate, weight_decay=0, fused=True
        ),
        criterion=GivenLosses(),
        data_loader=torch.utils.data.DataLoader(records, batch_size),
        noise_multiplier=noise,
        max_grad_norm=norm,
        poisson_sampling=False,  # its own sampler is used below, at the exact rate
        loss_reduction="sum",
        grad_sample_mode=mode,
    )
    sampler = UniformWithReplacementSampler(
        num_samples=len(records), sample_rate=batch_size / len(records)
    )
    for drawn in itertools.chain.from_iterable(itertools.repeat(sampler)):
        by_length = sorted(drawn, key=lambda record: run.train.lengths[record, 0])
        parts = torch.tensor(by_length).split(MICRO_BATCH)
        for number, part in enumerate(parts, 1):
            batch = run.train.source.batch_of(part.tolist()).on(run.train.device).tensors
            with quick_products(model):
                losses = example_losses(run.task_info.task.name, wrapped, model, batch)
                (rest[0](losses, None) if mode == "ghost" else losses.sum()).backward()
            optimizer.signal_skip_step(number < len(parts))
            optimizer.step()
            optimizer.zero_grad()
        yield len(drawn)


def _seconds_a_record(run, mode):
    began = time.process_time()
    try:
        records = next(_steps(run, copy.deepcopy(run.model), mode, 3 * MICRO_BATCH, 1.0))
    except Exception as error:
        print(f"  Opacus {mode} fails: {' '.join(str(error).split())[:90]}", file=sys.stderr)
        return math.inf
    return (time.process_time() - began) / records


def train(flags, seconds, folder):
    settings = TrainSettings.of(PARSER.parse(flags))
    run = prepare(settings, lambda _: None, will_write=False)
    costs = {mode: _seconds_a_record(run, mode) for mode in ("hooks", "ghost", "ew")}
    mode, ours = min(costs, key=costs.get), run.privacy
    if costs[mode] == math.inf:
        sys.exit("No mode of Opacus can train this model.")
    share = math.sqrt(seconds / costs[mode] / (ours.steps * ours.batch_size))
    steps, size = math.ceil(ours.steps * share), math.ceil(ours.batch_size * share)
    noise = noise_for(settings.privacy.target_epsilon, size / len(run.train), steps, ours.delta)
    began = time.process_time()
    for _ in itertools.islice(_steps(run, run.model, mode, size, noise), steps):
        pass
    print(f"  Opacus {mode}: {time.process_time() - began:.0f} s of {seconds:.0f}", file=sys.stderr)
    folder.mkdir(exist_ok=True)
    save_pretrained(run.model, run.tokenizer, run.task_info, folder)
    return steps, size
