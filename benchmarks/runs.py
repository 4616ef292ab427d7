"""An epoch by truetune, by Hugging Face's trainers and by Opacus, on the same tokens.

    .venv/bin/python -m benchmarks.runs --data DATA --chart docs/speed.svg

DATA holds the folders e2e, sentence_polarity, dolly and taskmaster_chats. Without it the records
are made up.
"""

import argparse
import itertools
import json
import math
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.turns import Worker
from benchmarks.workloads import WORKLOADS, Workload

HEADER = (
    "| workload | trained | private, s | ordinary, s | private / Trainer | private / its best "
    "batching | ordinary / Trainer | Opacus / private | share of peak: private, ordinary, Trainer |"
)
_WARM_UP = 5  # private steps; the first eight passes bring comparisons with the loop
OPACUS = ("Opacus hooks", "Opacus ghost", "Opacus ew")
EARLIER = "private, first heat"
TRAINERS = ("Trainer", "grouped", "padding-free")


@dataclass(frozen=True)
class Job:
    workload: Workload
    lora: bool
    bf16: bool
    device: str
    folder: Path
    steps: int
    task: str = ""
    items: tuple = ()
    labels: tuple | None = None

    @property
    def flags(self):
        step, micro = self.workload.step, self.workload.micro
        flags = f"--model_name {self.workload.model} --data_path {self.folder}/records.jsonl "
        flags += f"--global_batch_size {step} --per_device_train_batch_size {micro} "
        flags += (
            f"--max_steps {_WARM_UP + 2 * self.steps} --use_peft {self.lora} --bf16 {self.bf16} "
        )
        return f"{flags} {self.workload.flags}".split()


def ours(job, flags):
    from truetune.cli import main

    return main(["train", *job.flags, *flags.split()])


def peer(name, job):
    from benchmarks.peers import PEERS

    return PEERS[name](job)


def as_the_command_line():
    from truetune.cli.entry import prefer_huge_pages

    prefer_huge_pages()


def prepared(job, data):
    """The job with truetune's tokens, and the multiplications and additions that they need."""
    from truetune.cli.train import PARSER
    from truetune.distributed.process_group import Ranks
    from truetune.settings.train import TrainSettings
    from truetune.training.setup.from_flags import prepare

    records = job.workload.records(data, job.steps * job.workload.step)
    (job.folder / "records.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = TrainSettings.of(PARSER.parse([*job.flags, "--use_peft", "False"]))
    run = prepare(settings, lambda _: None, will_write=False, ranks=Ranks(is_simulated=True))
    items = tuple(run.train.source.items)
    job = replace(job, task=run.task_info.task.name, items=items, labels=run.task_info.labels)
    return job, useful_flops(job, run.model)


def useful_flops(job, model):
    """In linear layers, without padding, and in the output layer only where there is a target."""
    inputs = sum(len(item.input_ids) for item in job.items)
    targets = sum(item.target_count for item in job.items)
    total = 0
    for name, module in model.named_modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            decodes = "decoder" in name and not name.endswith(
                ("EncDecAttention.k", "EncDecAttention.v")
            )
            tokens = targets if decodes or "lm_head" in name or "classifier" in name else inputs
            total += tokens * module.weight.numel() * (4 if job.lora else 6)
    return total


def fair_seed(job):
    """One whose timed epochs each draw the file's number of records, and up to 1% more tokens."""
    from truetune.privacy.randomness import SecretKey
    from truetune.privacy.sampling import poisson_draw

    lengths = [len(item.input_ids) + item.target_count for item in job.items]

    def is_fair(key, first):
        steps = range(first, first + job.steps)
        drawn = [k for s in steps for k in poisson_draw(key, s, len(lengths), 1 / job.steps)]
        return (
            len(drawn) == len(lengths)
            and 1 <= sum(lengths[k] for k in drawn) / sum(lengths) <= 1.01
        )

    firsts = _WARM_UP + 1, _WARM_UP + 1 + job.steps
    keys = enumerate(map(SecretKey.insecure, itertools.count()))
    return next(seed for seed, key in keys if all(is_fair(key, first) for first in firsts))


def private_flags(job):
    """A census of so few records would change the sample rate, and release no label."""
    flags = f"--noise_multiplier 1 --insecure_privacy_seed {fair_seed(job)} "
    flags += f"--num_records {len(job.items)}"
    return f"{flags} --labels {' '.join(job.labels)}" if job.labels else flags


def quickest_opacus(job, worker):
    """Its modes are tried one at a time on the same step, as together they outgrow the memory."""
    seconds = {}
    for mode in OPACUS:
        worker.start(partial(peer, mode, job))
        if taken := worker.step():
            seconds[mode] = taken
        print(f"  {mode}: {f'{taken:.1f} s' if taken else worker.failure}", file=sys.stderr)
        worker.dismiss()
    return min(seconds, key=seconds.get, default=None)


def warm_up(job, worker, name, flags, steps):
    first = worker.start(partial(ours, job, f"{flags} --output_dir {job.folder / name}"))
    later = [worker.step() for _ in range(steps - 1)]
    if worker.failure:
        sys.exit(f"The {name} run fails: {worker.failure}")
    print(f"  {name} loads in {first:.1f} s, and warms up in {sum(later):.1f}", file=sys.stderr)


def epoch_in_turns(job, workers):
    seconds = dict.fromkeys(workers, 0.0)
    for _ in range(job.steps):
        for name in list(seconds):
            if (taken := workers[name].step()) is None:
                print(f"  {name} fails: {workers[name].failure}", file=sys.stderr)
                del seconds[name]
            else:
                seconds[name] += taken
    print("  " + ", ".join(f"{k} {v:.1f} s" for k, v in seconds.items()), file=sys.stderr)
    return seconds


def seconds_of(job, workers):
    """In two heats, to fit the memory. The private run takes an epoch in each."""
    private, seconds = workers["private"], {}
    mode = quickest_opacus(job, workers["Opacus"]) if "Opacus" in workers else None
    warm_up(job, private, "private", private_flags(job), _WARM_UP)
    workers = workers | ({mode: workers["Opacus"]} if mode else {})
    heats = {EARLIER: (mode, "padding-free"), "private": ("ordinary", "Trainer", "grouped")}
    for label, names in heats.items():
        others = {name: workers[name] for name in names if name in workers}
        for name, worker in others.items():
            if name == "ordinary":  # so that a whole epoch is timed
                warm_up(job, worker, name, "", job.steps)
            else:
                worker.start(partial(peer, name, job))
        seconds |= epoch_in_turns(job, {label: private, **others})
        for worker in others.values():
            worker.dismiss()
    private.dismiss()
    return seconds


def matmul_peak(device, bf16):
    import torch
    from torch.utils.benchmark import Timer

    from truetune.gradients.fused.cpu_matmul import product

    size, dtype = 1024 if device == "cpu" else 8192, torch.bfloat16 if bf16 else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    names = {"product": product, "matrix": matrix}
    timer = Timer("product(matrix, matrix.T)", globals=names, num_threads=torch.get_num_threads())
    return 2 * size**3 / min(timer.timeit(1).median for _ in range(60))


def against_opacus(seconds):
    """Its time over the private run's, and its mode."""
    return next(((seconds[k] / seconds[EARLIER], k[7:]) for k in OPACUS if k in seconds), None)


def row_of(seconds):
    private, ordinary, theirs = (seconds[name] for name in ("private", "ordinary", "Trainer"))
    packed = seconds.get("padding-free", math.inf) * private / seconds[EARLIER]
    best = min(theirs, seconds.get("grouped", theirs), packed)
    opacus = "{:.1f}, {}".format(*found) if (found := against_opacus(seconds)) else "none ran"
    ratios = (f"{ratio:.2f}" for ratio in (private / theirs, private / best, ordinary / theirs))
    shares = ", ".join(f"{seconds['at peak'] / each:.0%}" for each in (private, ordinary, theirs))
    return f"{private:.1f}", f"{ordinary:.1f}", *ratios, opacus, shares


def bars_of(seconds):
    private, found = seconds["private"] / seconds["Trainer"], against_opacus(seconds)
    return private, 1.0, found and found[0] * private


def options_of(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--tunings", nargs="+", default=["full", "LoRA"], choices=["full", "LoRA"])
    parser.add_argument("--steps", type=int, default=2, help="in the timed epoch")
    spared = (*TRAINERS[1:], "Opacus")
    parser.add_argument("--without", nargs="+", default=[], choices=spared, help="to save memory")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--results", type=Path, help="keeps finished rows, which a rerun skips")
    parser.add_argument("--chart", type=Path)
    return parser.parse_args(arguments)


def main(options):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    is_resumed = options.results and options.results.exists()
    results = json.loads(options.results.read_text()) if is_resumed else {}
    peak = matmul_peak(device, options.bf16)
    print(f"Matmul peak on {device}, {torch.get_num_threads()} threads: {peak / 1e9:,.0f} GFLOPS\n")
    workers = {name: Worker(as_the_command_line) for name in ("private", "ordinary")}
    workers |= {name: Worker(dict) for name in (*TRAINERS, "Opacus") if name not in options.without}
    print(HEADER, "| --- " * (HEADER.count("|") - 1) + "|", sep="\n", flush=True)
    rows = list(itertools.product(options.workloads, options.tunings))
    for name, tuning in rows:
        if (row := f"{name}, {tuning}") not in results:
            with tempfile.TemporaryDirectory() as folder:
                how = tuning == "LoRA", options.bf16, device, Path(folder), options.steps
                job, flops = prepared(Job(WORKLOADS[name], *how), options.data)
                results[row] = seconds_of(job, workers) | {"at peak": flops / peak}
            if options.results:
                options.results.write_text(json.dumps(results, indent=1))
        print("|", " | ".join([name, tuning, *row_of(results[row])]), "|", flush=True)
    if options.chart:
        options.chart.write_text(
            chart({row: bars_of(results[row]) for row in map(", ".join, rows)})
        )


if __name__ == "__main__":
    main(options_of(sys.argv[1:]))
