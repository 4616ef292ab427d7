"""BLEU and ROUGE, from 0 to 100, for answers that each have one reference or more."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest
from statistics import fmean

References = Sequence[Sequence[str]]

_ROUGES = ("rouge1", "rouge2", "rougeL")
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# Shares of the references' letters, above which the libraries' own tokenizers would mislead.
_MOST_UNSPACED, _MOST_BEYOND_ASCII = 0.2, 0.01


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
