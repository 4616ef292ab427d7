"""Runs a saved model over many records in batches, giving each what it would get alone."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from truetune.backend.batch import Batch
from truetune.data.batching.collate import MicroBatchLimit
from truetune.data.example import TokenizedExample
from truetune.data.reading.examples import Example
from truetune.data.tokenization.token_store import TokenStore
from truetune.data.tokenization.tokenize import Encoding
from truetune.distributed.mesh import Mesh
from truetune.distributed.process_group import Ranks, device_for
from truetune.errors import InputError
from truetune.evaluation.request import Request
from truetune.models import generate
from truetune.models.for_inference import LoadedModel, task_of_stored
from truetune.models.from_pretrained import position_limit
from truetune.models.history import history_of
from truetune.models.objectives.preference_loss import PreferenceLosses
from truetune.models.objectives.task_loss import TaskLosses
from truetune.models.padding import depends_on_padding
from truetune.models.quantised import round_as_quantised
from truetune.models.save_pretrained import Reference
from truetune.models.source import is_commit
from truetune.models.stored_model import StoredModel
from truetune.tasks.base import Result
from truetune.tasks.registry import tasks_that_read
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.source import TokenDataset
from truetune.training.predicting import scores_for
from truetune.training.ref_log_probs import fill_ref_log_probs


def evaluate(request: Request, log: Callable[[str], None]) -> Result:
    examples = request.examples
    for note in examples.notes:
        log(note)
    if examples.skipped:
        log(f"{examples.source}: {examples.skipped:,} skipped as broken.")
    settings = request.settings
    saved = model_for(request.stored, settings.max_length, settings.use_cpu, settings.bf16)
    task = saved.task_info.task
    if task.is_causal:  # Such a model can be scored on another causal task's records.
        task = next((each for each in tasks_that_read(examples.kind) if each.is_causal), task)
    task.require_kind(examples, f"{settings.model_name_or_path} ({task.title})")
    losses_of = TaskLosses(task, "bf16" if settings.bf16 else "fp32")
    if task.needs_reference:
        reference = saved.task_info.reference
        losses_of = PreferenceLosses.of(losses_of, reference.beta if reference else None)
    elif settings.ref_model:
        raise InputError(f"--ref_model is for preferences, and {examples.source} has none.")
    return losses_of.task.evaluate(Evaluator(request, saved, losses_of, log))


def model_for(
    stored: StoredModel, max_length: int | None, use_cpu: bool, bf16: bool
) -> LoadedModel:
    if max_length and task_of_stored(stored).reads_images:
        raise InputError("The model's image processor sets an image's size. Remove --max_length.")
    saved = LoadedModel.read(stored, device_for(use_cpu), "bf16" if bf16 else "fp32")
    if max_length is None:
        return saved
    limit = position_limit(saved.model, saved.model.config)
    if limit is not None and max_length > limit:
        raise InputError(f"--max_length cannot be above {limit}, the model's number of positions.")
    return replace(saved, task_info=replace(saved.task_info, max_length=max_length))


@dataclass(frozen=True)
class Evaluator:
    """What a task's `evaluate` is given. Results come back in the order of the records."""

    request: Request
    saved: LoadedModel
    losses_of: TaskLosses
    log: Callable[[str], None]

    @property
    def was_trained_privately(self) -> bool:
        return any(run.private for run in history_of(self.saved.model).runs)

    @property
    def encoding(self) -> Encoding:
        info = self.saved.task_info
        return Encoding(self.saved.tokenizer, info.max_length, info.labels)

    def usable(self, records: list[Example], labels: Sequence[str] | None = None) -> list[Example]:
        """With --skip_bad_records, leaves out what the task refuses, such as broken images."""
        if not self.request.examples.skips_bad_records:
            return records
        encoding, kept, refused = (
            replace(self.encoding, labels=labels or self.encoding.labels),
            [],
            0,
        )
        encoded = self.losses_of.task.encode(
            replace(self.request.examples, items=records), encoding
        )
        for record, _ in zip(records, encoded, strict=True):
            if encoding.counts.refused == refused:
                kept.append(record)
            refused = encoding.counts.refused
        if refused:
            self.log(f"{self.request.examples.source}: {refused:,} skipped as broken.")
        return kept

    @torch.no_grad()
    def run(
        self,
        records: list[Example],
        labels: Sequence[str] | None = None,
        keeps_logits: bool = False,
    ) -> tuple[list[TokenizedExample], dict[str, Tensor]]:
        """Returns an example for each record, and their `TaskLosses.scores`."""
        model, tokenizer, task = self.saved.model, self.saved.tokenizer, self.losses_of.task
        examples = self._encoded(records, labels or self.saved.task_info.labels)
        loader = MicroBatchLoader(
            TokenDataset(TokenStore.of(examples), task, tokenizer, examples[0]),
            MicroBatchLimit(self.request.settings.per_device_eval_batch_size),
            depends_on_padding(model, tokenizer, task, model.device),
            Mesh(Ranks(device=model.device)),
            task.has_decoder,
        )

        if isinstance(self.losses_of, PreferenceLosses):
            with self._reference() as reference, progress("reference", len(examples)) as advance:
                fill_ref_log_probs(reference, self.losses_of, loader, range(len(loader)), advance)

        def score(batch: Batch) -> dict[str, Tensor]:
            scores = self.losses_of.scores(model, batch, keeps_logits)
            if not scores["loss"].isfinite().all():
                raise InputError(
                    f"{model.name_or_path} gives a loss that is not finite, so no score would "
                    "mean anything. Its weights may have diverged; try an earlier model."
                )
            return scores

        with progress("scoring", len(examples)) as advance:
            return examples, scores_for(loader, score, advance)

    @contextmanager
    def _reference(self) -> Iterator[nn.Module]:
        """Gives the model that DPO's rewards are measured from."""
        settings, adapters = self.request.settings, self.request.stored.adapters
        base = adapters.config.base_model_name_or_path if adapters else None
        trained = self.saved.task_info.reference or Reference(base, False, None)
        if not (name := settings.ref_model or trained.model):
            raise InputError(
                f"{settings.model_name_or_path} does not name the model that it was tuned from, "
                "and preferences are scored against that. Pass --ref_model."
            )
        if name == base:
            with self.saved.model.disable_adapter():
                yield self.saved.model
            return
        runs = history_of(self.saved.model).runs[-1:]
        commits = (run.revision for run in runs if run.base_model == name)
        revision = next(filter(is_commit, commits), None)
        try:
            stored = StoredModel.read(name, revision, settings.trust_remote_code)
        except InputError as error:
            raise InputError(f"The reference model (--ref_model): {error}") from error
        reference = model_for(stored, None, settings.use_cpu, settings.bf16)
        if reference.tokenizer.get_vocab() != self.saved.tokenizer.get_vocab():
            raise InputError(f"{name} has another vocabulary. Give another --ref_model.")
        if trained.in_4bit and name == trained.model:
            round_as_quantised(reference.model, reference.model.device)
        yield reference.model

    def _encoded(
        self, records: list[Example], labels: Sequence[str] | None
    ) -> list[TokenizedExample]:
        encoding = replace(self.encoding, labels=labels)
        encoded = self.losses_of.task.encode(
            replace(self.request.examples, items=records), encoding
        )
        examples = []
        for example, record in zip(list(encoded), records, strict=True):
            if example is None:
                raise InputError(
                    f"{record.place}: the tokenizer makes no tokens to score of this record. "
                    "Correct it, or remove it."
                )
            examples.append(example)
        if cut := sum(example.truncated for example in examples):
            self.log(
                f"{cut:,} of {len(examples):,} records are cut to {encoding.max_length} tokens."
            )
        return examples

    def answers(self, records: Sequence[Example]) -> list[str]:
        """Reads the prompts alone, so that no target's length decides how much of one is kept."""
        saved, settings = self.saved, self.request.settings
        prompts = [generate.encode_prompt(saved, each.prompt, each.place) for each in records]
        if cut := sum(generate.is_cut(saved, record.prompt) for record in records):
            length = saved.task_info.max_length
            self.log(f"{cut:,} of {len(prompts):,} prompts are cut to {length} tokens.")
        options = generate.GenerationOptions(settings.max_new_tokens, settings.num_beams)
        answers: dict[int, generate.Answer] = {}
        lengths, size = list(map(len, prompts)), settings.per_device_eval_batch_size
        pads = generate.ignores_padding(saved)
        with progress("writing", len(prompts)) as advance:
            for indices in generate.batches_of(saved, lengths, settings.max_new_tokens, size, pads):
                batch = [prompts[index] for index in indices]
                written = generate.generate(saved, batch, options, self.losses_of.computing)
                answers.update(zip(indices, written, strict=True))
                advance(len(indices))
        if cut := sum(answer.is_cut for answer in answers.values()):
            self.log(
                f"{cut:,} of {len(answers):,} answers were cut off, by --max_new_tokens "
                f"{settings.max_new_tokens} or by the model's last position."
            )
        return [answers[index].text for index in range(len(prompts))]


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with Progress(console=Console(stderr=True), transient=True) as bar:
        yield partial(bar.advance, bar.add_task(description, total=total))
