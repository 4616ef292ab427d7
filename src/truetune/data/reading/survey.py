"""Goes through a source once to check and count its records, then streams them as examples.

An example depends on its own record and the flags alone, the choice of its columns included. A
source whose records choose different columns is refused, since no record may decide for another.
"""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from truetune.data.reading.columns import Columns, UnclearColumnsError, choose_columns
from truetune.data.reading.examples import Example, Examples, UserIds, example_of, label_of
from truetune.data.reading.json_records import refuse_whole_table
from truetune.data.reading.records import BadRecordError, Record, quoted
from truetune.data.reading.sources import DataFiles, Source, check_encoding_is_used, find
from truetune.errors import InputError

MAX_LABELS = 100_000
_MAX_RECORDS_WITHOUT_COLUMNS = 1000  # at the start of a source, before it is given up
_MAX_NOTES = 5


@dataclass
class DatasetStats:
    """All that must be known of the records before a model is loaded."""

    columns: Columns
    count: int = 0
    held_out: int = 0  # of the count, by --eval_fraction
    skipped: int = 0
    label_places: dict[str, str] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_examples(
    path: str | os.PathLike[str] | Source, columns: Columns, skip_bad_records: bool = False
) -> Examples:
    """An example for each record. One with an unusable cell is an error, or skipped and counted.

    Where a plain path has splits, the held-out one is taken.
    """
    found = find(path if isinstance(path, Source) else Source(Path(path), held_out=True))
    check_encoding_is_used([found])
    survey = survey_of(found, columns, skip_bad_records)
    return examples_in(found, columns, survey, skip_bad_records)


def examples_in(
    found: DataFiles, flags: Columns, survey: DatasetStats, skip_bad_records: bool
) -> Examples:
    return Examples(
        survey.columns.kind,
        survey.columns,
        _Stream(found, flags, survey),
        survey.skipped,
        found.name,
        skip_bad_records,
        survey.label_places,
        tuple(survey.classes),
        tuple(survey.notes),
    )


def survey_of(
    found: DataFiles, flags: Columns, skip_bad_records: bool, fraction: float | None = None
) -> DatasetStats:
    survey, users, choices = DatasetStats(flags), UserIds(), _ColumnChoices()
    first_bad: tuple[Record, Exception] | None = None
    fitting: Columns | None = None  # the columns of the latest record that has any
    for record in found.records(flags, survey.notes):
        try:
            fitting = columns = choose_columns(flags, record.fields)
            example = example_of(record, columns, found.source.labels)
        except (UnclearColumnsError, BadRecordError) as fault:
            first_bad = first_bad or (record, fault)
            survey.skipped += 1
        else:
            choices.add(columns, record.place)
            survey.count += 1
            survey.held_out += bool(fraction and example.is_held_out(fraction))
            if columns.user_column:
                users(record.fields[columns.user_column], record.place)
            if columns.label_column and example.target not in survey.label_places:
                _note_label(survey, example, (record.classes or {}).get(columns.label_column, ()))
        if fitting is None and survey.skipped == _MAX_RECORDS_WITHOUT_COLUMNS:
            break
        if fitting and first_bad and not skip_bad_records:
            break
    if first_bad:
        _check_bad_records(found, flags, survey, first_bad, fitting, skip_bad_records)
    if len(survey.notes) > _MAX_NOTES:
        others = len(survey.notes) - _MAX_NOTES
        survey.notes[_MAX_NOTES:] = [f"{found.name}: there are {others:,} more such cases."]
    return replace(survey, columns=choices.agreed())


def _check_bad_records(
    found: DataFiles,
    flags: Columns,
    survey: DatasetStats,
    first_bad: tuple[Record, Exception],
    fitting: Columns | None,
    skip_bad_records: bool,
) -> None:
    """Raises the first bad record's fault, unless the bad records are to be skipped."""
    record, fault = first_bad
    if len(list(islice(found.records(flags, notes=[]), 2))) == 1:
        refuse_whole_table(record)
    if fitting is None:
        raise InputError(f"{found.name}: {fault}")
    cause = f"{record.place}: {fault}"
    if isinstance(fault, UnclearColumnsError):
        cause = f"{record.place}: {_fault_beside_others(record, fitting, fault)}"
    if not skip_bad_records:
        raise InputError(f"{cause}, or pass --skip_bad_records.")
    if not survey.count:
        raise InputError(f"No record is usable. The first is {cause}.")
    # In a table that was converted from JSON, one record's field is a column of them all.
    if found.source.is_private and not flags.are_named and survey.skipped > survey.count:
        raise InputError(
            f"{found.name}: only {survey.count:,} of {survey.count + survey.skipped:,} records "
            f"fill the columns {_names(fitting)}. Name the columns with flags such as "
            f"--text_column. The first bad record is {cause}."
        )


def _fault_beside_others(record: Record, columns: Columns, unclear: Exception) -> str:
    """Names the column that the record lacks and others have, if that is what is wrong with it."""
    try:
        example_of(record, columns)
    except BadRecordError as fault:
        return str(fault)
    return str(unclear).removesuffix(".")


class _ColumnChoices:
    """Counts the records that chose each set of columns, to name the odd one."""

    def __init__(self) -> None:
        self._counts: Counter[Columns] = Counter()
        self._first_places: dict[Columns, str] = {}

    def add(self, columns: Columns, place: str) -> None:
        self._counts[columns] += 1
        self._first_places.setdefault(columns, place)

    def agreed(self) -> Columns:
        """The columns of every record. Only the context may differ, as it is optional."""
        ranked = [columns for columns, _ in self._counts.most_common()]
        usual = replace(ranked[0], context_column=None)
        for odd in reversed(ranked):
            if replace(odd, context_column=None) != usual:
                raise InputError(
                    f"{self._first_places[odd]}: this record would be read by {_names(odd)}, but "
                    f"{self._first_places[ranked[0]]} by {_names(usual)}. Give all records the "
                    "same fields, or name the columns with flags such as --text_column."
                )
        return next((columns for columns in ranked if columns.context_column), usual)


def _names(columns: Columns) -> str:
    names = [columns.prompt_column, columns.target_column, columns.text_column]
    names += [columns.label_column, columns.messages_column, columns.completion_column]
    listed = " and ".join(quoted(name) for name in (*names, *columns.task_columns) if name)
    return f"{listed} as a conversation" if columns.kind == "chat" else listed


def _note_label(survey: DatasetStats, example: Example, declared: tuple[str, ...]) -> None:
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

    found: DataFiles
    flags: Columns
    survey: DatasetStats

    def __len__(self) -> int:
        return self.survey.count

    def __iter__(self) -> Iterator[Example]:
        count = 0
        for record in self.found.records(self.flags, notes=[]):
            try:
                columns = choose_columns(self.flags, record.fields)
                example = example_of(record, columns, self.found.source.labels)
            except (UnclearColumnsError, BadRecordError):  # the survey refused or counted it
                continue
            count += 1
            yield example
        if count != self.survey.count:
            raise InputError(f"{self.found.name} changed while it was being read. Run again.")
