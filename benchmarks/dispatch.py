"""Host time of a private pass, on models too small for their arithmetic to hide it.

    OMP_NUM_THREADS=1 .venv/bin/python -m benchmarks.dispatch

A pass is forward and backward; the private one also clips. Times are this thread's, so they leave
out whatever else the machine is doing, and the ways take turns on each batch.
"""

import argparse
import random
import statistics
import time

import peft
import torch
import torch.nn.functional as F
import transformers

import truetune

WORDS, WIDTH, HEADS, LAYERS, EXAMPLES = 64, 16, 2, 4, 4
IGNORE_INDEX = -100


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


def plain(model, losses_of, batch):
    losses_of(model, batch).sum().backward()


def private(model, losses_of, batch):
    result = truetune.backward_clipped(model, losses_of, batch)
    assert result.method == "trace", result.reason
    return result.replayed


def row(name, tuning, options):
    model, losses_of = load(name, tuning)
    lengths = random.Random(0).choices(range(4, 4 + options.lengths), k=options.passes)
    seconds, were_replayed = {plain: [], private: []}, []
    for batch in map(padded_batch, lengths):
        for way, taken in seconds.items():
            model.zero_grad()
            start = time.thread_time()
            is_replayed = way(model, losses_of, batch)
            taken.append(time.thread_time() - start)
        were_replayed.append(is_replayed)
    base, ours = seconds.values()
    ratios = [a / b for a, b in zip(ours, base, strict=True)]
    traced = [ratio for ratio, was in zip(ratios, were_replayed, strict=True) if not was]
    figures = statistics.median(ratios), sum(ours) / sum(base), statistics.median(traced)
    cells = [f"{1000 * statistics.median(base):.1f}", *(f"{each:.2f}" for each in figures)]
    return f"| {' | '.join([name, tuning, *cells, f'{statistics.mean(were_replayed):.0%}'])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, choices in (("--models", list(MODELS)), ("--tunings", ["full", "lora"])):
        parser.add_argument(flag, nargs="+", default=choices, choices=choices)
    parser.add_argument("--lengths", type=int, default=32, help="how many different ones")
    parser.add_argument("--passes", type=int, default=600)
    options = parser.parse_args()
    print("| model | trained | plain, ms | median ratio | all passes | not replayed | replayed |")
    print("| --- " * 7 + "|")
    for name in options.models:
        for tuning in options.tunings:
            print(row(name, tuning, options), flush=True)


if __name__ == "__main__":
    main()
