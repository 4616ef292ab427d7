"""The example scripts' loss curves under truetune and under the library they were written for.

    .venv/bin/python -m benchmarks.same_curves DATA

DATA holds the folders sentence_polarity, e2e and taskmaster_chats. Dropout is off. A cell gives the
largest difference, and how long it stayed within 1e-4. Training amplifies rounding, so where curves
part, a control runs the original library again with nothing changed but the matmul back end.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoConfig

from tests.compat.trainer.scripts import WRITTEN_FOR, curve, log_of
from truetune.gradients.fused.cpu_matmul import QuickProducts
from truetune.models.from_pretrained import without_dropout

JOBS = {
    "classify": ("distilbert/distilbert-base-uncased", "sentence_polarity", "train.csv", "dev.csv"),
    "describe": ("google-t5/t5-small", "e2e", "trainset.csv.gz", "devset.csv"),
    "chat": ("HuggingFaceTB/SmolLM2-135M-Instruct", "taskmaster_chats", *["chats.jsonl"] * 2),
}
HELD_OUT_LINES, TOLERANCE = 9, 1e-4


def steady_copy(name, folder, dtype):
    wanted = ["*.json", "model.safetensors", "*.txt", "*.model", "*.jinja"]
    source = Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*"))
    without_dropout(AutoConfig.from_pretrained(source, dtype=dtype)).save_pretrained(folder)
    for file in source.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.resolve())
    return folder


def compare(script, data, folder, steps, dtype):
    name, subfolder, train, dev = JOBS[script]
    lines = (data / subfolder / dev).read_text(encoding="utf-8").splitlines(keepends=True)
    (folder / dev).write_text("".join(lines[:HELD_OUT_LINES]), encoding="utf-8")
    files = steady_copy(name, folder / "model", dtype), data / subfolder / train, folder / dev

    def losses_under(library, name):
        return np.array(
            curve(log_of(script, library, *files, folder / name, max_steps=steps), "loss")
        )

    theirs = losses_under(WRITTEN_FOR[script], "theirs")
    drifts = [np.abs(losses_under("truetune", "ours") - theirs)]
    if drifts[0].max() > TOLERANCE:
        with QuickProducts():
            drifts.append(np.abs(losses_under(WRITTEN_FOR[script], "control") - theirs))
    cells = [f"{d.max():.0e}, {int(np.cumprod(d <= TOLERANCE).sum())} steps" for d in drifts]
    return f"| {script} | {name} | {theirs[0]:.3f} to {theirs[-1]:.3f} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--scripts", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    options, rows = parser.parse_args(), []
    for script in options.scripts:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(compare(script, options.data, Path(folder), options.steps, options.dtype))
    print("| script | model | loss | truetune | control |", "| --- " * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
