"""Finds the columns of a table that is learnt whole, so that synthetic rows can have them too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from truetune.data.reading.columns import Columns, UnclearColumnsError, choose_columns
from truetune.data.reading.records import Record, column_key, quoted
from truetune.data.reading.sources import DataFiles
from truetune.errors import InputError

MAX_COLUMNS = 100


@dataclass(frozen=True)
class Table:
    """Every name is spelled as the data spells it."""

    names: tuple[str, ...]
    text: str
    label: str | None

    @property
    def columns(self) -> Columns:
        others = (name for name in self.names if name not in (self.text, self.label))
        return Columns(
            text_column=column_key(self.text),
            label_column=self.label and column_key(self.label),
            other_columns=tuple(map(column_key, others)),
        )


def table_of(files: DataFiles, flags: Columns, wanted: Sequence[str] | None) -> Table | None:
    """No record may decide the names, so all must agree, or `wanted` must give them.

    It returns None if no record has a text, which a scan then explains.
    """
    flags, found = replace(flags, other_columns=()), dict[Table, str]()
    present: set[str] = set()
    for record in files.records(flags, []):
        try:
            chosen = choose_columns(flags, record.fields)
        except UnclearColumnsError:
            continue
        present |= record.fields.keys()
        names = _with_the_chosen(wanted, chosen) if wanted else _names_in(record, chosen, files)
        by_key = {column_key(name): name for name in names}
        table = Table(
            names, by_key[chosen.text_column or ""], by_key.get(chosen.label_column or "")
        )
        found.setdefault(table, record.place)
        if len(found) > 1:
            first, first_place = next(iter(found.items()))
            raise InputError(
                f"{record.place}: this record has the columns {_listed(table)}, but {first_place} "
                f"has {_listed(first)}. Give all records the same, or name those to keep with "
                "--columns, --text_column and --label_column."
            )
    for table in found:
        _require_usable(table, present, flags.user_column, files.name)
    return next(iter(found), None)


def _names_in(record: Record, chosen: Columns, files: DataFiles) -> tuple[str, ...]:
    keys = record.fields.keys() - {chosen.user_column, ""}
    keys |= {chosen.text_column or ""}
    names = [name for name in record.written() if column_key(name) in keys]
    # The order of an object's fields is that record's own.
    return tuple(sorted(names) if files.format == "JSON" else names)


def _with_the_chosen(wanted: Sequence[str], chosen: Columns) -> tuple[str, ...]:
    keys = set(map(column_key, wanted))
    more = (key for key in (chosen.text_column, chosen.label_column) if key and key not in keys)
    return *more, *wanted


def _require_usable(table: Table, present: set[str], user: str | None, source: str) -> None:
    for name in table.names:
        if column_key(name) not in present:
            raise InputError(f"{source}: there is no column {quoted(name)}. Correct --columns.")
        if user and column_key(name) == column_key(user):
            raise InputError(
                f"The column {quoted(name)} names the users, so synthetic rows cannot have it. "
                "Give it only as --user_column."
            )
    if len(table.names) > MAX_COLUMNS:
        raise InputError(
            f"{source} has {len(table.names):,} columns, and synthetic rows can have "
            f"{MAX_COLUMNS}. Name those to keep with --columns."
        )


def _listed(table: Table) -> str:
    return ", ".join(map(quoted, table.names[:30]))
