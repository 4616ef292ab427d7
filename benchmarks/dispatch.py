"""Host time of a traced step, on models too small for their arithmetic to hide it.

    OMP_NUM_THREADS=1 .venv/bin/python benchmarks/dispatch.py

A step is forward and backward; the traced one also clips. The floor is a plain step under a
dispatch mode and a function mode that do nothing. Times are this thread's, so they leave out
whatever else the machine is doing, and the ways take turns on each batch.
"""

import argparse
import random
import statistics
import time

import peft
import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import truetune

WORDS, WIDTH, HEADS, LAYERS, EXAMPLES = 64, 16, 2, 4, 4
IGNORE_INDEX = -100
WARM_UP = 8  # the trace is compared with the loop at batches 1 and 8, and next at 64
ROUNDS = 40


class IdleDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


class IdleFunctionMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def mean_over_targets(logits, labels):
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return losses.view_as(labels).sum(1) / (labels != IGNORE_INDEX).sum(1)


def next_word_losses(model, batch):
    output = model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
    return mean_over_targets(output.logits[:, :-1], batch["labels"][:, 1:])


def translation_losses(model, batch):
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    logits = model(**inputs, decoder_input_ids=batch["input_ids"], use_cache=False).logits
    return mean_over_targets(logits, batch["labels"])


def masked_word_losses(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return mean_over_targets(logits, batch["labels"])


SIZES = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
FEED_FORWARD = {"intermediate_size": 2 * WIDTH}
MODELS = {
    "GPT-2": ("GPT2LMHeadModel", {"bos_token_id": 1, "eos_token_id": 1}, next_word_losses),
    "Llama": ("LlamaForCausalLM", FEED_FORWARD, next_word_losses),
    "T5": (
        "T5ForConditionalGeneration",
        {"d_kv": WIDTH // HEADS, "d_ff": 2 * WIDTH, "num_decoder_layers": LAYERS},
        translation_losses,
    ),
    "BERT": ("BertForMaskedLM", FEED_FORWARD, masked_word_losses),
}


def load(name, tuning):
    architecture, settings, losses_of = MODELS[name]
    model_class = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(vocab_size=WORDS, **SIZES, **settings))
    if tuning == "lora":
        config = peft.LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out=name == "GPT-2")
        model = peft.get_peft_model(model, config)
    return model.train(), losses_of


def padded_batch(length):
    ids = torch.randint(1, WORDS, (EXAMPLES, length))
    padding = torch.arange(length) >= torch.randint(2, length, (EXAMPLES, 1))
    return {
        "input_ids": ids.masked_fill(padding, 0),
        "attention_mask": (~padding).long(),
        "labels": ids.masked_fill(padding, IGNORE_INDEX),
    }


def lengths(kind):
    if kind == "same":
        return [16] * (WARM_UP + ROUNDS)
    return random.Random(0).choices(range(4, 36), k=WARM_UP + ROUNDS)


def plain(model, losses_of, batch):
    losses_of(model, batch).sum().backward()


def under_idle_modes(model, losses_of, batch):
    with IdleDispatchMode(), IdleFunctionMode():
        total = losses_of(model, batch).sum()
        total.backward()


def traced(model, losses_of, batch):
    result = truetune.backward_clipped(model, losses_of, batch)
    assert result.method == "trace", result.reason


def row(name, tuning, kind):
    model, losses_of = load(name, tuning)
    seconds = {way: [] for way in (plain, traced, under_idle_modes)}
    for batch in map(padded_batch, lengths(kind)):
        for way, taken in seconds.items():
            model.zero_grad()
            start = time.thread_time()
            way(model, losses_of, batch)
            taken.append(time.thread_time() - start)
    base, ours, floor = (taken[WARM_UP:] for taken in seconds.values())
    times = [f"{1000 * statistics.median(each):.1f}" for each in (base, ours)]
    ratios = [
        f"{statistics.median(a / b for a, b in zip(each, base, strict=True)):.2f}"
        for each in (ours, floor)
    ]
    return f"| {' | '.join([name, tuning, kind, *times, *ratios])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, choices in (
        ("--models", list(MODELS)),
        ("--tunings", ["full", "lora"]),
        ("--lengths", ["same", "changing"]),
    ):
        parser.add_argument(flag, nargs="+", default=choices, choices=choices)
    options = parser.parse_args()
    print("| model | trained | lengths | plain ms | traced ms | ratio | floor |")
    print("| --- " * 7 + "|")
    for name in options.models:
        for tuning in options.tunings:
            for kind in options.lengths:
                print(row(name, tuning, kind), flush=True)


if __name__ == "__main__":
    main()
