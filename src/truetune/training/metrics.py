"""The progress bar and the log. It changes no weight."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from truetune.tasks.class_scores import ClassScores
from truetune.training.private.plan import PrivacyPlan
from truetune.training.samplers import BatchSampler, Step
from truetune.training.stats import StepStats
from truetune.training.terminal import Log, Terminal

Entry = dict[str, float | None]

_ALWAYS_LOGGED = ("step", "epoch", "loss", "learning_rate", "eval_loss", "epsilon")


class _LogFile:
    """Appends whole lines. Those that a full disk turns away are tried again with the next."""

    def __init__(self, path: Path, log: Log) -> None:
        self._path, self._log = path, log
        self._waiting, self._has_failed = b"", False

    def append(self, line: str) -> None:
        self._waiting += f"{line}\n".encode()
        whole = None
        try:
            with self._path.open("ab") as file:
                whole = file.tell()
                file.write(self._waiting)
            self._waiting = b""
        except OSError as error:
            if whole is not None:
                with suppress(OSError):
                    os.truncate(self._path, whole)
            if not self._has_failed:
                self._log(
                    f"{self._path} cannot be written: {error.strerror}. Training goes on; make "
                    "room on the disk before it saves."
                )
            self._has_failed = True


class MetricsLogger:
    """The accountant is slow beside a quick step, so only a line of the log ever calls it."""

    def __init__(
        self,
        sampler: BatchSampler,
        path: Path | None,
        terminal: Terminal,
        start: int,
        plan: PrivacyPlan | None = None,
    ) -> None:
        """`path` is None on every rank but the first."""
        self._sampler, self._terminal, self._start = sampler, terminal, start
        self._plan = plan
        self._file = None if path is None else _LogFile(path, terminal.log)
        self._accounted_step: int | None = None
        self._accounted_epsilon: float | None = None
        self._progress = terminal.progress()
        self._bar = self._progress.add_task(
            "training", total=sampler.steps, completed=start, visible=sampler.steps > 0
        )
        self._stats: list[StepStats] = []
        self._unlogged = 0  # the first of them that no line has covered
        self._latest: Entry = {}
        self._by_class: ClassScores = {}
        self._tokens, self._examples, self._seconds = 0, 0, 0.0
        self.taken = start
        self.entries: list[Entry] = []
        self.listeners: list[Callable[[Entry], None]] = []  # Each gets every line of the log.
        self.log = terminal.log

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._terminal.has_bar:
            self._progress.start()
        try:
            yield
        finally:
            if self._terminal.has_bar:
                self._progress.stop()

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - began

    def after_step(self, step: Step, stats: StepStats, tokens: int, figures: Entry) -> None:
        self.taken, self._latest = step.number, figures
        self._tokens, self._examples = self._tokens + tokens, self._examples + len(step.records)
        self._stats.append(stats)
        self._update_bar()

    @property
    def mean_loss(self) -> float | None:
        return _mean_loss(self._stats)

    def training_figures(self) -> Entry:
        """Returns the figures of the steps since this was last asked."""
        recent, self._unlogged = self._stats[self._unlogged :], len(self._stats)
        entry: Entry = {"loss": _mean_loss(recent), **self._latest}
        if (epsilon := self._epsilon()) is not None:
            whole = sum(recent, StepStats())
            share = whole.clipped / whole.weight if whole.weight else None
            entry |= {"epsilon": epsilon, "clipped_share": share}
        if not self._terminal.has_bar:
            self._terminal.log(
                f"step {self.taken}/{self._sampler.steps}  {self._status(entry['loss'])}"
            )
        return entry

    @contextmanager
    def counting(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        bar = self._progress.add_task(description, total=total)
        yield lambda done: self._progress.advance(bar, done)
        self._progress.remove_task(bar)

    @contextmanager
    def reporting(self, description: str) -> Iterator[Callable[[float], None]]:
        """Shows the share of a long job that is done: on a bar, or in a line for each fifth."""
        bar, shown = self._progress.add_task(description, total=1), 0

        def report(share: float) -> None:
            nonlocal shown
            self._progress.update(bar, completed=share)
            if not self._terminal.has_bar and int(5 * share) > shown:
                shown = int(5 * share)
                self._terminal.log(f"{description}: {share:.0%}")

        yield report
        self._progress.remove_task(bar)

    def show_scores(self, scores: Mapping[str, float], when: str | None = None) -> None:
        shown = ", ".join(f"{k.removeprefix('eval_')} {v:.4g}" for k, v in scores.items())
        when = when or (f"after step {self.taken}" if self.taken else "before training")
        self._terminal.log(f"Held out, {when}: {shown}")

    def note_classes(self, scores: ClassScores) -> None:
        """They go in the file's next line. Listeners take only numbers, and do not get them."""
        self._by_class = scores

    def write_with_training_figures(self, scores: Mapping[str, float | None]) -> None:
        """Unlike `training_figures`, this costs nothing on a rank that keeps no log."""
        if self._file is not None:
            self.write({**self.training_figures(), **scores})

    def write(self, measured: Mapping[str, float | None]) -> None:
        if self._file is None:
            return
        entry: Entry = dict.fromkeys(_ALWAYS_LOGGED)
        entry |= {"step": self.taken, "epoch": self._sampler.epochs_after(self.taken)}
        entry |= {"epsilon": self._epsilon(), **measured}
        self.entries.append(entry)
        # JSON has no infinity and no NaN.
        strict = {k: v if v is not None and math.isfinite(v) else None for k, v in entry.items()}
        by_class, self._by_class = {"classes": self._by_class} if self._by_class else {}, {}
        self._file.append(json.dumps({**strict, **by_class}, allow_nan=False))
        for listener in self.listeners:
            listener(entry)

    def _update_bar(self) -> None:
        if self._terminal.has_bar and self._stats:
            status = self._status(self._stats[-1].mean)
            self._progress.update(self._bar, completed=self.taken, description=status)

    def _status(self, loss: float | None) -> str:
        each = self._seconds / (self.taken - self._start)
        left = timedelta(seconds=round(each * (self._sampler.steps - self.taken)))
        done, unit = (self._tokens, "tokens") if self._tokens else (self._examples, "examples")
        parts = [
            "no loss" if loss is None else f"loss {loss:.3f}",
            f"{done / self._seconds:,.0f} {unit}/s",
            f"{left} left",
        ]
        if self._accounted_epsilon is not None:
            when = "" if self._accounted_step == self.taken else f" at step {self._accounted_step}"
            parts.append(f"epsilon {self._accounted_epsilon:.2f}{when}")
        return "  ".join(parts)

    def _epsilon(self) -> float | None:
        if self._plan and self._accounted_step != self.taken:
            self._accounted_epsilon = self._plan.epsilon_after(self.taken)
            self._accounted_step = self.taken
            self._update_bar()
        return self._accounted_epsilon


def _mean_loss(recent: list[StepStats]) -> float | None:
    """Each step counts the same, as in Hugging Face's log."""
    means = [mean for stats in recent if (mean := stats.mean) is not None]
    return fmean(means) if means else None
