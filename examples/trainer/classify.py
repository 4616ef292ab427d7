"""A sentiment classifier, as written for transformers' Trainer but for one import.

python classify.py distilbert/distilbert-base-uncased train.csv dev.csv out
"""

import argparse

from datasets import load_dataset
from sklearn.metrics import accuracy_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

from truetune import Trainer, TrainingArguments


def compute_metrics(prediction):
    return {"accuracy": accuracy_score(prediction.label_ids, prediction.predictions.argmax(-1))}


def main(options, **more):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
    data = load_dataset("csv", data_files={"train": options.train, "dev": options.dev})
    data = data.map(lambda rows: tokenizer(rows["sentence"], truncation=True), batched=True)
    arguments = TrainingArguments(
        options.output_dir,
        per_device_train_batch_size=16,
        learning_rate=5e-5,
        weight_decay=0.01,
        warmup_steps=0.1,
        num_train_epochs=1,
        eval_strategy="epoch",
        save_strategy="no",
        **more,  # such as target_epsilon=8
    )
    trainer = Trainer(
        model=model,
        args=arguments,
        train_dataset=data["train"],
        eval_dataset=data["dev"],
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
    )
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("model", "train", "dev", "output_dir"):
        parser.add_argument(name)
    main(parser.parse_args())
