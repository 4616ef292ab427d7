"""Results go to standard output and remarks to standard error, as text and nothing else."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from truetune.settings.text import printable


def show(text: str) -> None:
    print(printable(text, sys.stdout.encoding or "utf-8"), flush=True)


def remark(text: str) -> None:
    print(printable(text, sys.stderr.encoding or "utf-8"), file=sys.stderr, flush=True)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hold back load reports and advice on settings that we make for the user, then restore them.

    Bars for downloads stay on where someone is watching.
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
