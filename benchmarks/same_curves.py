"""The example scripts' loss curves under truetune and under the library they were written for.

    .venv/bin/python -m benchmarks.same_curves DATA

DATA holds the folders sentence_polarity, e2e and taskmaster_chats. Dropout is off.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoConfig

from tests.trainer.scripts import WRITTEN_FOR, curve, log_of
from truetune.models.load import without_dropout

JOBS = {
    "classify": ("distilbert/distilbert-base-uncased", "sentence_polarity", "train.csv", "dev.csv"),
    "describe": ("google-t5/t5-small", "e2e", "trainset.csv.gz", "devset.csv"),
    "chat": ("HuggingFaceTB/SmolLM2-135M-Instruct", "taskmaster_chats", *["chats.jsonl"] * 2),
}
HELD_OUT_LINES = 33


def steady_copy(name, folder):
    wanted = ["*.json", "model.safetensors", "*.txt", "*.model", "*.jinja"]
    source = Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*"))
    without_dropout(AutoConfig.from_pretrained(source)).save_pretrained(folder)
    for file in source.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    return folder


def compare(script, data, folder, steps):
    name, subfolder, train, dev = JOBS[script]
    lines = (data / subfolder / dev).read_text(encoding="utf-8").splitlines(keepends=True)
    (folder / dev).write_text("".join(lines[:HELD_OUT_LINES]), encoding="utf-8")
    files = steady_copy(name, folder / "model"), data / subfolder / train, folder / dev
    ours, theirs = (
        log_of(script, library, *files, folder / library, max_steps=steps)
        for library in ("truetune", WRITTEN_FOR[script])
    )
    losses = np.array([curve(log, "loss") for log in (ours, theirs)])
    first, last, worst = *losses[1, [0, -1]], np.abs(losses[0] - losses[1]).max()
    held_out = " and ".join(f"{curve(log, 'eval_loss')[-1]:.4f}" for log in (ours, theirs))
    return f"| {script} | {name} | {first:.3f} to {last:.3f} | {worst:.0e} | {held_out} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    options, rows = parser.parse_args(), []
    for script in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(compare(script, options.data, Path(folder), options.steps))
    print("| script | model | loss | largest difference | held-out loss, ours and theirs |")
    print("| --- " * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
