"""Reads records from one sheet of an Excel workbook."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from truetune.data.reading.columns import Columns
from truetune.data.reading.header import Row
from truetune.data.reading.records import Record, Unusable, column_key, quoted
from truetune.data.reading.tables import sheet_records
from truetune.errors import InputError

MAX_UNZIPPED_BYTES = 1 << 30
MAX_EXPANSION = 100  # of a workbook that unzips to more than _SMALL_BYTES
_SMALL_BYTES = 16 << 20
_MAX_ROWS = 1 << 20  # Excel's own limit
_NO_RESULT = Unusable("a formula with no saved result", "Open the workbook in Excel and save it")


def check_readable(path: Path) -> None:
    if path.suffix.lower() == ".xls":
        raise InputError(f"{path} is an old (.xls) workbook. Save it as .xlsx or CSV.")
    if not find_spec("openpyxl"):
        raise InputError(
            f"To read the workbook {path}, run: pip install openpyxl defusedxml. Or save it as CSV."
        )


def workbook_records(
    path: Path, flags: Columns, sheet: str | None, notes: list[str]
) -> Iterator[Record]:
    check_readable(path)
    try:
        _check_archive(path)
        # openpyxl gives a formula or its result. Without both, a missing result looks empty.
        with (
            path.open("rb") as file,
            closing(_opened(file, results=True)) as results,
            closing(_opened(file, results=False)) as formulas,
        ):
            title = _chosen_sheet(results, path, sheet)
            rows = _rows(results[title], formulas[title])
            yield from sheet_records(rows, f"{path}, sheet {quoted(title)}", flags, notes)
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parsers and openpyxl each have their own
        raise InputError(
            f"{path} cannot be read as a workbook ({quoted(str(error))}). Save it again as .xlsx "
            "without a password, or give it the suffix of its format."
        ) from error


def _check_archive(path: Path) -> None:
    """zipfile gives no more than an entry's declared size, so the sum bounds what is unzipped."""
    with zipfile.ZipFile(path) as archive:
        size, names = sum(entry.file_size for entry in archive.infolist()), archive.namelist()
    if "[Content_Types].xml" not in names:
        raise InputError(f"{path} is a zip archive, not a workbook. Unzip it, or save it as .xlsx.")
    if size > min(MAX_UNZIPPED_BYTES, max(_SMALL_BYTES, MAX_EXPANSION * path.stat().st_size)):
        raise InputError(
            f"{path} unzips to {size:,} bytes, which is over 1 GiB or {MAX_EXPANSION} times its "
            "size. Save the sheet as CSV."
        )


def _opened(file: Any, results: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
        return openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)


def _chosen_sheet(workbook: Any, path: Path, wanted: str | None) -> str:
    sheets = workbook.worksheets
    if wanted is None:
        sheets = [each for each in sheets if each.sheet_state == "visible"]
        sheets = [each for each in sheets if next(_rows(each, each), None)] or sheets[:1]
        matches, cause = sheets, "has several sheets"
    else:
        matches = [each for each in sheets if each.title == wanted]
        matches = matches or [e for e in sheets if column_key(e.title) == column_key(wanted)]
        cause = f"has no sheet {quoted(wanted)}"
    if len(matches) != 1:
        titles = ", ".join(quoted(each.title) for each in sheets)
        raise InputError(f"{path} {cause}. Pass one of {titles} as --sheet_name.")
    return str(matches[0].title)


def _rows(results: Any, formulas: Any) -> Iterator[Row]:
    results.reset_dimensions()  # some programs declare fewer rows than they write
    formulas.reset_dimensions()
    both = zip(results.iter_rows(), formulas.iter_rows(), strict=True)
    follows_gap = False
    for number, (cells, written) in enumerate(islice(both, _MAX_ROWS), 1):
        values = list(map(_value, cells, written))
        texts = [value if isinstance(value, str) else "#" for value in values]
        while texts and not texts[-1].strip():
            texts.pop()
        if texts:
            unusable = {at: each for at, each in enumerate(values) if isinstance(each, Unusable)}
            yield Row(number, texts, follows_gap, unusable)
        follows_gap = not texts
    if next(both, None) is not None:
        raise ValueError("more rows than Excel allows")


def _value(cell: Any, written: Any) -> str | Unusable:
    """Returns the stored value as text. A cell's number format is not applied."""
    value = cell.value
    if value is None:
        return _NO_RESULT if written.data_type == "f" and cell.data_type != "str" else ""
    if cell.data_type == "e":
        return Unusable(f"the error {quoted(str(value))}", "Correct it", str(value))
    if isinstance(value, str):  # a carriage return is stored as _x000D_
        return value.replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel keeps
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value).lower()
