"""Fine-tune a text classifier privately with Lightning. One call in the module makes it private.

    python examples/private_lightning.py sst2/train.csv.gz sst2/dev.csv

The files are CSV, with a column of texts and one of class numbers from 0. The default columns are
those of SST-2 (Socher et al., 2013). Epsilon does not cover the held-out file, or the number of
training records.
"""

import argparse
import csv
import gzip

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from truetune.opacus import PrivacyEngine


class Classifier(lightning.LightningModule):
    def __init__(self, model, loader, options):
        super().__init__()
        self.model, self.loader, self.options = model.train(), loader, options
        self.engine = PrivacyEngine()

    def train_dataloader(self):
        return self.loader

    def ordinary_optimizer(self):
        return torch.optim.AdamW(self.parameters(), self.options.learning_rate, weight_decay=0)

    def configure_optimizers(self):
        # `fit` takes the private loader from this call, in place of the one that it had.
        _, optimizer, _ = self.engine.make_private_with_epsilon(
            module=self,
            optimizer=self.ordinary_optimizer(),
            data_loader=self.train_dataloader(),
            target_epsilon=self.options.epsilon,
            target_delta=self.options.delta,
            epochs=self.trainer.max_epochs,
            max_grad_norm=self.options.max_grad_norm,
        )
        return optimizer

    def training_step(self, batch, index):
        return self.model(**batch).loss  # It is not logged, since epsilon would not cover it.

    def validation_step(self, batch, index):
        is_right = self.model(**batch).logits.argmax(1) == batch["labels"]
        self.log("accuracy", is_right.float().mean(), batch_size=len(is_right))

    def on_train_epoch_end(self):
        accuracy, delta = self.trainer.callback_metrics["accuracy"], self.options.delta
        print(
            f"epoch {self.current_epoch + 1}: held-out accuracy {accuracy:.3f}, "
            f"epsilon {self.engine.get_epsilon(delta):.2f} at delta {delta:g}",
            flush=True,
        )


def read_records(path, tokenizer, options):
    opener = gzip.open if path.endswith(".gz") else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        return [
            dict(
                tokenizer(row[options.text_column], truncation=True),
                labels=int(row[options.label_column]),
            )
            for row in csv.DictReader(file)
        ]


def fit(module, held_out):
    trainer = lightning.Trainer(
        max_epochs=module.options.epochs, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(module, val_dataloaders=held_out)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train_file")
    parser.add_argument("held_out_file")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--text_column", default="sentence")
    parser.add_argument("--label_column", default="label")
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch_size", type=int, default=128)
    parser.add_argument("--learning_rate", type=float, default=2e-4)
    parser.add_argument("--max_grad_norm", type=float, default=0.1)
    parser.add_argument("--output_dir", default="out/private_lightning")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=options.classes
    )
    collator = DataCollatorWithPadding(tokenizer)
    loader, held_out = (
        DataLoader(read_records(path, tokenizer, options), options.batch_size, collate_fn=collator)
        for path in (options.train_file, options.held_out_file)
    )
    fit(Classifier(model, loader, options), held_out)
    model.save_pretrained(options.output_dir)
    tokenizer.save_pretrained(options.output_dir)


if __name__ == "__main__":
    main()
