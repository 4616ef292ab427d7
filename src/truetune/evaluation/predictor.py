"""Gives records their predictions or answers in batches, each what it would get alone."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch

from truetune.backend.precision import at_least_fp32
from truetune.data.example import TokenizedExample
from truetune.data.reading.examples import Example
from truetune.data.reading.records import BadRecordError
from truetune.data.tokenization.tokenize import Encoding
from truetune.errors import InputError
from truetune.gradients.fused.cpu_matmul import quick_products
from truetune.models import generate
from truetune.models.for_inference import LoadedModel
from truetune.models.objectives.task_loss import TaskLosses
from truetune.models.padding import depends_on_padding
from truetune.settings.predict import PredictSettings
from truetune.tasks.base import Prediction


@dataclass(frozen=True)
class Encoded:
    record: Example
    example: TokenizedExample


class Predictor:
    def __init__(
        self, saved: LoadedModel, settings: PredictSettings, options: generate.GenerationOptions
    ) -> None:
        self._saved, self._size = saved, settings.per_device_eval_batch_size
        self._task, model = saved.task_info.task, saved.model
        self._losses = TaskLosses(self._task, "bf16" if settings.bf16 else "fp32")
        self._encoding = Encoding(saved.tokenizer, saved.task_info.max_length)
        self._options = options
        if self._task.generates:
            self._pads = generate.ignores_padding(saved)
        else:
            self._pads = not depends_on_padding(model, saved.tokenizer, self._task, model.device)
        self.labels = self._task.labels_of(model.config)
        self.cut_answers = 0

    def encoded(self, records: Sequence[Example]) -> list[Encoded | BadRecordError]:
        """A record that cannot be used gives its fault."""
        if len(records) > 1 and (self._task.generates or self._task.reads_images):
            return [each for record in records for each in self.encoded([record])]
        try:
            examples = self._examples(records) if records else []
        except BadRecordError as fault:
            if len(records) == 1:
                return [BadRecordError(str(fault))]  # Its traceback would keep the records alive.
            return [each for record in records for each in self.encoded([record])]
        empty = BadRecordError("the tokenizer makes no tokens of this text. Give some words")
        pairs = zip(records, examples, strict=True)
        return [empty if example is None else Encoded(record, example) for record, example in pairs]

    def _examples(self, records: Sequence[Example]) -> list[TokenizedExample | None]:
        task, kind = self._task, self._saved.task_info.kind
        if not task.generates:
            return task.inputs_of(records, self._encoding)
        (record,) = records
        ids = task.encode_input(record, self._encoding, kind)
        whole = task.encode_input(record, replace(self._encoding, max_length=sys.maxsize), kind)
        return [TokenizedExample.of(ids, 0, 0, len(ids) < len(whole)) if ids else None]

    @torch.no_grad()
    def predictions(self, inputs: Sequence[Encoded]) -> list[Prediction]:
        found: dict[int, Prediction] = {}
        predict = self._written if self._task.generates else self._predicted
        for indices in self._batches_of([each.example for each in inputs]):
            found.update(zip(indices, predict([inputs[index] for index in indices]), strict=True))
        return [found[index] for index in range(len(inputs))]

    def _batches_of(self, examples: Sequence[TokenizedExample]) -> Iterator[list[int]]:
        lengths = [example.lengths[0] for example in examples]
        if self._task.generates:
            most = self._options.max_new_tokens
            yield from generate.batches_of(self._saved, lengths, most, self._size, self._pads)
            return
        ordered = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        for _, group in groupby(ordered, lambda index: self._pads or lengths[index]):
            indices = list(group)
            yield from (indices[at : at + self._size] for at in range(0, len(indices), self._size))

    def _written(self, batch: Sequence[Encoded]) -> list[Prediction]:
        prompts = [each.example.input_ids for each in batch]
        answers = generate.generate(self._saved, prompts, self._options, self._losses.computing)
        self.cut_answers += sum(answer.is_cut for answer in answers)
        return [{"prediction": answer.text} for answer in answers]

    def _predicted(self, batch: Sequence[Encoded]) -> list[Prediction]:
        model, task = self._saved.model, self._task
        tensors = task.batch_of([each.example for each in batch], self._saved.tokenizer)
        with quick_products(model):
            logits = self._losses.logits(model, {k: v.to(model.device) for k, v in tensors.items()})
        if not logits.isfinite().all():
            raise InputError(
                f"{model.name_or_path} gives outputs that are not finite, so no prediction would "
                "mean anything. Its weights may have diverged; try an earlier model."
            )
        return [
            task.predict(row, each.record, each.example, self.labels)
            for each, row in zip(batch, at_least_fp32(logits).cpu(), strict=True)
        ]
