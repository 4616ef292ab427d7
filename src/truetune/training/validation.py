"""Scores and answers on held-out records. Each counts once, on any number of ranks."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from truetune.backend.batch import Batch
from truetune.data.example import IGNORE_INDEX
from truetune.gradients.fused.cpu_matmul import quick_products
from truetune.models.for_inference import LoadedModel
from truetune.models.generate import GenerationOptions, generate
from truetune.models.objectives.task_loss import TaskLosses, evaluating
from truetune.reporting.page import Sample
from truetune.storage import write_atomically
from truetune.tasks.class_scores import ClassScores
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.source import TokenDataset
from truetune.training.predicting import scores_for
from truetune.training.run import Run

_SAMPLES, _TOKENS_IN_A_SAMPLE = 4, 48


class Validator:
    """Evaluates a run on records that truetune tokenised. Every method is a collective."""

    def __init__(self, run: Run, loader: MicroBatchLoader) -> None:
        assert run.task_info
        assert isinstance(run.losses_of, TaskLosses)
        assert isinstance(loader.source, TokenDataset)
        self._run, self._loader, self._dataset = run, loader, loader.source
        self._info, self._task, self._losses = run.task_info, run.task_info.task, run.losses_of

    def scores(self, advance: Callable[[int], None]) -> tuple[dict[str, float], ClassScores]:
        """The task's validation metrics, and each class's. `advance` counts the records done."""
        model, task = self._run.model, self._task

        def score(batch: Batch) -> dict[str, Tensor]:
            with quick_products(model):
                scores = self._losses.scores(model, batch, keeps_logits=not task.generates)
            if "logits" in scores:
                scores["predictions"] = task.predictions(scores.pop("logits"))
                scores["targets"] = task.targets(batch)
            return scores

        with evaluating(model):
            if self._run.settings.output.predict_with_generate:
                self._write_answers()
            scores = scores_for(self._loader, score, advance)
        overall, by_class = {}, {}
        if "predictions" in scores:
            outputs = scores.pop("predictions"), scores.pop("targets")
            overall = task.overall_scores(*outputs, self._info.labels)
            by_class = task.class_scores(*outputs, self._info.labels)
        means = task.means(scores, self._dataset.items.target_counts.tolist()) | overall
        return {f"eval_{name}": mean for name, mean in means.items()}, by_class

    def samples(self) -> list[Sample]:
        """What the model makes of a few records, evenly spaced."""
        records = sorted({k * len(self._loader) // _SAMPLES for k in range(_SAMPLES)})
        with evaluating(self._run.model):
            answers = self._answers(records, GenerationOptions(_TOKENS_IN_A_SAMPLE))
        samples = []
        for record, answer in zip(records, answers, strict=True):
            example = self._dataset.items[record]
            prompt = self._task.input_in_words(example, self._run.tokenizer)
            samples.append(Sample(prompt, self._describe(example.labels), answer))
        return samples

    def _write_answers(self) -> None:
        output = self._run.settings.output
        options = GenerationOptions(output.generation_max_length, output.generation_num_beams)
        answers = self._answers(range(len(self._loader)), options)
        if self._run.mesh.ranks.is_first:
            lines = (
                json.dumps({"answer": answer, "target": self._describe(example.labels)})
                for answer, example in zip(answers, self._dataset.items, strict=True)
            )
            write_atomically(self._run.run_folder / "predictions.jsonl", "\n".join(lines))

    def _answers(self, records: Sequence[int], options: GenerationOptions) -> list[str]:
        ours: dict[int, str] = {}
        for share in self._loader.shares_of(records):
            # An empty share runs the dummy example, whose answer has no record.
            ours |= zip(share, self._answers_to_batch(share, options), strict=False)
        everyones = self._run.mesh.ranks.all_gather(ours)
        found = {record: text for part in everyones for record, text in part.items()}
        return [found[record] for record in records]

    def _answers_to_batch(self, records: list[int], options: GenerationOptions) -> list[str]:
        run, dataset, task = self._run, self._dataset, self._task
        if not task.generates:
            batch = dataset.batch_of(records).on(self._loader.device)
            predictions = task.predictions(self._losses.logits(run.model, batch.tensors))
            if "labels" in task.padding(0):  # Only the tokens that have a target are shown.
                predictions[task.targets(batch.tensors) == IGNORE_INDEX] = IGNORE_INDEX
            return [self._describe(each) for each in predictions.tolist()]
        examples = [dataset.items[record] for record in records] or [dataset.dummy_item]
        model = LoadedModel(run.model, run.tokenizer, self._info)
        prompts = [task.prompt_of(example) for example in examples]
        answers = generate(model, prompts, options, self._losses.computing, run.mesh.ranks)
        return [answer.text for answer in answers]

    def _describe(self, label: Any) -> str:
        return self._task.describe(label, self._run.tokenizer, self._info.labels)
