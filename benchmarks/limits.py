"""Peak memory at length 1,024, growth with records and batch, and the time of `--help`.

    .venv/bin/python -m benchmarks.limits

Each run is `truetune train` in a process of its own, and its memory is that process's peak.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import WORDS


def private_on(records):
    """The count is declared, since a noised one would change the work in a step."""
    return f"--noise_multiplier 1 --num_records {records}"


def measured(*arguments):
    """Seconds and GiB."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "truetune", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 2 ** (
        30 if sys.platform == "darwin" else 20
    )


def trained(model, records, words, flags):
    draw = random.Random(0)
    texts = (" ".join(draw.choices(WORDS.split(), k=words)) for _ in range(records))
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "records.jsonl"
        data.write_text("\n".join(json.dumps({"text": text}) for text in texts))
        files = f"--model_name {model} --data_path {data} --output_dir {folder}/out"
        return measured("train", *f"{files} {flags}".split())


def memory(model):
    """Two steps of two passes, so that the peak holds gradients and the optimizer's state."""
    print(
        "| trained | checkpointing | ordinary, GiB | private, GiB | ratio |\n" + "| --- " * 5 + "|"
    )
    for checkpoints in (True, False):
        for lora in (False, True):
            flags = "--global_batch_size 4 --batch_size 2 --max_steps 2 "
            flags += f"--use_peft {lora} --gradient_checkpointing {checkpoints} "
            ways = "", private_on(4)
            ordinary, private = (trained(model, 4, 1100, flags + way)[1] for way in ways)
            cells = "LoRA" if lora else "full", "yes" if checkpoints else "no"
            figures = (f"{each:.2f}" for each in (ordinary, private, private / ordinary))
            print("|", " | ".join([*cells, *figures]), "|", flush=True)


def growth(model):
    """On one narrow layer, so that what truetune itself does for a record weighs most."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(model, n_layer=1, n_embd=16, n_head=1)
    print("| records | batch | steps | seconds | GiB |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as tiny:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tiny)
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(tiny)
        sizes = (2000, 100, 1), (2000, 100, 20), (20_000, 100, 200), (2000, 1000, 20)
        for records, batch, steps in sizes:
            flags = f"--global_batch_size {batch} --max_steps {steps} {private_on(records)}"
            seconds, peak = trained(tiny, records, 7, flags)
            print(f"| {records:,} | {batch:,} | {steps} | {seconds:.1f} | {peak:.2f} |", flush=True)


def start_up(_):
    for arguments in (["--help"], ["train", "--help"]):
        seconds = sorted(measured(*arguments)[0] for _ in range(11))[5]
        print(f"truetune {' '.join(arguments)}: {seconds:.2f} s")


def main():
    parts = {part.__name__: part for part in (start_up, memory, growth)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    for name in parser.parse_args().parts:
        parts[name]("distilbert/distilgpt2")
        print(flush=True)


if __name__ == "__main__":
    main()
