"""Standard streams whose reader may go away while work goes on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO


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
