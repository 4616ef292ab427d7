"""A private step beside a plain PyTorch step, on the same padded batch.

    .venv/bin/python -m benchmarks.step

A step is forward, backward, clipping, noise and AdamW. Both compute every logit; the second ratio
gives the plain step truetune's matmul back end too, which leaves the cost of privacy alone.
"""

import argparse
import itertools
import statistics
import time
from contextlib import nullcontext
from functools import partial

import peft
import torch
import transformers

from truetune import backward_clipped
from truetune.backend.parameters import gradient_totals
from truetune.gradients.fused.cpu_matmul import QuickProducts
from truetune.models.objectives.task_loss import TaskLosses
from truetune.privacy.noise import add_noise
from truetune.privacy.randomness import SecretKey
from truetune.tasks.registry import task_named

MODELS = {
    "distilbert/distilgpt2": ("causal_lm", transformers.AutoModelForCausalLM),
    "google-t5/t5-small": ("seq2seq", transformers.AutoModelForSeq2SeqLM),
    "distilbert/distilbert-base-uncased": (
        "classification",
        transformers.AutoModelForSequenceClassification,
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("causal_lm", transformers.AutoModelForCausalLM),
}


def padded_batch(task, examples, tokens):
    """Random tokens, between three quarters of `tokens` and all of them, padded on the right."""
    ids = torch.randint(5, 30_000, (examples, tokens))
    mask = torch.arange(tokens) < torch.randint(tokens * 3 // 4, tokens + 1, (examples, 1))
    labels = ids[:, 0] % 2 if task == "classification" else ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def plain(model, losses_of, batch, products):
    with products:
        losses_of(model, batch).mean().backward()


def private(model, losses_of, batch):
    result = backward_clipped(model, losses_of, batch, 1.0)
    assert result.method == "trace", result.reason
    totals = gradient_totals(model)
    add_noise(totals, 1.0, SecretKey.fresh(), 1)
    for total in totals.values():
        total.div_(len(result.losses))


def compare(name, lora, options):
    task, auto = MODELS[name]
    model = auto.from_pretrained(name, dtype=torch.float32)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    given = (
        model.train(),
        TaskLosses(task_named(task)),
        padded_batch(task, options.examples, options.tokens),
    )
    optimizer = torch.optim.AdamW(
        [w for w in model.parameters() if w.requires_grad], 1e-6, fused=True
    )

    def seconds_of(way):
        began = time.perf_counter()
        way(*given)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began

    ways = private, *(partial(plain, products=p) for p in (nullcontext(), QuickProducts()))
    seconds_of(private)  # holds the comparison with the loop
    rounds = [[seconds_of(way) for way in ways] for _ in range(options.rounds)]
    ratios = [statistics.median(each[0] / each[k] for each in rounds) for k in (1, 2)]
    figures = (f"{figure:.2f}" for figure in (statistics.median(r[0] for r in rounds), *ratios))
    print(
        "|", " | ".join([name.split("/")[1], "LoRA" if lora else "full", *figures]), "|", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--examples", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    print("| model | trained | private, s | / plain | / plain on the same back end |")
    print("| --- " * 5 + "|")
    for name, lora in itertools.product(MODELS, (False, True)):
        compare(name, lora, options)


if __name__ == "__main__":
    main()
