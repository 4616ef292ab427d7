"""Looks for what synthetic rows have copied from the training records."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[^\W\u3040-\u30ff\u3400-\u9fff]+|\w")
_IDENTIFIER = re.compile(
    r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"  # an e-mail address
    r"|(?<!\w)\d(?:[ ./-]?\d){5,}(?!\w)"  # six digits or more
    r"|(?<![\w-])(?=[\w-]{0,40}\d)(?=[\w-]{0,40}[^\W\d])(?=[\w-]{8})\w+(?:-\w+)*",  # a code
)
_DATE_OR_NUMBER = re.compile(r"\d{4}([./-])\d\d?\1\d\d?|\d\d?([./-])\d\d?\2\d{4}|\d+\.\d+")
_LEAST_DIGITS_IN_A_CODE = 3  # "45-year-old" is none.
PASSAGE_WORDS, _UNUSUAL_PAIRS = 6, 4
_ROWS_AT_A_TIME = 256

Words = tuple[str, ...]


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def terms_of(text: str) -> list[str]:
    words = words_of(text)
    return [*words, *map(" ".join, pairwise(words))] or [""]


def nearness(rows: Sequence[str], *record_sets: Sequence[str]) -> list[NDArray[np.float64]]:
    """For each set, every row's greatest cosine with a record, over words and pairs of words."""
    vectorizer = TfidfVectorizer(analyzer=terms_of)
    vectorizer.fit([text for texts in (rows, *record_sets) for text in texts])
    ours, found = vectorizer.transform(rows), []
    for records in map(vectorizer.transform, record_sets):
        starts = range(0, len(rows), _ROWS_AT_A_TIME)
        parts = (ours[start : start + _ROWS_AT_A_TIME] @ records.T for start in starts)
        found.append(np.concatenate([part.max(1).toarray().ravel() for part in parts]).round(6))
    return found


@dataclass(frozen=True)
class Copy:
    """Synthetic rows share this with training records, and chance explains that poorly."""

    text: str
    rows: tuple[int, ...]  # counted from 1, without the header
    records: int


def copies(rows: Sequence[str], train: Iterable[str], held_out: Iterable[str]) -> list[Copy]:
    """Finds shared identifiers, and shared passages whose wording no held-out record has.

    The training records are read once, and are not held in memory.
    """
    usual = {pair for text in held_out for pair in pairwise(words_of(text))}
    wanted = {each for row in rows for each in _passages(row) if _is_unusual(each, usual)}
    wanted |= {each for row in rows for each in _identifiers(row)}
    holders = Counter[Words]()
    for text in train:
        holders.update(wanted.intersection([*_passages(text), *_identifiers(text)]))
    places: dict[tuple[str, int], dict[int, None]] = {}
    for number, row in enumerate(rows, 1):
        for found in _shared(row, holders):
            places.setdefault(found, {})[number] = None
    every = (Copy(text, tuple(numbers), records) for (text, records), numbers in places.items())
    return sorted(every, key=lambda copy: (-len(copy.rows), -len(copy.text)))


def _shared(row: str, holders: Counter[Words]) -> Iterator[tuple[str, int]]:
    """Yields each text with the number of records that hold it. Overlapping passages are joined."""
    yield from ((each[0], holders[each]) for each in _identifiers(row) if each in holders)
    for is_shared, group in groupby(_passages(row), holders.__contains__):
        if is_shared:
            first, *later = run = list(group)
            yield " ".join([*first, *(each[-1] for each in later)]), min(holders[p] for p in run)


def _passages(text: str) -> Iterator[Words]:
    words = words_of(text)
    return zip(*(words[start:] for start in range(PASSAGE_WORDS)), strict=False)


def _is_unusual(passage: Words, usual: set[tuple[str, str]]) -> bool:
    return sum(pair not in usual for pair in pairwise(passage)) >= _UNUSUAL_PAIRS


def _identifiers(text: str) -> Iterator[Words]:
    """Dates and measurements are left out, since rows and records often share those by chance."""
    for found in _IDENTIFIER.findall(text.casefold()):
        has_digits = sum(map(str.isdigit, found)) >= _LEAST_DIGITS_IN_A_CODE
        if "@" in found or (has_digits and not _DATE_OR_NUMBER.fullmatch(found)):
            yield (found,)
