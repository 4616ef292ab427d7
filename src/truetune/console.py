"""Standard streams whose reader may go away while work goes on."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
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
