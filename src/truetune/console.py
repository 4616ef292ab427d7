"""Text that is safe to print, and standard streams that outlive their readers."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

_MAX_LISTED = 3
# Control codes other than tab and newline, and the marks that reverse the direction of a line.
_INTERPRETED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, encoding: str = "utf-8") -> str:
    """Escapes the characters that a terminal would act on or cannot encode."""
    visible = _INTERPRETED.sub(lambda match: ascii(match[0])[1:-1], text)
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def listed(names: Sequence[object]) -> str:
    """Joins the first few names for a message, and counts the rest."""
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(str, names[:_MAX_LISTED])) + more


class DetachableStream:
    """Writes to `stream` until a write fails, and to the null device from then on.

    A closed pipe, a terminal that hung up or a full disk then costs the text and nothing else.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        with self._detaching_on_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._detaching_on_failure():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _detaching_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error
            # Python flushes the stream's buffer again at exit, and would then exit with 120.
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), self._stream.fileno())


@contextmanager
def detachable_streams() -> Iterator[None]:
    """Lets the block, and the libraries that it calls, outlive the readers of its output."""
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            # Python gives None for a stream that was closed before it started.
            detachable: Any = DetachableStream(stream or stack.enter_context(open(os.devnull, "w")))
            stack.enter_context(redirect(detachable))
            stack.callback(detachable.flush)
        yield
