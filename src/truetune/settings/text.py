"""Make text from users, files and models safe to print."""

import re
from collections.abc import Sequence

_MOST_NAMED = 3
# Control codes but for tab and newline, and the marks that reverse the direction of a line.
_INTERPRETED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, encoding: str = "utf-8") -> str:
    """`text`, with escapes written out for what a terminal would act on or cannot encode."""
    visible = _INTERPRETED.sub(lambda match: ascii(match[0])[1:-1], text)
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(str, names[:_MOST_NAMED])) + more
