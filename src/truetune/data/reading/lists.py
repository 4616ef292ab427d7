"""Reads a cell that holds several words or labels, as a list or as text."""

import operator
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from truetune.data.reading.messages import structured
from truetune.data.reading.records import BadRecordError, check_nested, quoted

WORD_SEPARATOR, LABEL_SEPARATOR = re.compile(r"\s+"), re.compile(r"[,;|]")

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?""")
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})\s*+,?+\s*+)*+\]")


def items_of(cell: str | list[Any], column: str, separator: re.Pattern[str]) -> tuple[str, ...]:
    """Text is a list as JSON, pandas or NumPy writes it, or else items between separators."""
    what = f'column "{column}"'
    if isinstance(cell, str):
        if not _LIST.fullmatch(text := cell.strip()):
            if separator is LABEL_SEPARATOR and text.startswith("["):
                raise BadRecordError(f"{what} holds {quoted(text)}, which is no list. Correct it")
            return tuple(item for item in separator.split(text) if item.strip())
        # NumPy writes no commas, and Python would join such strings into one.
        cell = structured(f"[{','.join(_ITEM.findall(text))}]", what)
    check_nested(cell, what)
    if not all(isinstance(item, str | int | float) for item in cell):
        raise BadRecordError(f"{what} holds an item that is no string or number. Correct it")
    return tuple(item if isinstance(item, str) else str(item).lower() for item in cell)


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))
