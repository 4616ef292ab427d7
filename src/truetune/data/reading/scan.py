"""Scans a source once to check and count its records, then streams them as examples.

An example depends on its own record and the flags alone, the choice of its columns included. A
source whose records choose different columns is refused, since no record may decide for another.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from truetune.data.reading.columns import Columns, UnclearColumnsError, choose_columns
from truetune.data.reading.examples import Example, Examples, UserIds, example_of, label_of
from truetune.data.reading.json_records import refuse_whole_table
from truetune.data.reading.records import BadRecordError, Record, quoted
from truetune.data.reading.sources import DataFiles, Source, check_encoding_is_used, find
from truetune.data.reading.table import require_columns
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


def read_examples(source: Source, columns: Columns, skip_bad_records: bool = False) -> Examples:
    """Gives an example for each record. A bad record is an error, or is skipped and counted."""
    files = find(source)
    check_encoding_is_used([files])
    stats = scan_dataset(files, columns, skip_bad_records)
    examples = examples_in(files, columns, stats, skip_bad_records)
    if columns.other_columns:
        require_columns(columns, files)
    return examples


def examples_in(
    files: DataFiles, flags: Columns, stats: DatasetStats, skip_bad_records: bool
) -> Examples:
    if files.source.labels and stats.columns.kind == "scored":
        raise InputError("--labels is for classifiers, and regression has no classes. Remove it.")
    if files.source.labels and not stats.columns.has_classes:
        raise InputError(
            "--labels is for classifiers, and these records have no label column. "
            "Add --label_column, or remove it."
        )
    return Examples(
        stats.columns.kind,
        stats.columns,
        _Stream(files, flags, stats),
        stats.skipped,
        files.name,
        skip_bad_records,
        stats.label_places,
        tuple(stats.classes),
        tuple(stats.notes),
    )


def scan_dataset(
    files: DataFiles, flags: Columns, skip_bad_records: bool, fraction: float | None = None
) -> DatasetStats:
    stats, users = DatasetStats(flags), UserIds()
    choices: Counter[Columns] = Counter()
    first_places: dict[Columns, str] = {}
    first_bad: tuple[Record, Exception] | None = None
    fitting: Columns | None = None  # the columns of the latest record that has any
    for record in files.records(flags, stats.notes):
        try:
            fitting = columns = choose_columns(flags, record.fields)
            example = example_of(record, columns, files.source.labels)
        except (UnclearColumnsError, BadRecordError) as fault:
            first_bad = first_bad or (record, fault)
            stats.skipped += 1
        else:
            choices[columns] += 1
            first_places.setdefault(columns, record.place)
            stats.count += 1
            if fraction and example.is_held_out(fraction):
                stats.held_out += 1
            if columns.user_column:
                users(record.fields[columns.user_column], record.place)
            if columns.has_classes:
                _note_labels(
                    stats, example, (record.classes or {}).get(columns.label_column or "", ())
                )
        if fitting is None and stats.skipped == _MAX_RECORDS_WITHOUT_COLUMNS:
            break
        if fitting and first_bad and not skip_bad_records:
            break
    if first_bad:
        _check_bad_records(files, flags, stats, first_bad, fitting, skip_bad_records)
    if len(stats.notes) > _MAX_NOTES:
        others = len(stats.notes) - _MAX_NOTES
        stats.notes[_MAX_NOTES:] = [f"{files.name}: there are {others:,} more such cases."]
    return replace(stats, columns=_agreed_columns(choices, first_places))


def _check_bad_records(
    files: DataFiles,
    flags: Columns,
    stats: DatasetStats,
    first_bad: tuple[Record, Exception],
    fitting: Columns | None,
    skip_bad_records: bool,
) -> None:
    """Raises the first bad record's fault, unless the bad records are to be skipped."""
    record, fault = first_bad
    if len(list(islice(files.records(flags, notes=[]), 2))) == 1:
        refuse_whole_table(record)
    if fitting is None:
        raise InputError(f"{files.name}: {fault}")
    cause = f"{record.place}: {fault}"
    if isinstance(fault, UnclearColumnsError):
        cause = f"{record.place}: {_fault_beside_others(record, fitting, fault)}"
    if not skip_bad_records:
        raise InputError(f"{cause}, or pass --skip_bad_records.")
    if not stats.count:
        raise InputError(f"No record is usable. The first is {cause}.")
    # In a table that was converted from JSON, one record's field is a column of them all.
    if files.source.is_private and not flags.are_named and stats.skipped > stats.count:
        raise InputError(
            f"{files.name}: only {stats.count:,} of {stats.count + stats.skipped:,} records "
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


def _agreed_columns(counts: Counter[Columns], first_places: dict[Columns, str]) -> Columns:
    """Returns the columns that every record chose. Only the optional context may differ."""
    ranked = [columns for columns, _ in counts.most_common()]
    usual = replace(ranked[0], context_column=None)
    for odd in reversed(ranked):
        if replace(odd, context_column=None) != usual:
            raise InputError(
                f"{first_places[odd]}: this record would be read by {_names(odd)}, but "
                f"{first_places[ranked[0]]} by {_names(usual)}. Give all records the "
                "same fields, or name the columns with flags such as --text_column."
            )
    return next((columns for columns in ranked if columns.context_column), usual)


def _names(columns: Columns) -> str:
    names = [columns.prompt_column, columns.target_column, columns.text_column]
    names += [columns.label_column, columns.messages_column, columns.completion_column]
    names += [columns.chosen_column, columns.rejected_column]
    listed = " and ".join(quoted(name) for name in (*names, *columns.task_columns) if name)
    return f"{listed} as a conversation" if columns.kind == "chat" or columns.are_turns else listed


def _note_labels(stats: DatasetStats, example: Example, declared: tuple[str, ...]) -> None:
    if not stats.label_places:
        stats.classes = list(map(label_of, declared))
    for label in example.all_labels:
        stats.label_places.setdefault(label, example.place)
    if len(stats.label_places) > MAX_LABELS:
        raise InputError(
            f"{example.place}: there are over {MAX_LABELS:,} labels. Check --label_column, or "
            "pass --task regression if they are measurements."
        )


@dataclass(frozen=True)
class _Stream:
    """Reads the files again for each iteration."""

    files: DataFiles
    flags: Columns
    stats: DatasetStats

    def __len__(self) -> int:
        return self.stats.count

    def __iter__(self) -> Iterator[Example]:
        count = 0
        for record in self.files.records(self.flags, notes=[]):
            try:
                columns = choose_columns(self.flags, record.fields)
                example = example_of(record, columns, self.files.source.labels)
            except (UnclearColumnsError, BadRecordError):  # the scan refused or counted it
                continue
            count += 1
            yield example
        if count != self.stats.count:
            raise InputError(f"{self.files.name} changed while it was being read. Run again.")
