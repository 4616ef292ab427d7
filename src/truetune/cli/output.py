"""Results go to standard output and remarks to standard error, as text and nothing else."""

import errno
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from truetune.console import DetachableStream, printable
from truetune.errors import TrainingError

_READER_LEFT = (errno.EPIPE, errno.ECONNRESET, errno.EIO)  # A terminal that hung up gives EIO.


def show(text: str) -> None:
    """Prints a result. A reader may leave early, as `head` does; any other loss is a failure."""
    print(printable(text, sys.stdout.encoding or "utf-8"), flush=True)
    if (failure := _output_failure()) and failure.errno not in _READER_LEFT:
        raise TrainingError(f"Standard output cannot be written: {failure.strerror}.")


def output_is_read() -> bool:
    return _output_failure() is None


def _output_failure() -> OSError | None:
    return sys.stdout.failure if isinstance(sys.stdout, DetachableStream) else None


def remark(text: str) -> None:
    print(printable(text, sys.stderr.encoding or "utf-8"), file=sys.stderr, flush=True)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silences transformers' load reports, and advice on settings that we make for the user.

    Progress bars for downloads stay on if standard error is a terminal.
    """
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    hides_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity_error()
    if hides_bars:
        logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*fan_in_fan_out")  # peft sets it itself
            yield
    finally:
        logging.set_verbosity(verbosity)
        if hides_bars:
            logging.enable_progress_bar()
