"""Watches the loop: the progress bar, the log and evaluation. It changes no weight."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TextIO

from truetune.training.cadence import Cadence
from truetune.training.evaluation import HeldOut
from truetune.training.gradients import Tally
from truetune.training.plan import Plan, Step
from truetune.training.terminal import Terminal

Entry = dict[str, float | None]

_ALWAYS_LOGGED = ("step", "epoch", "loss", "learning_rate", "eval_loss", "epsilon")


class Monitor:
    def __init__(
        self,
        plan: Plan,
        cadence: Cadence,
        held_out: HeldOut | None,
        log: TextIO,
        screen: Terminal,
        start: int,
    ) -> None:
        self._plan, self._cadence, self._held_out = plan, cadence, held_out
        self._log, self._screen, self._progress = log, screen, screen.progress()
        self._bar = self._progress.add_task("training", total=plan.steps, completed=start)
        self._start = start
        self._unlogged = Tally()
        self._tokens, self._seconds, self._resumed = 0, 0.0, time.perf_counter()
        self.entries: list[Entry] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._screen.has_bar:
            self._progress.start()
        try:
            if self._held_out and not self._start:
                self._write(0, self._evaluate(self._held_out, 0))
            self._resumed = time.perf_counter()
            yield
        finally:
            if self._screen.has_bar:
                self._progress.stop()

    def after_step(self, step: Step, loss: Tally, learning_rate: float, tokens: int) -> None:
        """The logged loss is the mean since the line before."""
        self._seconds += time.perf_counter() - self._resumed
        self._tokens += tokens
        self._unlogged += loss
        is_last = step.number == self._plan.steps
        held_out = self._held_out if is_last or self._cadence.evaluates.ends_with(step) else None
        is_logged = is_last or held_out or step.number % self._cadence.log_every == 0
        entry: Entry = {"loss": self._unlogged.mean, "learning_rate": learning_rate}
        if self._screen.has_bar:
            status = self._status(step.number, loss.mean)
            self._progress.update(self._bar, completed=step.number, description=status)
        elif is_logged:
            status = self._status(step.number, self._unlogged.mean)
            self._screen.say(f"step {step.number}/{self._plan.steps}  {status}")
        if is_logged:
            self._write(step.number, entry | self._evaluate(held_out, step.number))
            self._unlogged = Tally()
        self._resumed = time.perf_counter()

    def _status(self, taken: int, loss: float | None) -> str:
        each = self._seconds / (taken - self._start)
        left = timedelta(seconds=round(each * (self._plan.steps - taken)))
        parts = [
            "no loss" if loss is None else f"loss {loss:.3f}",
            f"{self._tokens / self._seconds:,.0f} tokens/s",
            f"{left} left",
        ]
        if (epsilon := self._plan.epsilon_after(taken)) is not None:
            parts.append(f"epsilon {epsilon:.2f}")
        return "  ".join(parts)

    def _evaluate(self, held_out: HeldOut | None, taken: int) -> Entry:
        if held_out is None:
            return {}
        with self._counting("evaluating", len(held_out.feed)) as advance:
            scores = held_out.scores(advance)
        shown = ", ".join(f"{k.removeprefix('eval_')} {v:.4g}" for k, v in scores.items())
        when = f"after step {taken}" if taken else "before training"
        self._screen.say(f"Held out, {when}: {shown}")
        return dict(scores)

    @contextmanager
    def _counting(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        bar = self._progress.add_task(description, total=total)
        yield lambda done: self._progress.advance(bar, done)
        self._progress.remove_task(bar)

    def _write(self, taken: int, measured: Entry) -> None:
        entry: Entry = dict.fromkeys(_ALWAYS_LOGGED)
        entry |= {"step": taken, "epoch": self._plan.epochs_after(taken)}
        entry |= {"epsilon": self._plan.epsilon_after(taken), **measured}
        self.entries.append(entry)
        # JSON has no infinity and no NaN.
        strict = {k: v if v is not None and math.isfinite(v) else None for k, v in entry.items()}
        print(json.dumps(strict, allow_nan=False), file=self._log, flush=True)
