"""From a request to its scores and predictions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from truetune.data.example import TokenizedExample
from truetune.data.reading.examples import Example
from truetune.data.tokenization.tokenize import tokenize
from truetune.distributed.process_group import device_for
from truetune.errors import InputError
from truetune.evaluation.classification_metrics import (
    auc,
    class_names,
    f1_scores,
    with_known_labels,
)
from truetune.evaluation.loop import Passes
from truetune.evaluation.predictions_file import Probabilities, Row
from truetune.evaluation.request import KIND_NAMES, Request
from truetune.evaluation.text_metrics import bleu, rouge
from truetune.models.for_inference import LoadedModel
from truetune.models.from_pretrained import position_limit
from truetune.models.generate import Search, cuts, encode
from truetune.models.history import history_of
from truetune.models.objectives.task_loss import TaskLosses
from truetune.models.stored_model import StoredModel
from truetune.models.tasks import TASK_NAMES

Scores = dict[str, float | str | None]  # None where a score is undefined

# For each task, the kinds of records that it reads, and the flags that give one.
_READS = {
    "classification": (("labelled",), "--text_column and --label_column"),
    "seq2seq": (("pairs",), "--prompt_column and --target_column"),
    "causal_lm": (("pairs", "text", "chat"), "--prompt_column and --target_column"),
}


@dataclass(frozen=True)
class Result:
    scores: Scores
    predictions: Sequence[Row]


def evaluate(request: Request, log: Callable[[str], None]) -> Result:
    settings, examples = request.settings, request.examples
    for note in examples.notes:
        log(note)
    if request.skipped:
        log(f"{examples.source}: {request.skipped:,} skipped as broken.")
    saved = _saved_for(request)
    losses_of = TaskLosses(saved.usage.task, "bf16" if settings.bf16 else "fp32")
    passes = Passes(saved, losses_of, settings.per_device_eval_batch_size)
    scorer = _Scorer(request, saved, passes, log)
    if examples.kind == "labelled":
        return scorer.of_labelled_text()
    return scorer.of_pairs() if examples.kind == "pairs" else scorer.of_whole_texts()


def _saved_for(request: Request) -> LoadedModel:
    settings, examples = request.settings, request.examples
    name = settings.model_name_or_path
    stored = StoredModel.read(name, settings.revision, settings.trust_remote_code)
    saved = LoadedModel.read(stored, device_for(settings.use_cpu))
    kinds, flags = _READS[saved.usage.task]
    if examples.kind not in kinds:
        raise InputError(
            f"{examples.source} holds {KIND_NAMES[examples.kind]}, which does not suit "
            f"{settings.model_name_or_path} ({TASK_NAMES[saved.usage.task]}). Give {flags}."
        )
    if settings.max_length is None:
        return saved
    limit = position_limit(saved.model, saved.model.config)
    if limit is not None and settings.max_length > limit:
        raise InputError(f"--max_length cannot be above {limit}, the model's number of positions.")
    return replace(saved, usage=replace(saved.usage, max_length=settings.max_length))


@dataclass(frozen=True)
class _Scorer:
    request: Request
    saved: LoadedModel
    passes: Passes
    log: Callable[[str], None]

    def of_labelled_text(self) -> Result:
        request, settings, examples = self.request, self.request.settings, self.request.examples
        names = class_names(
            self.saved.model.config,
            examples.items,
            settings.labels,
            settings.model_name_or_path,
            may_lack_labels=any(run.private for run in history_of(self.saved.model).runs),
        )
        kept = with_known_labels(examples.items, names, self.log)
        records = replace(request, examples=replace(examples, items=kept)).records()
        losses, logits = self.passes.losses_and_logits(self._items(records, names))
        classes = {name: index for index, name in enumerate(names)}
        truth = [classes[record.target] for record in records]
        predicted = logits.argmax(1).tolist()
        scores: Scores = {"records": len(records)}
        if request.wants("loss"):
            scores["loss"] = fmean(losses)
        if request.wants("accuracy"):
            scores["accuracy"] = fmean(a == b for a, b in zip(truth, predicted, strict=True))
        if request.wants("f1"):
            scores |= f1_scores(truth, predicted, names, self.log)
        if request.wants("auc"):
            scores["auc"] = auc(truth, logits, names, self.log)
        rows = [
            {
                "place": record.place,
                "text": record.prompt,
                "label": record.target,
                "prediction": names[index],
                "probabilities": Probabilities(names, row),
            }
            for record, index, row in zip(records, predicted, logits, strict=True)
        ]
        return Result(scores, rows)

    def of_whole_texts(self) -> Result:
        """Plain text or conversations, which have a loss and no answer."""
        records = self.request.records()
        items = self._items(records)
        losses = self.passes.losses(items)
        rows = [
            {"place": record.place, "tokens": item.target_count, "loss": loss}
            for record, item, loss in zip(records, items, losses, strict=True)
        ]
        return Result({"records": len(records), **self._per_token(items, losses)}, rows)

    def of_pairs(self) -> Result:
        request, groups = self.request, self.request.records_by_prompt()
        records = [record for group in groups for record in group]
        self._remark_on_format()
        scores: Scores = {"records": len(records), "prompts": len(groups)}
        if request.wants("loss", "perplexity"):
            items = self._items(records)
            scores |= self._per_token(items, self.passes.losses(items))
        if not request.generates:
            return Result(scores, [])
        firsts = [group[0] for group in groups]
        answers = self._answers(firsts)
        references = [[record.target for record in group] for group in groups]
        if request.wants("bleu"):
            scores |= bleu(answers, references)
        if request.wants("rouge"):
            scores |= rouge(answers, references)
        rows = [
            {"place": first.place, "prompt": first.prompt, "answer": answer, "references": texts}
            for first, answer, texts in zip(firsts, answers, references, strict=True)
        ]
        return Result(scores, rows)

    def _remark_on_format(self) -> None:
        usage = self.saved.usage
        if usage.task == "causal_lm" and usage.kind != "pairs":
            how = "as a user's turn" if usage.kind == "chat" else "as a text to continue"
            self.log(
                f"truetune did not train this model on pairs. For answers it gets the prompt "
                f"{how}; for the loss, the prompt and a line break."
            )

    def _items(
        self, records: list[Example], labels: Sequence[str] | None = None
    ) -> list[TokenizedExample]:
        """One for each record."""
        usage = self.saved.usage

        def tokens_of(some: list[Example]) -> list[TokenizedExample]:
            examples = replace(self.request.examples, items=some)
            return list(
                tokenize(examples, self.saved.tokenizer, usage.task, usage.max_length, labels)
            )

        items = tokens_of(records)
        if len(items) < len(records):
            raise InputError(
                f"{_first_dropped(records, tokens_of).place}: the tokenizer makes no tokens to "
                "score of this record. Correct it, or remove it."
            )
        if cut := sum(item.truncated for item in items):
            self.log(f"{cut:,} of {len(items):,} records are cut to {usage.max_length} tokens.")
        return items

    def _per_token(self, items: Sequence[TokenizedExample], losses: Sequence[float]) -> Scores:
        counts = [item.target_count for item in items]
        loss = fmean(losses, counts)
        both = {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}
        return {"tokens": sum(counts), **{k: v for k, v in both.items() if self.request.wants(k)}}

    def _answers(self, records: Sequence[Example]) -> list[str]:
        """From the prompts alone: a target's length must not decide how much of one is read."""
        saved, settings = self.saved, self.request.settings
        prompts = [encode(saved, record.prompt, record.place) for record in records]
        if cut := sum(cuts(saved, record.prompt) for record in records):
            self.log(
                f"{cut:,} of {len(prompts):,} prompts are cut to {saved.usage.max_length} tokens."
            )
        answers = self.passes.answers(prompts, Search(settings.max_new_tokens, settings.num_beams))
        if cut := sum(answer.is_cut for answer in answers):
            self.log(
                f"{cut:,} of {len(answers):,} answers were cut off, by --max_new_tokens "
                f"{settings.max_new_tokens} or by the model's last position."
            )
        return [answer.text for answer in answers]


def _first_dropped(
    records: list[Example], tokens_of: Callable[[list[Example]], list[TokenizedExample]]
) -> Example:
    while len(records) > 1:
        half = records[: len(records) // 2]
        try:
            is_whole = len(tokens_of(half)) == len(half)
        except InputError:  # none of them has tokens
            is_whole = False
        records = records[len(half) :] if is_whole else half
    return records[0]
