"""From attributes to a sentence, as written for transformers' Seq2SeqTrainer but for one import.

python describe.py google-t5/t5-small trainset.csv devset.csv out
"""

import argparse

import numpy as np
import sacrebleu
from datasets import load_dataset
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

from truetune import Seq2SeqTrainer, Seq2SeqTrainingArguments


def main(options, **more):
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(options.model)

    def tokenise(rows):
        return tokenizer(rows["mr"], text_target=rows["ref"], truncation=True, max_length=128)

    def texts_of(ids):
        ids = np.where(ids == -100, tokenizer.pad_token_id, ids)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    def compute_metrics(prediction):
        answers, targets = texts_of(prediction.predictions), texts_of(prediction.label_ids)
        return {"bleu": sacrebleu.corpus_bleu(answers, [targets]).score}

    data = load_dataset("csv", data_files={"train": options.train, "dev": options.dev})
    data = data.map(tokenise, batched=True, remove_columns=["mr", "ref"])
    arguments = Seq2SeqTrainingArguments(
        options.output_dir,
        per_device_train_batch_size=8,
        learning_rate=3e-4,
        lr_scheduler_type="cosine",
        num_train_epochs=1,
        eval_strategy="epoch",
        save_strategy="no",
        predict_with_generate=True,
        generation_max_length=30,
        **more,  # such as target_epsilon=8
    )
    trainer = Seq2SeqTrainer(
        model=model,
        args=arguments,
        data_collator=DataCollatorForSeq2Seq(tokenizer, model),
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
