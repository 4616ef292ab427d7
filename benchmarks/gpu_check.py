"""Whether truetune is right on this GPU, and what privacy costs there. `make gpu-check` runs it.

Models are built from configs with random weights, and the records are made up, so nothing is
downloaded. Each row runs in a process of its own, since a fault on a GPU spoils the whole process.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

SECONDS = 460
STEPS, TIMED_STEPS = 7, 3
BATCH_SIZES = {"GPT-2": 1024, "Llama 1B, LoRA": 512}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 300}
SPECIAL = {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": True}


def built(name, device):
    import transformers

    torch.manual_seed(0)
    sizes = TINY if device == "cpu" else {} if name == "GPT-2" else LLAMA_1B
    kind = transformers.GPT2Config if name == "GPT-2" else transformers.LlamaConfig
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(kind(**sizes, **SPECIAL))


def equality(name, precision, device, _folder):
    """The trace's and the replay's clipped sum, beside the reference's in the same precision."""
    import peft

    from truetune import backward_clipped
    from truetune.models.half_weights import round_frozen_weights
    from truetune.models.objectives.task_loss import TaskLosses, with_head
    from truetune.tasks.registry import task_named

    model = built(name, device)
    if name != "GPT-2":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        for weight in (w for n, w in model.named_parameters() if "lora_B" in n):
            torch.nn.init.normal_(weight, std=0.002)
        round_frozen_weights(model, precision)
    losses_of = with_head(TaskLosses(task_named("causal_lm"), precision, needs_mask=False), model)

    def summed(seed, method):
        ids = torch.randint(300, (4, 64), generator=torch.Generator().manual_seed(seed)).to(device)
        mask = torch.arange(64, device=device) < torch.tensor(
            [[64], [50], [41], [9]], device=device
        )
        batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
        model.eval().zero_grad()
        result = backward_clipped(model, losses_of, batch, 0.01, gradient_method=method)
        return result, torch.cat([w.grad.flatten() for w in model.parameters() if w.requires_grad])

    errors = []
    for seed in range(5):
        result, found = summed(seed, "auto")
        assert result.method == "trace", result.reason
        if seed in (0, 4):
            expected = summed(seed, "reference")[1]
            errors.append(float((found - expected).norm() / expected.norm()))
    assert result.replayed, "the fifth pass was not replayed"
    said = "off by {:.1e} traced, and {:.1e} replayed".format(*errors)
    assert max(errors) < (1e-4 if precision == "fp32" else 0.1), said
    return said


def bound(device, _folder):
    """Wide bf16 rows that nearly cancel are the worst case for the tensor cores."""
    from truetune.gradients.factored.forms import Outer
    from truetune.gradients.factored.ghost_norm import squared_norms

    longest, width = 0.0, 256 if device == "cpu" else 16_384
    for gap in (1e-2, 1e-1, 1, 100):
        left, right = torch.randn(8, 4, 64, device=device), torch.randn(8, 4, width, device=device)
        right = torch.cat([right, right + gap * torch.randn_like(right)], 1)
        form = Outer(torch.cat([left, -left], 1).bfloat16(), right.bfloat16())
        for factors in torch.diag(squared_norms((form,))[0].rsqrt()):
            form.add_to(total := torch.zeros(64, width, device=device), factors)
            longest = max(longest, float(total.double().norm()))
    said = f"the longest clipped gradient is {longest:.6f} of the bound"
    assert 0.99 < longest <= 1 + 1e-6, said
    return said


def noise(device, _folder):
    from truetune.privacy.noise import add_noise
    from truetune.privacy.noise_ahead import NoiseAhead
    from truetune.privacy.randomness import SecretKey

    key, ahead = SecretKey.fresh(), NoiseAhead(1)
    for step in range(3):
        found, expected = ({"w": torch.zeros(1 << 22, device=each)} for each in (device, "cpu"))
        ahead(found, 1.0, key, step)
        add_noise(expected, 1.0, key, step)
        assert torch.equal(found["w"].cpu(), expected["w"]), f"step {step} has other noise"
    return "the same to the bit"


def written(name, device, folder):
    """Saves the model, and records whose lengths are log-normal around 100 tokens."""
    import tokenizers
    import transformers

    if not (folder / "records.jsonl").exists():
        words = tokenizers.models.WordLevel({f"w{k}": k for k in range(300)}, "w1")
        (
            tokenizer := tokenizers.Tokenizer(words)
        ).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w0")
        wrapped.save_pretrained(folder)
        built(name, device).bfloat16().save_pretrained(folder)
        draw = np.random.default_rng(0)
        lengths = draw.lognormal(np.log(4 if device == "cpu" else 100), 0.6, 4096).astype(int) + 2
        texts = (" ".join(f"w{k}" for k in draw.integers(2, 300, n)) for n in lengths)
        lines = (json.dumps({"text": text}) for text in texts)
        (folder / "records.jsonl").write_text("\n".join(lines))
    return ["--model_name", str(folder), "--data_path", str(folder / "records.jsonl")]


def training(name, privacy, device, folder):
    """Runs `truetune train`. Returns a late step's seconds, the peak GiB and the run's seconds."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from truetune.cli import main

    ends, is_cuda = [], device == "cuda"

    def after_step(*_):
        if is_cuda:
            torch.cuda.synchronize()
            if not ends:  # Sizing a pass fills the card on purpose.
                torch.cuda.reset_peak_memory_stats()
        ends.append(time.perf_counter())

    files, size = written(name, device, folder / name), BATCH_SIZES[name] if is_cuda else 4
    flags = f"--bf16 --max_steps {STEPS} --global_batch_size {size} --max_length 256 {privacy}"
    flags += f" --use_peft {name != 'GPT-2'} --use_cpu {not is_cuda} --disable_dropout"
    register_optimizer_step_post_hook(after_step)
    began, output = time.perf_counter(), folder / f"{name} {bool(privacy)}"
    assert main(["train", *files, *flags.split(), "--output_dir", str(output)]) == 0, "it failed"
    step = statistics.median(b - a for a, b in pairwise(ends[-TIMED_STEPS - 1 :]))
    return step, torch.cuda.max_memory_allocated() / 2**30, ends[-1] - began


ROWS = {
    "GPT-2 in fp32, against the reference": partial(equality, "GPT-2", "fp32"),
    **{
        f"{name} in bf16, against the reference": partial(equality, name, "bf16")
        for name in BATCH_SIZES
    },
    "Clipping in bf16": bound,
    "Noise, against the CPU's": noise,
    **{
        f"{name}, {kind}": partial(training, name, flags)
        for name in BATCH_SIZES
        for kind, flags in (("ordinary", ""), ("private", "--noise_multiplier 1"))
    },
}


def in_its_own_process(row, device, folder, seconds):
    """Returns whether the row passed, and its result or its last words."""
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", device, "--row", row]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    try:
        done = subprocess.run(
            [*command, "--folder", folder],
            env=offline,
            text=True,
            timeout=seconds,
            capture_output=True,
        )
    except subprocess.TimeoutExpired:
        return False, f"stopped after {seconds:.0f} s"
    if done.returncode:
        return False, done.stderr.strip()[-3000:] or f"status {done.returncode}"
    if slow := re.search(
        r".*(one example at a time|Tracing every pass).*", done.stdout + done.stderr
    ):
        return False, slow[0]
    return True, json.loads(done.stdout.splitlines()[-1])


def described(row, result, results):
    if isinstance(result, str):
        return result.splitlines()[-1][:200]
    said = "{:.2f} s a step, {:.1f} GiB, {:.0f} s from the start to the last step".format(*result)
    ordinary = results.get(row.replace("private", "ordinary"))
    is_compared = row.endswith("private") and isinstance(ordinary, list)
    return f"{said}; {result[0] / ordinary[0]:.2f} x the ordinary step" if is_compared else said


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu: tiny models"
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW")
    parser.add_argument("--row", choices=ROWS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.row:
        return print(json.dumps(ROWS[options.row](options.device, options.folder)))
    if options.device == "cuda" and not torch.cuda.is_available():
        return f"gpu-check needs an NVIDIA GPU, and torch {torch.__version__} finds none."
    card = torch.cuda.get_device_name() if options.device == "cuda" else "CPU, with tiny models"
    print(
        f"{card}, torch {torch.__version__}\n\n| Check | | Result |\n| --- | --- | --- |",
        flush=True,
    )
    deadline, results, failures = time.monotonic() + SECONDS, {}, []
    with tempfile.TemporaryDirectory() as folder:
        for done, row in enumerate(options.rows):
            # A row that hangs leaves 25 seconds for each of those that follow.
            seconds = max(deadline - time.monotonic() - 25 * (len(options.rows) - done - 1), 1)
            has_passed, results[row] = in_its_own_process(row, options.device, folder, seconds)
            failures += [] if has_passed else [row]
            cells = row, "ok" if has_passed else "FAILED", described(row, results[row], results)
            print("|", " | ".join(cells), "|", flush=True)
    for row in failures:
        print(f"\n{row}:\n{results[row]}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
