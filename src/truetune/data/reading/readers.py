"""Streams a file's records, in the format that its suffix names."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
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

# Python decodes ahead of the line that is read, so bad bytes are marked and reported on their line.
_UNDECODABLE = "\udfff"  # half a character, which no text holds
codecs.register_error("truetune.mark", lambda error: (_UNDECODABLE, error.end))


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Only these, the column flags, a file's name and its header row decide how it is read."""

    sheet: str | None = None
    sample_by: str | None = None
    encoding: str | None = None
    is_private: bool = False  # a private run refuses more files, and reads the others the same


def format_by_name(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_records(
    path: Path, flags: Columns, options: ReadOptions, notes: list[str]
) -> Iterator[Record]:
    """Yields every record in order, or raises InputError. `notes` gains the rows not read."""
    records = _records(path, flags, options, notes)
    if (first := next(records, None)) is None:
        raise InputError(f"{path} has no records. Add some; in a table they go under a header.")
    return chain([first], records)


def _records(
    path: Path, flags: Columns, options: ReadOptions, notes: list[str]
) -> Iterator[Record]:
    named = format_by_name(path)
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
    pieces = _text_pieces(path, options.encoding or "utf-8")
    if named == "JSON":
        return json_records(pieces, str(path), flags.expected)
    lines = _whole_lines(pieces, path)
    if named == "CSV":
        return table_records(lines, str(path), flags, notes, options.is_private)
    return _text_records(lines, path, flags, options.sample_by)


def _text_pieces(path: Path, encoding: str) -> Iterator[str]:
    """Yields lines that end in a line feed, a long one in parts. Undecodable text is an error."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    is_code_page = not codecs.lookup(encoding).name.startswith("utf")
    line = 1

    def not_text(detail: str) -> InputError:
        return InputError(f"{path}, line {line}: this is not {encoding.upper()} text{detail}")

    try:
        with opener(path, "rt", encoding=encoding, errors="truetune.mark") as file:
            while piece := file.readline(MAX_RECORD_CHARACTERS + 1):
                if is_code_page and piece[:3].encode(encoding, "ignore")[:3] == codecs.BOM_UTF8:
                    raise not_text(
                        ", as it starts with UTF-8's byte-order mark. Remove --encoding, and save "
                        "any file that needs it as UTF-8."
                    )
                if _UNDECODABLE in piece:
                    raise UnicodeError
                if "\0" in piece:
                    raise not_text(
                        ", as it holds a zero byte. Remove that, or name the file's encoding with "
                        "--encoding, such as utf-16-le."
                    )
                # Joined files have a byte-order mark each, and DOS tools end a file with Ctrl-Z.
                yield piece.lstrip("\ufeff").removesuffix("\x1a")
                line += piece.endswith("\n")
    except UnicodeError:
        raise not_text(
            ". Name the file's encoding with --encoding, such as cp1252 or utf-16. If it is not "
            "text, give it the suffix of its format, such as .gz, .xlsx or .parquet."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _whole_lines(pieces: Iterator[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(pieces, 1):
        if len(line) >= MAX_RECORD_CHARACTERS and not line.endswith("\n"):
            raise too_long(f"{path}, line {number}")
        if number == 1 and line.startswith("version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, without the data. Run git lfs pull.")
        yield line


def _text_records(
    lines: Iterator[str], path: Path, flags: Columns, sample_by: str | None
) -> Iterator[Record]:
    """Yields a record for each line, each paragraph between empty lines, or the document."""
    is_only_text = flags.kind == "text" or (flags.kind == "table" and not flags.label_column)
    if "text" not in flags.expected or not is_only_text:
        raise InputError(
            f"{path} is plain text by its suffix, and has no columns. Remove the column flags, "
            "or rename it to .csv, .tsv or .jsonl if it is a table or JSON."
        )
    checks_format, sample_by = sample_by is None, sample_by or "line"
    held: list[str] = []
    place, size = "", 0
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
