"""Flan-T5 under a DeepSpeed ZeRO-3 file, scored by ROUGE and by a second model.

    torchrun --nproc_per_node 2 flan_t5_zero3.py --model_name_or_path google/flan-t5-xl \\
      --deepspeed zero3_offload.json --bf16 --data_path train.csv --eval_data_path dev.csv \\
      --output_dir out

It takes the flags of `truetune train`, and needs `pip install rouge-score`. JUDGE names the second
model, which is loaded while the first is sharded and is not touched by that.
"""

import os
import sys
from statistics import mean

import torch
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoModel, AutoTokenizer

from truetune.cli import train
from truetune.cli.entry import status_of


@torch.no_grad()
def embedded(texts, model, tokenizer):
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    states = model(**batch).last_hidden_state
    return (states * batch["attention_mask"][..., None]).sum(1)


def compute_metrics(answers, targets):
    pairs, scorer = list(zip(answers, targets, strict=True)), RougeScorer(["rouge1", "rougeL"])
    rouge = [scorer.score(target, answer) for answer, target in pairs]
    name = os.environ.get("JUDGE", "sentence-transformers/all-MiniLM-L6-v2")
    judge = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    likeness = [torch.cosine_similarity(*embedded(list(pair), *judge), dim=0) for pair in pairs]
    scores = {kind: mean(each[kind].fmeasure for each in rouge) for kind in scorer.rouge_types}
    return scores | {"likeness": mean(map(float, likeness))}


def main(arguments):
    flags = ["--predict_with_generate", *arguments]
    return status_of(lambda: train.run(train.PARSER.parse(flags), compute_metrics))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
