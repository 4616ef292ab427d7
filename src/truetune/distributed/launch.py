"""`--num_processes`: start the ranks on this machine, and end them all when one fails.

torchrun starts the same ranks. Its library is not used, because it kills a rank that takes over 30
seconds to save, heeds SIGHUP under nohup, and leaves the ranks running if the launcher is killed.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from truetune.errors import InputError, TrainingError

STORE_VARIABLE = "TRUETUNE_STORE"
_LIFELINE_VARIABLE = "TRUETUNE_LAUNCHED"
STOPPED = 128 + signal.SIGTERM
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def launched_ranks() -> int | None:
    """Returns how many ranks a launcher started, if this process is one of them."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def must_launch(asked: int | None) -> bool:
    running = launched_ranks()
    if asked and running and asked != running:
        raise InputError(
            f"--num_processes is {asked}, but the launcher started {running}. Leave the flag out."
        )
    return running is None and (asked or 1) > 1


def launch(command: Sequence[str], count: int) -> int:
    """Runs `command` as `count` ranks, and returns the job's exit status."""
    with tempfile.TemporaryDirectory(prefix="truetune-") as folder:
        ranks = [_start(command, rank, count, Path(folder) / "store") for rank in range(count)]

        def pass_on() -> None:
            for process in ranks:  # They save before they stop.
                process.terminate()

        try:
            with on_stop_signals(pass_on):
                return _first_failure(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.communicate()


@contextmanager
def on_stop_signals(handle: Callable[[], None]) -> Iterator[None]:
    """Calls `handle` on SIGTERM, and on SIGHUP unless that is ignored, as under nohup."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    heeded = [signal.SIGTERM] if is_under_nohup else _STOP_SIGNALS
    previous = {number: signal.signal(number, lambda *_: handle()) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _start(command: Sequence[str], rank: int, count: int, store: Path) -> subprocess.Popen[bytes]:
    threads = max(1, (os.cpu_count() or 1) // count)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    values = {"OMP_NUM_THREADS": threads, **os.environ, **place, STORE_VARIABLE: store}
    environment = {name: str(value) for name, value in values.items()} | {_LIFELINE_VARIABLE: "1"}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE)


def _first_failure(ranks: list[subprocess.Popen[bytes]]) -> int:
    while True:
        statuses = [process.poll() for process in ranks]
        for rank, status in enumerate(statuses):
            if status and -status in _STOP_SIGNALS:
                return STOPPED  # Before its first step, a rank has nothing to save.
            if status is not None and status < 0:
                message = f"Rank {rank} was killed by {signal.Signals(-status).name}."
                if -status == signal.SIGKILL:
                    message += " That is how the system ends a process that runs out of memory."
                raise TrainingError(message)
            if status not in (None, 0, STOPPED):
                return status or 1
        if None not in statuses:
            return statuses[0] or 0
        time.sleep(0.05)


def end_with_the_launcher() -> None:
    """The launcher holds our standard input open for as long as it lives."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    if _LIFELINE_VARIABLE in os.environ:
        threading.Thread(target=watch, daemon=True).start()
