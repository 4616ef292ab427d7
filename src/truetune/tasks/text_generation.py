"""What the tasks share whose model writes text, one token at a time.

BLEU and ROUGE run from 0 to 100, and each answer has one reference or more.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from truetune.backend.architectures import is_classifier
from truetune.data.batching.collate import Padding
from truetune.data.example import IGNORE_INDEX, TokenizedExample
from truetune.data.reading.columns import Kind
from truetune.data.reading.examples import Example
from truetune.tasks.base import Result, Scores, Task

if TYPE_CHECKING:
    from truetune.evaluation.evaluator import Evaluator

References = Sequence[Sequence[str]]

_ROUGES = ("rouge1", "rouge2", "rougeL")
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# Shares of the references' letters, above which the libraries' own tokenizers would mislead.
_MOST_UNSPACED, _MOST_BEYOND_ASCII = 0.2, 0.01


class TextGenerationTask(Task):
    """An example's labels are token ids. The loss is their mean cross-entropy."""

    records_wanted = "--prompt_column and --target_column"
    generates = True
    private_learning_rate = 1e-3
    validation_metrics: tuple[str, ...] = ("loss", "perplexity")

    def shortened(self, example: TokenizedExample, most: int) -> TokenizedExample:
        ids, labels = example.input_ids, example.labels
        end = max(place for place, label in enumerate(labels) if label != IGNORE_INDEX) + 1
        kept = slice(max(end - most, 0), end)  # A causal model's labels stay beside their tokens.
        ids = ids[kept] if len(ids) == len(labels) else ids[-most:]
        return TokenizedExample.of(ids, labels[kept], example.target_count)

    def padding(self, pad_token_id: int) -> Padding:
        return {**super().padding(pad_token_id), "labels": IGNORE_INDEX}

    def suits(self, config: PreTrainedConfig) -> bool:
        has_decoder = bool(getattr(config, "is_encoder_decoder", False))
        return (
            has_decoder == self.has_decoder and not is_classifier(config) and super().suits(config)
        )

    def is_saved_in(self, config: PreTrainedConfig) -> bool:
        return self.suits(config)

    def is_done_by(self, model: Any) -> bool:
        return self.is_stock(model)

    def fit_to_tokenizer(self, model: PreTrainedModel, tokenizer: Any) -> None:
        """Makes generation pad as the tokenizer does, and stop at the token that ends a target."""
        if not model.can_generate():  # A model's own class may not.
            return
        try:
            model.generation_config.validate(strict=True)
        except ValueError:  # transformers loads such a config, and refuses to save it later.
            model.generation_config = GenerationConfig.from_model_config(model.config)
        model.generation_config.pad_token_id = tokenizer.pad_token_id
        stops = stop_tokens(model)
        if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in stops:
            model.generation_config.eos_token_id = [*stops, tokenizer.eos_token_id]

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        each = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return mean_over_targets(each.view(targets.shape), targets)

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        loss = means["loss"]
        return {**means, "perplexity": math.inf if loss > 700 else math.exp(loss)}

    def metrics(self, kind: Kind) -> tuple[str, ...]:
        if kind != "pairs":
            return self.validation_metrics
        return (*self.validation_metrics, "bleu", "rouge")

    def evaluate(self, evaluator: "Evaluator") -> Result:
        """Records that share a prompt are the references of its answer."""
        request, groups = evaluator.request, evaluator.request.records_by_prompt()
        records = [record for group in groups for record in group]
        scores: Scores = {"records": len(records), "prompts": len(groups)}
        if request.wants("loss", "perplexity"):
            scores |= self.evaluate_losses(evaluator, records)[0]
        if not request.generates:
            return scores, []
        firsts = [group[0] for group in groups]
        answers = evaluator.answers(firsts)
        references = [[record.target for record in group] for group in groups]
        if request.wants("bleu"):
            scores |= bleu(answers, references)
        if request.wants("rouge"):
            scores |= rouge(answers, references)
        rows = [
            {"place": first.place, "prompt": first.prompt, "answer": answer, "references": texts}
            for first, answer, texts in zip(firsts, answers, references, strict=True)
        ]
        return scores, rows

    def evaluate_losses(self, evaluator: "Evaluator", records: list[Example]) -> Result:
        examples, outputs = evaluator.run(records)
        counts = [example.target_count for example in examples]
        rows = [
            {"place": record.place, "tokens": count, "loss": loss}
            for record, count, loss in zip(records, counts, outputs["loss"].tolist(), strict=True)
        ]
        means = evaluator.request.wanted(self.means(outputs, counts))
        return {"records": len(records), "tokens": sum(counts), **means}, rows

    def describe(self, label: Any, tokenizer: Any, labels: Sequence[str] | None) -> str:
        ids = [token for token in label if token != IGNORE_INDEX]
        return str(tokenizer.decode(ids, skip_special_tokens=True))


def mean_over_targets(token_losses: Tensor, targets: Tensor) -> Tensor:
    return token_losses.sum(1) / (targets != IGNORE_INDEX).sum(1).clamp(min=1)


def stop_tokens(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or ())


def bleu(answers: Sequence[str], references: References) -> dict[str, float | str]:
    from sacrebleu.metrics import BLEU

    is_unspaced = _share_of_letters(references, _is_unspaced) > _MOST_UNSPACED
    # `force` only silences advice about an option that we do not have.
    metric = BLEU(tokenize="char" if is_unspaced else None, force=True)
    # A missing reference must be None: an empty one would count as the shortest.
    score = metric.corpus_score(answers, list(zip_longest(*references)))
    return {"bleu": score.score, "bleu_signature": str(metric.get_signature())}


def rouge(answers: Sequence[str], references: References) -> dict[str, float | str]:
    """The mean F-measure of each answer against its best reference."""
    from rouge_score.rouge_scorer import RougeScorer  # type: ignore[import-untyped]
    from rouge_score.tokenizers import DefaultTokenizer  # type: ignore[import-untyped]

    foreign = _share_of_letters(references, lambda letter: not letter.isascii())
    is_ascii = foreign <= _MOST_BEYOND_ASCII
    scorer = RougeScorer(_ROUGES, tokenizer=DefaultTokenizer() if is_ascii else _UnicodeWords())
    each = [scorer.score_multi(*pair) for pair in zip(references, answers, strict=True)]
    means = {name: 100 * fmean(scores[name].fmeasure for scores in each) for name in _ROUGES}
    words = "default" if is_ascii else "unicode"
    return {**means, "rouge_signature": f"refs:best|measure:f|stem:no|tok:{words}"}


class _UnicodeWords:
    """rouge-score's own tokenizer drops all but a to z, so a perfect Greek answer would get 0."""

    def tokenize(self, text: str) -> list[str]:
        return "".join(map(_spaced, unicodedata.normalize("NFC", text.lower()))).split()


def _spaced(character: str) -> str:
    if unicodedata.category(character)[0] not in "LMN":  # letters, their marks, and numbers
        return " "
    return f" {character} " if _is_unspaced(character) else character


def _is_unspaced(letter: str) -> bool:
    return unicodedata.name(letter, "").startswith(_UNSPACED_SCRIPTS)


def _share_of_letters(references: References, counts: Callable[[str], bool]) -> float:
    characters = Counter("".join(text for texts in references for text in texts))
    letters = {letter: count for letter, count in characters.items() if letter.isalpha()}
    return sum(n for letter, n in letters.items() if counts(letter)) / max(1, sum(letters.values()))
