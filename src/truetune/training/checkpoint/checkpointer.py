"""Stores a run's state: when its supervisor asks, and when it is told to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from truetune.errors import Stopped
from truetune.privacy.ledger import Accountant
from truetune.training.checkpoint import store
from truetune.training.optim.loss_scale import LossScale
from truetune.training.optim.weight_averaging import WeightAverage
from truetune.training.run import Run
from truetune.training.samplers import Step
from truetune.training.terminal import Log


class Checkpointer:
    def __init__(
        self,
        run: Run,
        optimizer: Optimizer,
        average: WeightAverage,
        scale: LossScale,
        accountant: Accountant,
        log: Log,
    ) -> None:
        self._run, self._optimizer, self._scale, self._log = run, optimizer, scale, log
        self._average, self._was_told_to_stop = average, False
        self.accountant = accountant
        self._saved_after: int | None = None
        self.best: Path | None = None  # outlasts the limit on checkpoints
        self.hooks_state: Callable[[], dict[str, Any]] = dict

    @contextmanager
    def catching_stop_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = [signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # Under nohup it is ignored, and training goes on.
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, *_: object) -> None:
        self._was_told_to_stop = True

    def stop_if_told(self, step: Step) -> None:
        """A collective. Raises Stopped, on every rank, if any one was sent SIGTERM or SIGHUP."""
        ranks = self._run.mesh.ranks
        if ranks.all_reduce_max(self._was_told_to_stop) and step.number < self._run.sampler.steps:
            self.save(step.number)
            ranks.barrier()  # a launcher may end the others once one has exited
            self._log(f"Stopped after step {step.number}. To go on, add --resume_from_checkpoint.")
            raise Stopped

    def path_after(self, taken: int) -> Path:
        return self._run.run_folder / f"checkpoint-{taken}"

    def save(self, taken: int) -> None:
        """A collective."""
        if self._saved_after == taken:
            return
        run, folder, ranks = self._run, self._run.run_folder, self._run.mesh.ranks
        scale, hooks = self._scale.state(), self.hooks_state()
        meta = replace(run.checkpoint_meta, step=taken, loss_scale=scale, supervisor=hooks)
        ledger = self.accountant.ledger if run.is_private else None
        run.renew_budget_request()
        newest = store.save(folder, run.model, self._optimizer, self._average, meta, ledger, ranks)
        self._saved_after = taken
        if ranks.is_first and (limit := run.intervals.checkpoints_kept):
            stored = store.checkpoints_in(folder)
            spare = [path for path in stored if path not in (newest, self.best)]
            for old in spare[: max(len(stored) - limit, 0)]:
                store.discard(old)
        ranks.barrier()
