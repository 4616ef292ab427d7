"""Loss and answers on held-out records. Each is counted once, on any number of ranks."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from truetune.data.example import TokenizedExample
from truetune.gradients.fused.cpu_matmul import quick_products
from truetune.models.answering import Answering, answers_to, prompt_of, target_of
from truetune.models.objectives.task_loss import TaskLosses, evaluating
from truetune.reporting.page import Sample
from truetune.storage import write_atomically
from truetune.training.batching.loader import MicroBatchLoader, TokenDataset
from truetune.training.run import Run

_SAMPLES, _TOKENS_IN_A_SAMPLE = 4, 48


@dataclass(frozen=True)
class Validator:
    """For records that truetune tokenised."""

    run: Run
    loader: MicroBatchLoader

    def scores(self, advance: Callable[[int], None]) -> dict[str, float]:
        """`eval_loss`, with `eval_accuracy` for a classifier and `eval_perplexity` otherwise.

        `advance` is told roughly how many more records are done.
        """
        with evaluating(self.run.model):
            if self.run.settings.output.predict_with_generate:
                self._write_answers()
            return self._of_losses(advance)

    def samples(self) -> list[Sample]:
        """What the model makes of a few records, evenly spaced."""
        records = sorted({k * len(self.loader) // _SAMPLES for k in range(_SAMPLES)})
        with evaluating(self.run.model):
            answers = self._answers(records, Answering(_TOKENS_IN_A_SAMPLE, num_beams=1))
        items = (self._tokens.items[record] for record in records)
        return [
            Sample(self._prompt(item), self._target(item), answer)
            for item, answer in zip(items, answers, strict=True)
        ]

    @property
    def _losses(self) -> TaskLosses:
        assert isinstance(self.run.losses_of, TaskLosses)
        return self.run.losses_of

    @property
    def _tokens(self) -> TokenDataset:
        assert isinstance(self.loader.source, TokenDataset)
        return self.loader.source

    def _of_losses(self, advance: Callable[[int], None]) -> dict[str, float]:
        model, losses_of, ranks = self.run.model, self._losses, self.run.mesh.ranks
        classifies = losses_of.task == "classification"
        total = targets = correct = 0.0
        for batch in self.loader.micro_batches(range(len(self.loader))):
            tensors, counts = batch.tensors, batch.target_counts
            with quick_products(model):
                if classifies:
                    losses = losses_of.of_logits(
                        logits := losses_of.logits(model, tensors), tensors
                    )
                    correct += int(((logits.argmax(1) == tensors["labels"]) * counts).sum())
                else:
                    losses = losses_of.cross_entropies(model, tensors)
            total, targets = total + float((losses * counts).sum()), targets + int(counts.sum())
            advance(len(batch.records) * ranks.world_size)
        total, targets, correct = ranks.all_reduce_sum(total, targets, correct)
        loss = total / targets
        if classifies:
            return {"eval_loss": loss, "eval_accuracy": correct / targets}
        return {"eval_loss": loss, "eval_perplexity": math.inf if loss > 700 else math.exp(loss)}

    def _write_answers(self) -> None:
        output = self.run.settings.output
        answering = Answering(output.generation_max_length, output.generation_num_beams)
        answers = self._answers(range(len(self.loader)), answering)
        if self.run.mesh.ranks.is_first:
            pairs = zip(answers, map(self._target, self._tokens.items), strict=True)
            lines = (json.dumps({"answer": answer, "target": target}) for answer, target in pairs)
            write_atomically(self.run.run_folder / "predictions.jsonl", "\n".join(lines))

    def _answers(self, records: Sequence[int], answering: Answering) -> list[str]:
        run, tokens, ranks = self.run, self._tokens, self.run.mesh.ranks
        ours: dict[int, str] = {}
        for share in self.loader.shares_of(records):
            if self._losses.task == "classification":
                batch = tokens.batch_of(share).on(ranks.device)
                classes = self._losses.logits(run.model, batch.tensors).argmax(1).tolist()
                written = [self._class_name(each) for each in classes]
            else:
                items = [tokens.items[record] for record in share] or [tokens.dummy_item]
                written = answers_to(
                    items, run.model, run.tokenizer, self._losses, answering, ranks
                )
            ours |= zip(share, written, strict=False)  # a filler's answer has no record
        found = {record: text for part in ranks.all_gather(ours) for record, text in part.items()}
        return [found[record] for record in records]

    def _prompt(self, item: TokenizedExample) -> str:
        ids = prompt_of(item) if self._losses.task == "causal_lm" else item.input_ids
        return str(self.run.tokenizer.decode(ids, skip_special_tokens=True))

    def _target(self, item: TokenizedExample) -> str:
        if isinstance(item.labels, int):
            return self._class_name(item.labels)
        return target_of(item, self.run.tokenizer)

    def _class_name(self, index: int) -> str:
        assert self.run.task_info
        return (self.run.task_info.labels or ())[index]
