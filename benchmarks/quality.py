"""What the defaults score, beside an ordinary run, the private head alone, and Opacus.

    .venv/bin/python -m benchmarks.quality polarity DATA RUNS
    .venv/bin/python -m benchmarks.quality options DATA RUNS

DATA holds the folders that `TASKS` names. Models and scores are kept in RUNS, and the same command
goes on where it was stopped. `options` reads only a dev set.
"""

import argparse
import contextlib
import gc
import io
import json
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.workloads import E2E, POLARITY
from truetune.cli import main as truetune
from truetune.cli.entry import prefer_huge_pages
from truetune.training.setup import recipe

# Those of Li et al. (2021).
PUBLISHED = "--learning_rate 2e-3 --per_example_max_grad_norm 0.1 --target_delta 8e-6"
FULL_LENGTH = "--max_steps 411 --global_batch_size 1024"
ROWS = ("private", "head", "ordinary", "opacus")
OPTIONS = {
    "": (1e-3, 2e-3, 4e-3),
    "--clipping by_layer": (1e-3, 2e-3),
    "--average_weights": (1e-3, 2e-3),
    "--bias_only": (5e-3, 2e-2),
}


@dataclass(frozen=True)
class Task:
    model: str
    train: str
    columns: str
    held_out: str
    metrics: dict[str, str]  # their names in `truetune evaluate`, and in a table
    epsilon: float
    length: str = ""  # flags, for a task that is not left to the defaults
    scoring: str = ""


BERT, GPT = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
CLASSES = {"accuracy": "accuracy", "loss": "loss"}
TEXTS = "e2e/testset_w_refs.csv", {"bleu": "BLEU", "rougeL": "ROUGE-L"}
DEV = "e2e/devset.csv", {"loss": "loss"}
TASKS = {
    "polarity": Task(BERT, *POLARITY, "sentence_polarity/dev.csv", CLASSES, 3),
    "sst2": Task(BERT, "sst2/train.csv.gz", "", "sst2/dev.csv", CLASSES, 8),
    "cifar10": Task(
        "facebook/dinov2-small", "cifar10/train.tar.gz", "", "cifar10/test.tar.gz", CLASSES, 2
    ),
    "ncbi": Task(
        BERT, "ncbi_disease/train.jsonl.gz", "", "ncbi_disease/test.jsonl", {"f1": "F1"}, 8
    ),
    "e2e": Task(
        GPT,
        *E2E,
        *TEXTS,
        8,
        "--max_steps 100",
        "--metrics bleu rouge --max_new_tokens 64 --num_beams 5",
    ),
    "options": Task(
        GPT,
        *E2E,
        *DEV,
        3,
        "--max_steps 25 --global_batch_size 16",
        "--metrics loss --max_eval_samples 25",
    ),
}


@dataclass(frozen=True)
class Bench:
    task: Task
    data: Path
    runs: Path

    def flags(self, more):
        task = self.task
        files = ["--model_name", task.model, "--data_path", str(self.data / task.train)]
        return [*files, *f"{task.columns} {task.length} {more}".split()]

    def result(self, name, train):
        """`train` is given a folder to fill, and returns its number of steps."""
        task = self.task
        words = [task.train.split("/")[0], *task.length.split(), *name.split()]
        folder = self.runs / "_".join(word.lstrip("-") for word in words)
        stored = folder.with_name(f"{folder.name}.json")
        self.runs.mkdir(parents=True, exist_ok=True)
        found = json.loads(stored.read_text()) if stored.exists() else {"seconds": 0}
        if "steps" not in found:
            began = time.process_time()
            try:
                found["steps"] = train(folder)
            finally:
                found["seconds"] += time.process_time() - began
                stored.write_text(json.dumps(found))
        if "scores" not in found:
            held_out = ["--data_path", str(self.data / task.held_out), "--json"]
            flags = f"{task.columns} {task.scoring}".split()
            found["scores"] = json.loads(_quietly(["evaluate", str(folder), *held_out, *flags]))
            stored.write_text(json.dumps(found))
        return found

    def ours(self, more, name=""):
        def train(folder):
            saving = "--save_steps 0.34 --save_total_limit 1 --resume_from_checkpoint"
            _quietly(["train", *self.flags(f"{more} {saving}"), "--output_dir", str(folder)])
            log = folder.with_name(f"{folder.name}.run") / "log.jsonl"
            return json.loads(log.read_text().splitlines()[-1])["step"]

        return self.result(f"{name} {more}".strip() or "ordinary", train)

    def head_alone(self, more):
        with patch.object(recipe, "_MOST_HEAD_SHARE", 0):
            return self.ours(more, "head")

    def opacus(self, more, seconds):
        from benchmarks.opacus_in_time import train

        flags = self.flags(f"{more} --private_head False")
        return self.result(f"opacus {more} {seconds:.0f}", partial(train, flags, seconds))

    def show_header(self, *first):
        names = [*first, "steps", "processor minutes", *self.task.metrics.values()]
        print("|", " | ".join(names), "|\n" + "| --- " * len(names) + "|", flush=True)

    def show(self, found, *first):
        scores = (f"{found['scores'][name]:.4g}" for name in self.task.metrics)
        work = str(found["steps"]), f"{found['seconds'] / 60:.1f}"
        print("|", " | ".join([*first, *work, *scores]), "|", flush=True)


def _quietly(arguments):
    gc.collect()  # the last run's model
    with contextlib.redirect_stdout(io.StringIO()) as said:
        status = truetune(arguments)
    if status:
        sys.exit(status)
    return said.getvalue()


def compare_budgets(bench, private, ordinary, rows, minutes):
    bench.show_header("run")
    for row in rows:
        if row == "private":
            bench.show(bench.ours(private), "private")
        elif row == "head":
            bench.show(bench.head_alone(private), "the private head alone")
        elif row == "ordinary":
            bench.show(bench.ours(ordinary), "no privacy")
        else:
            seconds = 60 * minutes if minutes else bench.ours(private)["seconds"]
            bench.show(bench.opacus(private, seconds), "Opacus")


def compare_options(bench, seeds):
    """With one seed, all get the same draws, dropout and noise, so differences are the option's."""
    bench.show_header("option", "rate", "seed")
    for seed in range(seeds):
        for option, rates in OPTIONS.items():
            for rate in rates:
                flags = f"--target_epsilon 3 --insecure_privacy_seed {seed} --learning_rate {rate}"
                bench.show(
                    bench.ours(f"{flags} {option}"), option or "none", f"{rate:g}", str(seed)
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--epsilon", type=float)
    parser.add_argument("--length", help="flags for the steps and the batch, in place of the usual")
    parser.add_argument("--full", action="store_true", help="the published budget, for a GPU")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["private"])
    parser.add_argument("--private", help="flags for the private runs, in place of the usual ones")
    parser.add_argument("--ordinary", default="", help="flags for the run without privacy")
    parser.add_argument("--minutes", type=float, help="for Opacus, in place of the private run's")
    parser.add_argument("--seeds", type=int, default=1, help="for `options`")
    options = parser.parse_args()
    task = TASKS[options.task]
    if options.full:
        if options.task != "e2e":
            parser.error("--full is for e2e")
        task = replace(task, length=FULL_LENGTH)
    bench = Bench(replace(task, length=options.length or task.length), options.data, options.runs)
    if "head" in options.rows and bench.task.length:
        parser.error("the head alone is for a classifier that is given no length")
    prefer_huge_pages()
    if options.task == "options":
        compare_options(bench, options.seeds)
    else:
        more = PUBLISHED * options.full if options.private is None else options.private
        private = f"--target_epsilon {options.epsilon or task.epsilon:g} {more}"
        compare_budgets(bench, private, options.ordinary, options.rows, options.minutes)


if __name__ == "__main__":
    main()
