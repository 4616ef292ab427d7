"""The peak that `truetune plan` simulates, beside that of real runs on a CPU.

    .venv/bin/python -m benchmarks.plan_accuracy

The real peak is from the allocator's own events, over the whole of `train` on the first rank: the
loading, the checks, two steps and the saving.
"""

import argparse
import contextlib
import io
import json
import os
import random
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.workloads import WORDS
from truetune.distributed.launch import launch, launched_ranks

PRIVATE = "--noise_multiplier 5"
RUNS = [
    (1, ""),
    (1, PRIVATE),
    (1, f"{PRIVATE} --use_peft --load_in_4bit --gradient_checkpointing"),
    (2, "--fsdp --bf16"),
    (2, f"{PRIVATE} --fsdp"),
    (4, "--fsdp"),
    (4, f"{PRIVATE} --fsdp --gradient_checkpointing"),
]


def be_a_rank(result, flags):
    import torch

    from truetune.cli import main
    from truetune.training.setup.auto_batch_size import peak_bytes

    def train(_):
        with contextlib.redirect_stdout(io.StringIO()):
            if status := main(["train", *flags]):
                sys.exit(status)

    peak = peak_bytes(train, 0, torch.device("cpu"))
    if os.environ["RANK"] == "0":
        result.write_text(str(peak))


def measured(flags, ranks, folder):
    command = [sys.executable, "-m", "benchmarks.plan_accuracy", str(folder / "peak"), *flags]
    if status := launch(command, ranks):
        sys.exit(status)
    return int((folder / "peak").read_text())


def simulated(flags, ranks):
    from truetune.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as said:
        main(["plan", *flags, "--world_size", str(ranks)])
    size, unit = re.search(r"  peak +([\d,.]+) (\w+)", said.getvalue()).groups()
    return float(size.replace(",", "")) * {"MiB": 2**20, "GiB": 2**30}[unit]


def write_model(folder):
    """A Llama of 21M weights. Their values do not change its memory."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=192,
        intermediate_size=768,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=255)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    options, draw = parser.parse_args(), random.Random(0)
    print("| Ranks | Flags | Simulated, MiB | Real, MiB | Ratio |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as name:
        write_model((folder := Path(name)) / "model")
        for ranks, more in (run for run in RUNS if run[0] in options.ranks):
            texts = (draw.choices(WORDS.split(), k=options.tokens) for _ in range(4 * ranks))
            lines = (json.dumps({"text": " ".join(text)}) for text in texts)
            (folder / "records.jsonl").write_text("\n".join(lines))
            flags = (
                f"--model_name {folder}/model --data_path {folder}/records.jsonl --use_cpu "
                f"--output_dir {folder}/out --overwrite_output_dir --max_steps 2 --batch_size 2 "
                f"--gradient_accumulation_steps 2 {more}"
            ).split()
            if PRIVATE in more:  # A noised count would give the real run other batches.
                flags += ["--num_records", str(4 * ranks)]
            ours, real = simulated(flags, ranks), measured(flags, ranks, folder)
            cells = f"{ours / 2**20:,.0f} | {real / 2**20:,.0f} | {ours / real:.2f}"
            print(f"| {ranks} | {more and f'`{more}`'} | {cells} |", flush=True)


if __name__ == "__main__":
    be_a_rank(Path(sys.argv[1]), sys.argv[2:]) if launched_ranks() else main()
