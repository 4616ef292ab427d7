"""Streams a file's records, in the format that its suffix names."""

import codecs
import gzip
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from truetune.data.reading.columns import USUAL_NAMES, Columns
from truetune.data.reading.header import Row
from truetune.data.reading.json_records import json_records
from truetune.data.reading.records import MAX_RECORD_CHARACTERS, Record, too_long
from truetune.data.reading.tables import table_records
from truetune.data.reading.workbooks import workbook_records
from truetune.errors import InputError

_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "CSV"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), "Excel"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
}
BINARY_FORMATS = ("Excel", "Parquet", "Arrow")
_STARTS_LIKE_JSON = re.compile(r'\s*((\[\s*)?\{\s*"|\[\s*\Z)')


@dataclass(frozen=True)
class ReadOptions:
    """Besides a file's name and its header row, only these decide how it is read."""

    flags: Columns = field(default_factory=Columns)
    sheet: str | None = None
    sample_by: str | None = None
    encoding: str | None = None
    is_private: bool = False  # a private run refuses more files, and reads the others the same


def format_by_name(path: Path) -> str | None:
    return _FORMATS.get(_suffix(path))


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(
    path: str | os.PathLike[str], options: ReadOptions, notes: list[str]
) -> Iterator[Record]:
    """Every record of the file, in order, or one InputError. `notes` gains the rows not read."""
    records = _records(Path(path), options, notes)
    if (first := next(records, None)) is None:
        raise InputError(f"{path} has no records. Add some; in a table they go under a header.")
    return chain([first], records)


def _records(path: Path, options: ReadOptions, notes: list[str]) -> Iterator[Record]:
    named, flags = format_by_name(path), options.flags
    if options.sheet is not None and named != "Excel":
        raise InputError(f"{path} is not an Excel workbook. Remove --sheet_name.")
    if options.sample_by and named not in ("text", None):
        raise InputError(f"{path} is not a plain text file. Remove --sample_by.")
    if named is None and not options.sample_by:
        raise InputError(
            f"{path} has no suffix that names its format. End its name in .csv, .tsv, .json, "
            ".jsonl, .parquet, .arrow or .xlsx, or pass --sample_by if it is plain text."
        )
    if named == "Excel":
        return workbook_records(path, flags, options.sheet, notes)
    if named in BINARY_FORMATS:
        from truetune.data.reading.arrow import file_records

        return file_records(path, is_parquet=named == "Parquet")
    pieces = _text_pieces(path, options.encoding)
    if named == "JSON":
        return json_records(pieces, str(path), flags.expected)
    lines = _whole_lines(pieces, path)
    if named == "CSV":
        return table_records(lines, str(path), flags, notes, is_private=options.is_private)
    return _text_records(lines, path, options)


def _text_pieces(path: Path, encoding: str | None) -> Iterator[str]:
    """Decodes strictly, and yields lines that end in a line feed. A long one comes in parts."""
    encoding = encoding or "utf-8"
    is_code_page = not codecs.lookup(encoding).name.startswith("utf")
    try:
        for number, piece in enumerate(_read_lines(path, encoding, "strict"), 1):
            if is_code_page and piece[:3].encode(encoding, "ignore").startswith(codecs.BOM_UTF8):
                raise InputError(
                    f"{path}, line {number}: this is not {encoding.upper()} text, as it starts "
                    "with UTF-8's byte-order mark. Remove --encoding, and save any file that "
                    "needs it as UTF-8."
                )
            if "\0" in piece:
                raise InputError(
                    f"{path}, line {_first_bad_line(path, encoding)}: this is not "
                    f"{encoding.upper()} text, as it holds a zero byte. Remove that, or name the "
                    "file's encoding with --encoding, such as utf-16-le."
                )
            # Joined files have a byte-order mark each, and old DOS tools end a file with Ctrl-Z.
            yield piece.lstrip("\ufeff").removesuffix("\x1a")
    except UnicodeError:
        raise InputError(
            f"{path}, line {_first_bad_line(path, encoding)}: this is not {encoding.upper()} text. "
            "Name the file's encoding with --encoding, such as cp1252 or utf-16. If it is not "
            "text, give it the suffix of its format, such as .gz, .xlsx or .parquet."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _read_lines(path: Path, encoding: str, errors: str) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=encoding, errors=errors) as file:
        while piece := file.readline(MAX_RECORD_CHARACTERS + 1):
            yield piece


def _first_bad_line(path: Path, encoding: str) -> int:
    """Python decodes ahead of the line that is read, so the place takes a second reading."""
    number = 1
    with suppress(UnicodeError, OSError, EOFError, zlib.error):
        marked, without = (_read_lines(path, encoding, how) for how in ("replace", "ignore"))
        for piece, sound_part in zip(marked, without, strict=False):
            if piece != sound_part or "\0" in piece:
                break
            number += piece.endswith("\n")
    return number


def _whole_lines(pieces: Iterator[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(pieces, 1):
        if len(line) >= MAX_RECORD_CHARACTERS and not line.endswith("\n"):
            raise too_long(f"{path}, line {number}")
        if number == 1 and line.startswith("version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, without the data. Run git lfs pull.")
        yield line


def _text_records(lines: Iterator[str], path: Path, options: ReadOptions) -> Iterator[Record]:
    """A record for each line, for each paragraph between empty lines, or for the document."""
    if "text" not in options.flags.expected or options.flags.kind != "text":
        raise InputError(
            f"{path} is plain text by its suffix, and has no columns. Remove the column flags, "
            "or rename it to .csv, .tsv or .jsonl if it is a table or JSON."
        )
    sample_by = options.sample_by or "line"
    held: list[str] = []
    place, size, checks_format = "", 0, options.sample_by is None
    for number, line in enumerate(lines, 1):
        is_blank = not line.strip()
        if checks_format and not is_blank:
            _refuse_other_format(line, f"{path}, line {number}")
            checks_format = False
        if not held:
            place, size = f"{path}, line {number}", 0
        if not is_blank or (held and sample_by == "document"):
            held.append(line)
            if (size := size + len(line)) > MAX_RECORD_CHARACTERS + 1:
                raise too_long(place)
        if held and (sample_by == "line" or (sample_by == "paragraph" and is_blank)):
            yield Record({"text": "".join(held).rstrip("\n")}, place)
            held = []
    if held:
        yield Record({"text": "".join(held).rstrip("\n")}, place)


def _refuse_other_format(first_line: str, place: str) -> None:
    """Excel saves "Unicode Text" as .txt, and such a table would be learnt as prose."""
    names = Row(1, re.split("[,;\t]", first_line)).count_named(USUAL_NAMES)
    if names > 1 or (names and "\t" in first_line) or _STARTS_LIKE_JSON.match(first_line):
        raise InputError(
            f"{place}: this looks like a table's header or JSON, but the suffix means plain text. "
            "Rename the file to .csv, .tsv or .jsonl, or pass --sample_by line."
        )
