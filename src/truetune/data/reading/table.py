"""Finds the columns of a table that is learnt whole, so that synthetic rows can have them too."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from truetune.data.reading.columns import Columns, UnclearColumnsError, choose_columns, usual_label
from truetune.data.reading.records import Record, column_key, quoted
from truetune.data.reading.sources import DataFiles
from truetune.errors import InputError

MAX_COLUMNS = 100
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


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
    found: dict[Table, str] = {}
    present: set[str] = set()
    for record in files.records(flags, []):
        try:
            chosen = choose_columns(flags, record.fields)
        except UnclearColumnsError:
            continue
        present |= record.fields.keys()
        found.setdefault(table := _table(record, flags, chosen, wanted, files), record.place)
        if len(found) > 1:
            first, first_place = next(iter(found.items()))
            raise InputError(
                f"{record.place}: this record has the columns {_listed(table)}, but {first_place} "
                f"has {_listed(first)}. Give all records the same, or name those to keep with "
                "--columns and --text_column."
            )
    for table in found:
        _require_usable(table, present, flags.user_column, files.name)
    return next(iter(found), None)


def require_columns(columns: Columns, held_out: DataFiles) -> None:
    """A short column may be empty, so a missing one would be scored as if every cell were."""
    missing = set(columns.other_columns or ())
    for record in held_out.records(columns, []):
        if not (missing := missing - record.fields.keys()):
            return
    raise InputError(
        f"{held_out.name}: there is no column {quoted(min(missing))}, which the training records "
        "have. Add it."
    )


def _table(
    record: Record, flags: Columns, chosen: Columns, wanted: Sequence[str] | None, files: DataFiles
) -> Table:
    text, is_json = chosen.text_column or "", files.format == "JSON"
    # The order of an object's fields is that record's own.
    written = sorted(record.written()) if is_json else record.written()
    own = {key: name for name in written if (key := column_key(name)) in record.fields}
    if wanted:
        names = {column_key(name): name for name in wanted}
        needed = flags.text_column or flags.target_column or text, flags.label_column
    else:
        names = {k: name for k, name in own.items() if not _PANDAS_INDEX.fullmatch(name)}
        names.pop(chosen.user_column or "", None)
        needed = text, chosen.label_column
    named = {column_key(name): name for name in (flags.prompt_column, *needed) if name}
    added = {
        k: name if is_json else own.get(k, name) for k, name in named.items() if k not in names
    }
    names = added | names
    try:
        label = chosen.label_column or usual_label(list(names), text)
    except UnclearColumnsError as fault:
        raise InputError(f"{files.name}: {fault}") from None
    return Table(tuple(names.values()), names[text], label and names[label])


def _require_usable(table: Table, present: set[str], user: str | None, source: str) -> None:
    for name in table.names:
        if column_key(name) not in present:
            raise InputError(f"{source}: there is no column {quoted(name)}. Correct its flag.")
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
