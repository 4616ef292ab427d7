"""How far one longer record among copies moves a noiseless sum in bf16, and what fixed shapes cost.

python -m benchmarks.rounding
"""

import contextlib
import io
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

import truetune
from truetune.checking import preflight

NORM = 0.1
MODEL = "distilbert/distilgpt2"


def record(length: int) -> dict[str, Any]:
    ids = list(range(2000, 2000 + length))
    return {"input_ids": ids, "attention_mask": [1] * length, "labels": ids}


def weights_of(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def noiseless_sum(lengths: list[int], steps: int = 1) -> torch.Tensor:
    transformers.set_seed(0)
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **rates)
    before = weights_of(model)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = truetune.TrainingArguments(
            f"{folder}/out",
            noise_multiplier=0,
            per_example_max_grad_norm=NORM,
            global_batch_size=len(lengths),
            per_device_train_batch_size=32,
            max_steps=steps,
            optim="sgd",
            learning_rate=len(lengths) if steps == 1 else 1e-9,
            max_grad_norm=0,
            disable_tqdm=True,
            bf16=True,
        )
        rows = [record(length) for length in lengths]
        truetune.Trainer(model, arguments, transformers.default_data_collator, rows).train()
    return before - weights_of(model)


@contextlib.contextmanager
def shapes(are_fixed: bool) -> Iterator[None]:
    free = patch.object(preflight, "with_fixed_shapes", lambda run: run.train)
    with contextlib.nullcontext() if are_fixed else free:
        yield


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for are_fixed in (False, True):
        with shapes(are_fixed):
            moved = noiseless_sum([*[20] * 31, 22]) - noiseless_sum([20] * 31)
        way = "Fixed" if are_fixed else "Free"
        print(f"{way} shapes: {moved.double().norm() / NORM:.4f} clipping norms", flush=True)
    lengths = np.random.default_rng(0).lognormal(3.3, 0.5, 64).astype(int).clip(4).tolist()
    for are_fixed in (False, True):
        seconds = []
        for steps in (2, 4):
            start = time.process_time()
            with shapes(are_fixed):
                noiseless_sum(lengths, steps)
            seconds.append(time.process_time() - start)
        step = (seconds[1] - seconds[0]) / 2
        print(
            f"A step of 64 in bf16, {'fixed' if are_fixed else 'free'} shapes: {step:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
