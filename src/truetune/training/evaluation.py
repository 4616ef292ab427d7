"""Loss and answers on held-out records. Each is counted once, on any number of ranks."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from truetune.models.answering import answers_to, target_of
from truetune.storage import write_atomically
from truetune.training.feed import Feed
from truetune.training.folder import run_folder
from truetune.training.prepare import Run

# Given the model's answers and the records' targets, in the file's order. It runs on one rank.
Metrics = Callable[[list[str], list[str]], Mapping[str, float]]


@dataclass(frozen=True)
class HeldOut:
    run: Run
    feed: Feed
    compute_metrics: Metrics | None = None

    @torch.no_grad()
    def scores(self, advance: Callable[[int], None]) -> dict[str, float]:
        """`eval_loss`, with `eval_accuracy` for a classifier and `eval_perplexity` otherwise.

        `advance` is told roughly how many more records are done.
        """
        model, was_training = self.run.model, self.run.model.training
        model.eval()
        try:
            return self._of_losses(advance) | self._of_answers()
        finally:
            model.train(was_training)

    def _of_losses(self, advance: Callable[[int], None]) -> dict[str, float]:
        model, losses_of, ranks = self.run.model, self.run.losses_of, self.run.layout.ranks
        classifies = losses_of.task == "classification"
        total = targets = correct = 0.0
        for batch in self.feed.micro_batches(range(len(self.feed))):
            logits = losses_of.logits(model, batch.tensors)
            if batch.is_filler:
                continue
            total += (losses_of.of_logits(logits, batch.tensors) * batch.target_counts).sum().item()
            targets += int(batch.target_counts.sum())
            if classifies:
                correct += int((logits.argmax(1) == batch.tensors["labels"]).sum())
            advance(len(batch.records) * ranks.count)
        total, targets, correct = ranks.sums(total, targets, correct)
        loss = total / targets
        if classifies:
            return {"eval_loss": loss, "eval_accuracy": correct / targets}
        return {"eval_loss": loss, "eval_perplexity": math.inf if loss > 700 else math.exp(loss)}

    def _of_answers(self) -> dict[str, float]:
        run, feed, ranks = self.run, self.feed, self.run.layout.ranks
        if run.answering is None:
            return {}
        ours: dict[int, str] = {}
        for records in feed.shares_of(range(len(feed))):
            items = [feed.items[record] for record in records] or [feed.filler_item]
            written = answers_to(
                items, run.model, run.tokenizer, run.losses_of, run.answering, ranks
            )
            ours |= zip(records, written, strict=False)  # a filler's answer has no record
        found = {record: text for part in ranks.gathered(ours) for record, text in part.items()}
        scores = self._scored([found[k] for k in range(len(feed))]) if ranks.is_first else {}
        return ranks.of_first(scores)

    def _scored(self, answers: list[str]) -> dict[str, float]:
        targets = [target_of(item, self.run.tokenizer) for item in self.feed.items]
        lines = (
            json.dumps({"answer": a, "target": t}) for a, t in zip(answers, targets, strict=True)
        )
        write_atomically(run_folder(self.run.folder) / "predictions.jsonl", "\n".join(lines))
        scores = self.compute_metrics(answers, targets) if self.compute_metrics else {}
        return {f"eval_{name}": float(score) for name, score in scores.items()}
