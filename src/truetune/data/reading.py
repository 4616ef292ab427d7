"""Goes through a source once to check and count its records, then streams them as examples."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from truetune.data.columns import Columns, choose_columns
from truetune.data.examples import Example, Examples, example_of, label_of
from truetune.data.records import BadRecordError, Record
from truetune.data.sources import Found, Source, find
from truetune.errors import InputError

MAX_LABELS = 100_000
MAX_COLUMNS = 20_000
_RECORDS_SAMPLED = 1000


@dataclass
class Survey:
    """All that must be known of the records before a model is loaded."""

    columns: Columns
    count: int = 0
    held_out: int = 0  # of the count, by --eval_fraction
    skipped: int = 0
    label_places: dict[str, str] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)


def read_examples(
    path: str | os.PathLike[str] | Source, columns: Columns, skip_bad_records: bool = False
) -> Examples:
    """An example for each record. One with an unusable cell is an error, or skipped and counted.

    Where a plain path has splits, the held-out one is taken.
    """
    found = find(path if isinstance(path, Source) else Source(Path(path), held_out=True))
    survey = survey_of(found, columns, skip_bad_records)
    return examples_in(found, columns, survey, skip_bad_records)


def examples_in(found: Found, flags: Columns, survey: Survey, skip_bad_records: bool) -> Examples:
    return Examples(
        survey.columns.kind,
        survey.columns,
        _Stream(found, flags, survey),
        survey.skipped,
        found.name,
        skip_bad_records,
        survey.label_places,
        tuple(survey.classes),
    )


def survey_of(
    found: Found, flags: Columns, skip_bad_records: bool, fraction: float | None = None
) -> Survey:
    sample: dict[str, object] = {}
    for record in islice(found.records(flags.expected), _RECORDS_SAMPLED):
        _note_columns(record, sample)
    while (survey := _counted(found, flags, sample, skip_bad_records, fraction)) is None:
        pass
    return survey


def _note_columns(record: Record, sample: dict[str, object]) -> None:
    for name, cell in record.fields.items():
        sample[name] = sample.get(name) or cell
    if len(sample) > MAX_COLUMNS:
        raise InputError(f"{record.place}: there are over {MAX_COLUMNS:,} columns. Remove some.")


def _counted(
    found: Found,
    flags: Columns,
    sample: dict[str, object],
    skip_bad_records: bool,
    fraction: float | None,
) -> Survey | None:
    """None if a column that first appears late changes the choice. `sample` then has it."""
    columns = choose_columns(flags, sample, found.name)
    survey, first_fault = Survey(columns), None
    for record in found.records(flags.expected):
        if not record.fields.keys() <= sample.keys():
            _note_columns(record, sample)
            if choose_columns(flags, sample, found.name) != columns:
                return None
        try:
            example = example_of(record, columns)
        except BadRecordError as fault:
            if not skip_bad_records:
                raise InputError(f"{record.place}: {fault}, or pass --skip_bad_records.") from None
            first_fault = first_fault or f"{record.place}: {fault}."
            survey.skipped += 1
            continue
        survey.count += 1
        survey.held_out += bool(fraction and example.is_held_out(fraction))
        if columns.label_column and example.target not in survey.label_places:
            _note_label(survey, example, (record.classes or {}).get(columns.label_column, ()))
    if not survey.count:
        raise InputError(f"No record is usable. The first is {first_fault}")
    return survey


def _note_label(survey: Survey, example: Example, declared: tuple[str, ...]) -> None:
    if not survey.label_places:
        survey.classes = list(map(label_of, declared))
    survey.label_places[example.target] = example.place
    if len(survey.label_places) > MAX_LABELS:
        raise InputError(
            f"{example.place}: there are over {MAX_LABELS:,} labels. Check --label_column."
        )


@dataclass(frozen=True)
class _Stream:
    """Reads the files again each time that it is gone through."""

    found: Found
    flags: Columns
    survey: Survey

    def __len__(self) -> int:
        return self.survey.count

    def __iter__(self) -> Iterator[Example]:
        count = 0
        for record in self.found.records(self.flags.expected):
            try:
                example = example_of(record, self.survey.columns)
            except BadRecordError:  # the survey refused or counted it
                continue
            count += 1
            yield example
        if count != self.survey.count:
            raise InputError(f"{self.found.name} changed while it was being read. Run again.")
