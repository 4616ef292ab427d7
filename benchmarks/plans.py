"""`truetune plan` on the jobs at their real sizes, from configs alone.

.venv/bin/python -m benchmarks.plans
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import LlamaConfig, MixtralConfig, T5Config

ZERO3 = Path(__file__).parents[1] / "examples" / "jobs" / "zero3_offload.json"
LLAMA = (
    "--model_max_length 1024 --per_device_train_batch_size 2 --gradient_accumulation_steps 32 "
    "--num_train_epochs 30 --fsdp full_shard auto_wrap --bf16 True "
    "--fsdp_transformer_layer_cls_to_wrap LlamaDecoderLayer"
)
LORA = "--use_peft --bf16 --gradient_checkpointing --max_length 1024 --batch_size 2"
QLORA = (
    "--batch_size 1 --gradient_accumulation_steps 1 --use_peft --peft_lora_r 16 --load_in_4bit "
    "--target_modules q_proj k_proj v_proj o_proj --seq_length 1024 --gradient_checkpointing True"
)
LLAMA_70B = LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
)
FLAN_T5_XL = T5Config(
    d_model=2048,
    d_ff=5120,
    num_heads=32,
    num_layers=24,
    feed_forward_proj="gated-gelu",
    tie_word_embeddings=False,
    decoder_start_token_id=0,
)
JOBS = {  # a config, ranks, records and flags
    "Llama 7B": (LlamaConfig(), 32, 1000, LLAMA),
    "Flan-T5-xl": (
        FLAN_T5_XL,
        4,
        1000,
        f"--deepspeed {ZERO3} --bf16 --batch_size 8 --max_length 512",
    ),
    "Mixtral 8x7B": (MixtralConfig(), 4, 1000, QLORA),
    "Llama 7B, LoRA": (LlamaConfig(), 1, 1000, LORA),
    "Llama 70B": (LLAMA_70B, 512, 50_000, f"{LLAMA} --gradient_checkpointing"),
}


def planned(job, more, folder):
    config, ranks, records, flags = JOBS[job]
    config.save_pretrained(folder)
    record = json.dumps({"prompt": "A question", "completion": "An answer"})
    (folder / "records.jsonl").write_text(f"{record}\n" * records)
    files = ["--model_name", folder, "--data_path", folder / "records.jsonl", "--output_dir", "out"]
    flags = f"{flags} {more} --world_size {ranks} --device_memory 80GiB".split()
    command = [sys.executable, "-m", "truetune", "plan", *files, *flags]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    print(
        "| Model | Ranks | Run | Peak | Sent a step | In 80 GiB | Seconds |\n" + "| --- " * 7 + "|"
    )
    for job in parser.parse_args().jobs:
        for run, more in (("ordinary", ""), ("private", "--target_epsilon 8")):
            began = time.perf_counter()
            with tempfile.TemporaryDirectory() as folder:
                said = planned(job, more, Path(folder))
            print(said[said.rindex("\n\n") :], file=sys.stderr)
            peak, sent = (re.search(rf"  {row} +(\S+ \S+)", said)[1] for row in ("peak", "traffic"))
            fits = "fits" if "It fits" in said else said.splitlines()[-1]
            cells = job, JOBS[job][1], run, peak, sent, fits, round(time.perf_counter() - began)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
