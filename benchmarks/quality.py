"""What a budget of privacy and time buys, and how Opacus does with the same.

    .venv/bin/python -m benchmarks.quality e2e DATA RUNS
    .venv/bin/python -m benchmarks.quality polarity DATA RUNS
    .venv/bin/python -m benchmarks.quality options DATA RUNS

DATA holds the folders e2e and sentence_polarity. Models and scores are kept in RUNS, and the same
command goes on where it was stopped. `options` reads only a dev set, and is what defaults rest on.
"""

import argparse
import contextlib
import gc
import io
import json
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.workloads import E2E, POLARITY
from truetune.cli import main as truetune
from truetune.cli.entry import prefer_huge_pages

# Li et al. (2021). The rate is also the better one in `options`.
PUBLISHED = "--learning_rate 2e-3 --per_example_max_grad_norm 0.1 --target_delta 8e-6"
FULL_STEPS, FULL_BATCH = 411, 1024
OPTIONS = {
    "": (1e-3, 2e-3, 4e-3),
    "--clipping automatic": (1e-3,),
    "--clipping by_layer": (1e-3, 2e-3),
    "--noise_corrected_adam": (5e-4, 1e-3, 2e-3),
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
    steps: int
    batch: int
    scoring: str = ""


CLASSES = "sentence_polarity/dev.csv", {"accuracy": "accuracy", "loss": "loss"}
TEXTS = "e2e/testset_w_refs.csv", {"bleu": "BLEU", "rougeL": "ROUGE-L"}
DEV = "e2e/devset.csv", {"loss": "loss"}
TASKS = {
    "e2e": Task(
        "distilbert/distilgpt2", *E2E, *TEXTS, 40, 48, "--metrics bleu rouge --max_new_tokens 64"
    ),
    "polarity": Task("distilbert/distilbert-base-uncased", *POLARITY, *CLASSES, 30, 96),
    "options": Task(
        "distilbert/distilgpt2", *E2E, *DEV, 25, 16, "--metrics loss --max_eval_samples 25"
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
        steps = f"--max_steps {task.steps} --global_batch_size {task.batch}"
        return [*files, *f"{task.columns} {steps} {more}".split()]

    def result(self, name, train):
        """`train` is given a folder to fill, and returns its steps and batch size."""
        task = self.task
        words = [task.model.split("/")[1], str(task.steps), str(task.batch), *name.split()]
        folder = self.runs / "_".join(word.lstrip("-") for word in words)
        stored = folder.with_name(f"{folder.name}.json")
        self.runs.mkdir(parents=True, exist_ok=True)
        found = json.loads(stored.read_text()) if stored.exists() else {"seconds": 0}
        if "steps" not in found:
            began = time.process_time()
            try:
                found["steps"], found["batch"] = train(folder)
            finally:
                found["seconds"] += time.process_time() - began
                stored.write_text(json.dumps(found))
        if "scores" not in found:
            held_out = ["--data_path", str(self.data / task.held_out), "--json"]
            flags = f"{task.columns} --batch_size 64 {task.scoring}".split()
            found["scores"] = json.loads(_quietly(["evaluate", str(folder), *held_out, *flags]))
            stored.write_text(json.dumps(found))
        return found

    def ours(self, more):
        def train(folder):
            saving = "--save_steps 0.34 --save_total_limit 1 --resume_from_checkpoint"
            _quietly(["train", *self.flags(f"{more} {saving}"), "--output_dir", str(folder)])
            return self.task.steps, self.task.batch

        return self.result(more or "ordinary", train)

    def opacus(self, more, seconds):
        from benchmarks.opacus_in_time import train

        return self.result(
            f"opacus {more}", lambda folder: train(self.flags(more), seconds, folder)
        )

    def show_header(self, *first):
        names = [*first, "steps x batch", "processor minutes", *self.task.metrics.values()]
        print("|", " | ".join(names), "|\n" + "| --- " * len(names) + "|", flush=True)

    def show(self, found, *first):
        scores = (f"{found['scores'][name]:.4g}" for name in self.task.metrics)
        work = f"{found['steps']} x {found['batch']}", f"{found['seconds'] / 60:.1f}"
        print("|", " | ".join([*first, *work, *scores]), "|", flush=True)


def _quietly(arguments):
    gc.collect()  # the last run's model
    with contextlib.redirect_stdout(io.StringIO()) as said:
        status = truetune(arguments)
    if status:
        sys.exit(status)
    return said.getvalue()


def compare_budgets(bench, private, ordinary, rows):
    bench.show_header("library", "epsilon")
    for row in rows:
        if row == "none":
            bench.show(bench.ours(ordinary), "truetune", "no privacy")
        elif row == "opacus":
            flags = f"--target_epsilon 8 {private}"
            bench.show(bench.opacus(flags, bench.ours(flags)["seconds"]), "Opacus", "8")
        else:
            bench.show(bench.ours(f"--target_epsilon {row} {private}"), "truetune", row)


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
    parser.add_argument("--steps", type=int)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--full", action="store_true", help="the published budget, for a GPU")
    parser.add_argument("--rows", nargs="+", default=["8", "3", "none", "opacus"])
    parser.add_argument("--private", help="flags for the private runs, in place of the usual ones")
    parser.add_argument("--seeds", type=int, default=1, help="for `options`")
    options = parser.parse_args()
    task = TASKS[options.task]
    if options.full:
        if options.task != "e2e":
            parser.error("--full is for e2e")
        task = replace(
            task, steps=FULL_STEPS, batch=FULL_BATCH, scoring=f"{task.scoring} --num_beams 5"
        )
    task = replace(task, steps=options.steps or task.steps, batch=options.batch or task.batch)
    bench = Bench(task, options.data, options.runs)
    prefer_huge_pages()
    if options.task == "options":
        compare_options(bench, options.seeds)
    else:
        is_short_e2e = options.task == "e2e" and not options.full
        private, ordinary = (
            PUBLISHED * (options.task == "e2e"),
            "--learning_rate 5e-4" * is_short_e2e,
        )
        compare_budgets(bench, options.private or private, ordinary, options.rows)


if __name__ == "__main__":
    main()
