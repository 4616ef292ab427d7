"""A whole private run of 30 steps, beside one by Hugging Face's trainer with no privacy.

    .venv/bin/python -m benchmarks.short_run --data DATA

The two take turns step by step. Loading, checks and recording count, and saving does not. The
trainer also takes one step of four-token records first.
"""

import argparse
import itertools
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.runs import Job, as_the_command_line, ours, peer, prepared
from benchmarks.turns import Worker
from benchmarks.workloads import WORKLOADS
from truetune.privacy.randomness import SecretKey
from truetune.privacy.sampling import poisson_draw

STEPS = 30


def private_flags(job):
    """The seed is the first whose steps draw as many tokens as the file has, or up to 1% more."""
    lengths = [len(item.input_ids) + item.target_count for item in job.items]

    def share(seed):
        key, steps = SecretKey.insecure(seed), range(1, STEPS + 1)
        drawn = (k for step in steps for k in poisson_draw(key, step, len(lengths), 1 / STEPS))
        return sum(lengths[k] for k in drawn) / sum(lengths)

    seed = next(seed for seed in itertools.count() if 1 <= share(seed) <= 1.01)
    flags = f"--noise_multiplier 1 --insecure_privacy_seed {seed} --num_records {len(lengths)}"
    flags += f" --max_steps {STEPS} --output_dir {job.folder / 'private'}"
    return f"{flags} --labels {' '.join(job.labels)}" if job.labels else flags


def seconds_of(job):
    private, trainer = Worker(as_the_command_line), Worker(dict)
    ours_took = [private.start(partial(ours, job, private_flags(job)))]
    theirs_took = [trainer.start(partial(peer, "Trainer", job)), trainer.step()]
    for _ in range(STEPS - 1):
        ours_took.append(private.step())
        theirs_took.append(trainer.step())
    for worker in (private, trainer):
        assert worker.failure is None, worker.failure
        worker.dismiss()
    return sum(ours_took), sum(theirs_took)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path)
    usual = ["distilgpt2 e2e", "distilbert polarity"]
    parser.add_argument("--workloads", nargs="+", default=usual, choices=WORKLOADS)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print("| workload | private, s | Trainer, s | ratio |\n" + "| --- " * 4 + "|")
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            job = Job(WORKLOADS[name], options.lora, options.bf16, device, Path(folder), STEPS)
            private, theirs = seconds_of(prepared(job, options.data)[0])
        print(f"| {name} | {private:.0f} | {theirs:.0f} | {private / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
