"""Fine-tune every weight of T5 privately, in a loop written for Opacus. Only the import differs.

    python examples/private_t5.py e2e/trainset.csv.gz e2e/devset.csv

The files are CSV, with a column of prompts and one of targets. The default columns are those of the
E2E data set (Novikova, Dušek and Rieser, 2017).
"""

import argparse
import csv
import gzip
import math

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

from truetune.opacus import BatchMemoryManager, PrivacyEngine  # was: from opacus import ...


def read_pairs(path, tokenizer, options):
    opener = gzip.open if path.endswith(".gz") else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        return [
            dict(tokenizer(row[options.prompt_column], text_target=row[options.target_column]))
            for row in csv.DictReader(file)
        ]


@torch.no_grad()
def perplexity(model, loader):
    model.eval()
    total = targets = 0
    for batch in loader:
        count = (batch["labels"] != -100).sum().item()
        total += model(**batch.to(model.device)).loss.item() * count
        targets += count
    return math.exp(total / targets)


def train_an_epoch(model, optimizer, loader, options):
    model.train()
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=options.physical_batch_size, optimizer=optimizer
    ) as batches:
        for batch in batches:
            model(**batch.to(model.device)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train_file")
    parser.add_argument("held_out_file")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--prompt_column", default="mr")
    parser.add_argument("--target_column", default="ref")
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch_size", type=int, default=128)
    parser.add_argument("--physical_batch_size", type=int, default=16)
    parser.add_argument("--output_dir", default="out/private_t5")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(options.model)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    collator = DataCollatorForSeq2Seq(tokenizer, model)
    records = read_pairs(options.train_file, tokenizer, options)
    held_out = read_pairs(options.held_out_file, tokenizer, options)
    held_out = DataLoader(held_out, options.physical_batch_size, collate_fn=collator)

    engine = PrivacyEngine()
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0),
        data_loader=DataLoader(records, options.batch_size, shuffle=True, collate_fn=collator),
        target_epsilon=options.epsilon,
        target_delta=options.delta,
        epochs=options.epochs,
        max_grad_norm=0.1,
    )
    print(f"before: held-out perplexity {perplexity(model, held_out):.2f}", flush=True)
    for epoch in range(1, options.epochs + 1):
        train_an_epoch(model, optimizer, loader, options)
        print(
            f"epoch {epoch}: held-out perplexity {perplexity(model, held_out):.2f}, "
            f"epsilon {engine.get_epsilon(options.delta):.2f} at delta {options.delta:g}",
            flush=True,
        )
    model.save_pretrained(options.output_dir)
    tokenizer.save_pretrained(options.output_dir)


if __name__ == "__main__":
    main()
