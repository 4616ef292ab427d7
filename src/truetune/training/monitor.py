"""The progress bar and the log. It changes no weight."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean
from typing import TextIO

from truetune.training.gradients import Tally
from truetune.training.plan import Plan, Step
from truetune.training.terminal import Terminal

Entry = dict[str, float | None]

_ALWAYS_LOGGED = ("step", "epoch", "loss", "learning_rate", "eval_loss", "epsilon")


class Monitor:
    def __init__(self, plan: Plan, log: TextIO, screen: Terminal, start: int) -> None:
        self._plan, self._log, self._screen, self._start = plan, log, screen, start
        self._progress = screen.progress()
        self._bar = self._progress.add_task("training", total=plan.steps, completed=start)
        self._tallies: list[Tally] = []
        self._unlogged = 0  # the first of them that no line has covered
        self._latest: Entry = {}
        self._tokens, self._examples, self._seconds = 0, 0, 0.0
        self.taken = start
        self.entries: list[Entry] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._screen.has_bar:
            self._progress.start()
        try:
            yield
        finally:
            if self._screen.has_bar:
                self._progress.stop()

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - began

    def after_step(self, step: Step, loss: Tally, tokens: int, figures: Entry) -> None:
        self.taken, self._latest = step.number, figures
        self._tokens, self._examples = self._tokens + tokens, self._examples + len(step.records)
        self._tallies.append(loss)
        if self._screen.has_bar:
            status = self._status(loss.mean)
            self._progress.update(self._bar, completed=step.number, description=status)

    @property
    def mean_loss(self) -> float | None:
        return _mean_loss(self._tallies)

    def training_figures(self) -> Entry:
        """Of the steps since this was last asked."""
        tallies, self._unlogged = self._tallies[self._unlogged :], len(self._tallies)
        entry: Entry = {"loss": _mean_loss(tallies), **self._latest}
        if (epsilon := self._epsilon()) is not None:
            whole = sum(tallies, Tally())
            share = whole.clipped / whole.weight if whole.weight else None
            entry |= {"epsilon": epsilon, "clipped_share": share}
        if not self._screen.has_bar:
            self._screen.say(f"step {self.taken}/{self._plan.steps}  {self._status(entry['loss'])}")
        return entry

    @contextmanager
    def counting(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        bar = self._progress.add_task(description, total=total)
        yield lambda done: self._progress.advance(bar, done)
        self._progress.remove_task(bar)

    def show_scores(self, scores: Mapping[str, float]) -> None:
        shown = ", ".join(f"{k.removeprefix('eval_')} {v:.4g}" for k, v in scores.items())
        when = f"after step {self.taken}" if self.taken else "before training"
        self._screen.say(f"Held out, {when}: {shown}")

    def write(self, measured: Mapping[str, float | None]) -> None:
        entry: Entry = dict.fromkeys(_ALWAYS_LOGGED)
        entry |= {"step": self.taken, "epoch": self._plan.epochs_after(self.taken)}
        entry |= {"epsilon": self._epsilon(), **measured}
        self.entries.append(entry)
        # JSON has no infinity and no NaN.
        strict = {k: v if v is not None and math.isfinite(v) else None for k, v in entry.items()}
        print(json.dumps(strict, allow_nan=False), file=self._log, flush=True)

    def _status(self, loss: float | None) -> str:
        each = self._seconds / (self.taken - self._start)
        left = timedelta(seconds=round(each * (self._plan.steps - self.taken)))
        done, unit = (self._tokens, "tokens") if self._tokens else (self._examples, "examples")
        parts = [
            "no loss" if loss is None else f"loss {loss:.3f}",
            f"{done / self._seconds:,.0f} {unit}/s",
            f"{left} left",
        ]
        if (epsilon := self._epsilon()) is not None:
            parts.append(f"epsilon {epsilon:.2f}")
        return "  ".join(parts)

    def _epsilon(self) -> float | None:
        return self._plan.epsilon_after(self.taken)


def _mean_loss(tallies: list[Tally]) -> float | None:
    """Each step counts the same, as in Hugging Face's log."""
    means = [mean for tally in tallies if (mean := tally.mean) is not None]
    return fmean(means) if means else None
