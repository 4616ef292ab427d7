"""Writes the file of predictions, as JSON Lines or CSV."""

import codecs
import csv
import glob
import json
import os
import re
import tempfile
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from truetune.errors import InputError
from truetune.storage import replacing

Row = Mapping[str, Any]  # A large cell may be a function, which is called when its row is written.

_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[=+\-@]")
_NUMBER = re.compile(r" *(-|[+-][.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?%?) *")  # or a dash for none
_FLAG = "--predictions_file"
_SINGULAR = {"references": "reference", "probabilities": "probability"}


def check_destination(path: Path, data: Path, flag: str = _FLAG) -> None:
    """Refuses a path that is part of the data, or that could not be written after the work."""
    target = Path(os.path.realpath(path))
    try:
        if _is_among(target, data):
            raise InputError(
                f"{flag} {path} would write over the data in {data}, or into it. "
                "Choose another path."
            )
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise InputError(f"{flag} {path} is not a writable file. Choose another.")
        # The file is written beside its place first, under a longer name.
        tempfile.NamedTemporaryFile(prefix=f".{target.name}.partial.", dir=target.parent).close()
    except OSError as error:
        raise unwritable(path, error, flag) from None


def write_predictions(path: Path, rows: Sequence[Row]) -> None:
    try:
        with replacing(Path(os.path.realpath(path))) as file:
            if path.suffix.lower() == ".csv":
                _write_csv(file, rows)
            else:
                for row in rows:
                    file.write(f"{json.dumps(row, default=_computed)}\n".encode())
    except OSError as error:
        raise unwritable(path, error) from None


def _is_among(target: Path, data: Path) -> bool:
    """`data` may be a file, a folder or a pattern."""
    sources = [data] if data.exists() else map(Path, glob.glob(str(data), recursive=True))
    places = [place for place in (target, *target.parents) if place.exists()]
    return any(source.exists() and source.samefile(place) for source in sources for place in places)


def unwritable(path: Path, error: OSError, flag: str = _FLAG) -> InputError:
    return InputError(
        f"{flag} {path} cannot be written: {error.strerror}. "
        "Choose a path in a folder that exists and that you may write to."
    )


def sheet_writer(file: BinaryIO, is_for_excel: bool = True, separator: str = ",") -> Any:
    """All text is quoted, so a spreadsheet that expects another separator cannot split it."""
    # Without the byte order mark, Excel takes the file for a legacy encoding.
    table = codecs.getwriter("utf-8-sig" if is_for_excel else "utf-8")(file, "backslashreplace")
    return csv.writer(table, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _write_csv(file: BinaryIO, rows: Sequence[Row]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in _flattened(row)))
    writer = sheet_writer(file)
    writer.writerow(names)
    writer.writerows([inert(row.get(name, "")) for name in names] for row in map(_flattened, rows))


def _flattened(row: Row) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, cell in row.items():
        value = _computed(cell)
        if name in _SINGULAR:
            parts = value.items() if isinstance(value, dict) else enumerate(value, 1)
            cells |= {f"{_SINGULAR[name]}_{key}": part for key, part in parts}
        elif isinstance(value, list | tuple):
            cells[name] = json.dumps(value, ensure_ascii=False)
        else:
            cells[name] = value
    return cells


def _computed(cell: Any) -> Any:
    return cell() if callable(cell) else cell


def inert(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return cell
    return f"'{cell}" if _FORMULA.match(unicodedata.normalize("NFKC", cell)) else cell
