"""An epoch by truetune, by Hugging Face's trainers and by Opacus, on the same tokens.

    .venv/bin/python -m benchmarks.runs --data DATA --chart docs/speed.svg

DATA holds the folders e2e, sentence_polarity, dolly and taskmaster_chats. Without it the records
are made up.
"""

import argparse
import itertools
import json
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.turns import Worker
from benchmarks.workloads import WORKLOADS, Workload

HEADER = (
    "| workload | trained | private, s | ordinary, s | private / Trainer | private / its best "
    "batching | ordinary / Trainer | Opacus / private | share of peak: private, ordinary, Trainer |"
)
_WARM_UP = 5  # private steps; the first eight passes bring comparisons with the loop
OPACUS = ("Opacus hooks", "Opacus ghost", "Opacus ew")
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
    from truetune.ranks.group import Ranks
    from truetune.settings.train import TrainSettings
    from truetune.training.prepare import prepare

    records = job.workload.records(data, job.steps * job.workload.step)
    (job.folder / "records.jsonl").write_text("\n".join(map(json.dumps, records)))
    settings = TrainSettings.of(PARSER.parse([*job.flags, "--use_peft", "False"]))
    run = prepare(settings, lambda _: None, will_write=False, ranks=Ranks(are_imagined=True))
    job = replace(job, task=run.usage.task, items=tuple(run.train.source.items))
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
    """One whose timed draws hold as many records as an epoch, and within 1% as many tokens."""
    from truetune.privacy.randomness import SecretKey
    from truetune.privacy.sampling import poisson_draw

    lengths = [len(item.input_ids) + item.target_count for item in job.items]
    for seed in itertools.count():
        key, steps = SecretKey.insecure(seed), range(_WARM_UP + 1, _WARM_UP + job.steps + 1)
        drawn = [k for s in steps for k in poisson_draw(key, s, len(lengths), 1 / job.steps)]
        share = sum(lengths[k] for k in drawn) / sum(lengths)
        if len(drawn) == len(lengths) and 1 <= share <= 1.01:
            return seed
    raise AssertionError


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


def seconds_of(job, workers):
    workers = dict(workers)
    opacus = workers.pop("Opacus", None)
    if mode := opacus and quickest_opacus(job, opacus):
        workers[mode] = opacus
    private = f"--noise_multiplier 1 --insecure_privacy_seed {fair_seed(job)}"
    # The ordinary run's timed steps must be one whole epoch.
    for name, flags, untimed in (("private", private, _WARM_UP), ("ordinary", "", job.steps)):
        first = workers[name].start(partial(ours, job, f"{flags} --output_dir {job.folder / name}"))
        warm_up = " + ".join(f"{workers[name].step():.1f}" for _ in range(untimed - 1))
        print(f"  {name} loads and warms up in {first:.1f} + {warm_up} s", file=sys.stderr)
    for name in (name for name in (*TRAINERS, mode) if name in workers):
        workers[name].start(partial(peer, name, job))
    seconds = dict.fromkeys(workers, 0.0)
    for _ in range(job.steps):
        for name in list(seconds):
            if (taken := workers[name].step()) is None:
                print(f"  {name} fails: {workers[name].failure}", file=sys.stderr)
                del seconds[name]
            else:
                seconds[name] += taken
    for worker in workers.values():
        worker.dismiss()
    print("  " + ", ".join(f"{k} {v:.1f} s" for k, v in seconds.items()), file=sys.stderr)
    return seconds


def matmul_peak(device, bf16):
    import torch
    from torch.utils.benchmark import Timer

    from truetune.gradients.products import product

    size, dtype = 1024 if device == "cpu" else 8192, torch.bfloat16 if bf16 else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    names = {"product": product, "matrix": matrix}
    timer = Timer("product(matrix, matrix.T)", globals=names, num_threads=torch.get_num_threads())
    return 2 * size**3 / min(timer.timeit(1).median for _ in range(60))


def row_of(seconds, flops_at_peak):
    private, ordinary, theirs = (seconds[name] for name in ("private", "ordinary", "Trainer"))
    best = min(seconds.get(name, theirs) for name in TRAINERS)
    opacus = [f"{seconds[name] / private:.1f}, {name[7:]}" for name in OPACUS if name in seconds]
    ratios = (f"{ratio:.2f}" for ratio in (private / theirs, private / best, ordinary / theirs))
    shares = ", ".join(f"{flops_at_peak / each:.0%}" for each in (private, ordinary, theirs))
    return f"{private:.1f}", f"{ordinary:.1f}", *ratios, *(opacus or ["none ran"]), shares


def options_of(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--tunings", nargs="+", default=["full", "LoRA"], choices=["full", "LoRA"])
    parser.add_argument("--steps", type=int, default=2, help="in the timed epoch")
    spared = (*TRAINERS[1:], "Opacus")
    parser.add_argument("--without", nargs="+", default=[], choices=spared, help="to save memory")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--quick", action="store_true", help="for a GPU: bf16, and two workloads")
    quick = ["--bf16", "--steps", "8", "--workloads", "distilgpt2 e2e", "SmolLM2 dolly"]
    return parser.parse_args([*quick * ("--quick" in arguments), *arguments])


def main(options):
    import torch

    device, results = "cuda" if torch.cuda.is_available() else "cpu", {}
    peak = matmul_peak(device, options.bf16)
    print(f"Matmul peak on {device}, {torch.get_num_threads()} threads: {peak / 1e9:,.0f} GFLOPS\n")
    workers = {name: Worker(as_the_command_line) for name in ("private", "ordinary")}
    workers |= {name: Worker(dict) for name in (*TRAINERS, "Opacus") if name not in options.without}
    print(HEADER, "| --- " * (HEADER.count("|") - 1) + "|", sep="\n", flush=True)
    for name, tuning in itertools.product(options.workloads, options.tunings):
        with tempfile.TemporaryDirectory() as folder:
            how = tuning == "LoRA", options.bf16, device, Path(folder), options.steps
            job, flops = prepared(Job(WORKLOADS[name], *how), options.data)
            seconds = results[f"{name}, {tuning}"] = seconds_of(job, workers)
        print("|", " | ".join([name, tuning, *row_of(seconds, flops / peak)]), "|", flush=True)
    if options.chart:
        options.chart.write_text(chart(results))


def chart(results):
    """Bars of time, as a share of Trainer's without privacy."""
    ways = {"truetune, private": "#1f6fb2", "Trainer, not private": "#8a8a8a", "Opacus": "#d9822b"}
    parts, left, unit = [], 190, 130
    for place, (way, colour) in enumerate(ways.items()):
        parts.append(
            f'<rect x="{left + 160 * place}" y="32" width="10" height="10" fill="{colour}"/>'
        )
        parts.append(f'<text x="{left + 160 * place + 15}" y="41">{way}</text>')
    for row, (name, seconds) in enumerate(results.items()):
        top, opacus = 56 + 46 * row, next((seconds[k] for k in OPACUS if k in seconds), 0)
        parts.append(f'<text x="{left - 8}" y="{top + 23}" text-anchor="end">{name}</text>')
        times = seconds["private"], seconds["Trainer"], opacus
        for place, (time, colour) in enumerate(zip(times, ways.values(), strict=True)):
            share, y = time / seconds["Trainer"], top + 13 * place
            width, label = round(unit * min(share, 3.6)), f"{share:.2f}" if time else "Opacus fails"
            parts.append(f'<rect x="{left}" y="{y}" width="{width}" height="11" fill="{colour}"/>')
            parts.append(f'<text x="{left + width + 4}" y="{y + 10}">{label}</text>')
    font = 'font-family="sans-serif" font-size="12"'
    size = f'width="700" height="{60 + 46 * len(results)}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
            f'<rect {size} fill="white"/>',
            f'<text x="{left}" y="18" font-weight="bold">Time for an epoch; less is better</text>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    main(options_of(sys.argv[1:]))
