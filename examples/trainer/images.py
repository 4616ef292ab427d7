"""An image classifier, as written for transformers' Trainer but for one import.

python images.py facebook/dinov2-small pets/train pets/dev out

Each folder holds a folder of images for each class. A private run treats those names as public.
"""

import argparse

import torch
from datasets import load_dataset
from sklearn.metrics import accuracy_score
from transformers import AutoImageProcessor, AutoModelForImageClassification, set_seed

from truetune import Trainer, TrainingArguments


def compute_metrics(prediction):
    return {"accuracy": accuracy_score(prediction.label_ids, prediction.predictions.argmax(-1))}


def collate(rows):
    pixel_values = torch.stack([row["pixel_values"] for row in rows])
    return {"pixel_values": pixel_values, "labels": torch.tensor([row["label"] for row in rows])}


def main(options, **more):
    set_seed(0)
    files = {"train": f"{options.train}/**", "dev": f"{options.dev}/**"}
    data = load_dataset("imagefolder", data_files=files, drop_labels=False)
    names = dict(enumerate(data["train"].features["label"].names))
    processor = AutoImageProcessor.from_pretrained(options.model, backend="pil")
    model = AutoModelForImageClassification.from_pretrained(
        options.model, id2label=names, ignore_mismatched_sizes=True
    )

    def with_pixels(rows):
        images = [image.convert("RGB") for image in rows["image"]]
        return rows | {"pixel_values": list(processor(images, return_tensors="pt")["pixel_values"])}

    data = data.with_transform(with_pixels)
    arguments = TrainingArguments(
        options.output_dir,
        remove_unused_columns=False,  # The transform reads the column of images.
        eval_strategy="epoch",
        save_strategy="no",
        **more,  # such as target_epsilon=8
    )
    trainer = Trainer(
        model=model,
        args=arguments,
        data_collator=collate,
        train_dataset=data["train"],
        eval_dataset=data["dev"],
        processing_class=processor,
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
