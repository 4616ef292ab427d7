"""Reads a CSV, JSON or JSON Lines file, gzipped or not, into records."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from truetune.data.decoding import read_text
from truetune.data.objects import json_records
from truetune.data.records import Record, column_key
from truetune.data.tables import table_records
from truetune.errors import InputError

__all__ = ["Record", "read_records"]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)
_STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_records(path: str | os.PathLike[str], expected: Collection[str] = ()) -> list[Record]:
    """Every record of the file, in order, or one InputError: no record is silently lost.

    `expected` holds likely column names, which help to tell a header from a title above it.
    """
    path = Path(path)
    text = _without_fence(read_text(path))
    if not text or text.isspace():
        raise InputError(f"{path} is empty. Name a file that holds records.")
    named_json = path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES)
    if named_json or _STARTS_LIKE_JSON.match(text):
        records = json_records(text, str(path))
    else:
        records = table_records(text, str(path), {column_key(name) for name in expected})
    if not records:
        raise InputError(f"{path} has no records. Add some; in a CSV file they go under a header.")
    return records


def _without_fence(text: str) -> str:
    """Data pasted from a chat or a Markdown page comes in a code fence. Line numbers are kept."""
    fenced = _FENCED.fullmatch(text)
    return fenced[1] if fenced else text
