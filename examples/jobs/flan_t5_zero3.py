"""Flan-T5 under a DeepSpeed ZeRO-3 file, scored by ROUGE and by a second model.

    torchrun --nproc_per_node 2 flan_t5_zero3.py --model google/flan-t5-xl --train train.csv \\
      --dev dev.csv --deepspeed zero3_offload.json --bf16 --output_dir out

It also takes any field of TrainingArguments, such as --target_epsilon 8, and needs rouge-score.
The second model is loaded while the first is sharded, and is not touched by that.
"""

import sys
from statistics import mean

import numpy as np
import torch
from datasets import load_dataset
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoModel, AutoTokenizer, DataCollatorForSeq2Seq, HfArgumentParser

from truetune import Seq2SeqTrainer, Seq2SeqTrainingArguments


@torch.no_grad()
def embedded(texts, model, tokenizer):
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    states = model(**batch).last_hidden_state
    return (states * batch["attention_mask"][..., None]).sum(1)


def scores_of(answers, targets, judge_name):
    pairs, scorer = list(zip(answers, targets, strict=True)), RougeScorer(["rouge1", "rougeL"])
    rouge = [scorer.score(target, answer) for answer, target in pairs]
    judge = AutoModel.from_pretrained(judge_name), AutoTokenizer.from_pretrained(judge_name)
    likeness = [torch.cosine_similarity(*embedded(list(pair), *judge), dim=0) for pair in pairs]
    scores = {kind: mean(each[kind].fmeasure for each in rouge) for kind in scorer.rouge_types}
    return scores | {"likeness": mean(map(float, likeness))}


def parsed(flags):
    parser = HfArgumentParser(Seq2SeqTrainingArguments)
    for name in ("--model", "--train", "--dev"):
        parser.add_argument(name, required=True)
    parser.add_argument("--prompt_column", default="mr")
    parser.add_argument("--target_column", default="ref")
    parser.add_argument("--judge", default="sentence-transformers/all-MiniLM-L6-v2")
    return parser.parse_args_into_dataclasses(["--predict_with_generate", *flags])


def main(flags):
    arguments, options = parsed(flags)
    tokenizer = AutoTokenizer.from_pretrained(options.model)

    def tokenise(rows):
        prompts, targets = rows[options.prompt_column], rows[options.target_column]
        return tokenizer(prompts, text_target=targets, truncation=True, max_length=256)

    def compute_metrics(prediction):
        labels = np.where(
            prediction.label_ids == -100, tokenizer.pad_token_id, prediction.label_ids
        )
        answers = tokenizer.batch_decode(prediction.predictions, skip_special_tokens=True)
        targets = tokenizer.batch_decode(labels, skip_special_tokens=True)
        return scores_of(answers, targets, options.judge)

    with arguments.main_process_first():
        data = load_dataset("csv", data_files={"train": options.train, "dev": options.dev})
        data = data.map(tokenise, batched=True)
    trainer = Seq2SeqTrainer(
        model=options.model,  # by name, so that each rank reads only its shard
        args=arguments,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=data["train"],
        eval_dataset=data["dev"],
        compute_metrics=compute_metrics,
    )
    trainer.train()
    metrics = trainer.evaluate()
    trainer.log_metrics("eval", metrics)
    trainer.save_metrics("eval", metrics)


if __name__ == "__main__":
    main(sys.argv[1:])
