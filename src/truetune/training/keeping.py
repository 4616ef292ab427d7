"""When a run stores its state: on schedule, and when it is told to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch.optim import Optimizer

from truetune.errors import Stopped
from truetune.training import checkpoints
from truetune.training.folder import run_folder
from truetune.training.plan import PoissonPlan, Step
from truetune.training.prepare import Run
from truetune.training.records import Say
from truetune.training.scaling import LossScale


class Keeper:
    def __init__(self, run: Run, optimizer: Optimizer, scale: LossScale, say: Say) -> None:
        self._run, self._optimizer, self._scale, self._say = run, optimizer, scale, say
        self._was_told_to_stop = False

    @contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, self._on_sigterm)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    def _on_sigterm(self, *_: object) -> None:
        self._was_told_to_stop = True

    def after_step(self, step: Step) -> None:
        """A collective. Raises Stopped, on every rank, if any one was sent SIGTERM."""
        run = self._run
        is_last = step.number == run.plan.steps
        stops = run.layout.ranks.most(self._was_told_to_stop) and not is_last
        if stops or run.cadence.saves_after(step, is_last):
            self._save(step.number)
        if stops:
            run.layout.ranks.wait()  # a launcher may end the others once one has exited
            self._say(f"Stopped after step {step.number}. To go on, add --resume_from_checkpoint.")
            raise Stopped

    def _save(self, taken: int) -> None:
        run, folder = self._run, run_folder(self._run.folder)
        progress = replace(run.identity, step=taken, loss_scale=self._scale.state())
        ledger = run.plan.ledger_after(taken) if isinstance(run.plan, PoissonPlan) else None
        ranks = run.layout.ranks
        newest = checkpoints.save(folder, run.model, self._optimizer, progress, ledger, ranks)
        if ranks.is_first and (limit := run.cadence.checkpoints_kept):
            others = [path for path in checkpoints.checkpoints_in(folder) if path != newest]
            for old in others[: max(len(others) + 1 - limit, 0)]:
                checkpoints.discard(old)
