"""Streams records of which only the model's input is read, for `truetune predict`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from truetune.data.reading.columns import Columns, UnclearColumnsError, choose_columns
from truetune.data.reading.examples import Example, unlabelled_example_of
from truetune.data.reading.json_records import refuse_whole_table
from truetune.data.reading.records import BadRecordError, Record
from truetune.data.reading.sources import DataFiles
from truetune.errors import InputError

_MAX_RECORDS_WITHOUT_THE_COLUMN = 1000  # at the start of a source, before it is given up


@dataclass(frozen=True)
class UnlabelledRecords:
    files: DataFiles
    flags: Columns
    column: str  # of every record, so that one which lacks it is not read by another

    @classmethod
    def of(cls, files: DataFiles, flags: Columns) -> "UnlabelledRecords":
        faults = []
        for record in islice(files.records(flags, []), _MAX_RECORDS_WITHOUT_THE_COLUMN):
            try:
                return cls(files, flags, choose_columns(flags, record.fields).text_column or "")
            except UnclearColumnsError as fault:
                faults.append(str(fault))
        if len(faults) == 1:
            refuse_whole_table(record)
        raise InputError(f"{files.name}: {faults[0] if faults else 'there are no records.'}")

    def records(self, notes: list[str]) -> Iterator[Record]:
        return self.files.records(self.flags, notes)

    def example_of(self, record: Record) -> Example:
        """Raises BadRecordError if the input cannot be used."""
        assert self.flags.unlabelled
        context = None
        if self.flags.context_column and self.column in record.fields:
            try:
                named = replace(self.flags, text_column=self.column)
                context = choose_columns(named, record.fields).context_column
            except UnclearColumnsError:
                raise BadRecordError('it has both "input" and "context". Rename one') from None
        return unlabelled_example_of(record, self.column, context, self.flags.unlabelled)
