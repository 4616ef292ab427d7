"""Saves a run's state when its hooks ask, and when the process is told to stop."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from truetune.distributed.process_group import Ranks
from truetune.errors import Stopped
from truetune.privacy.ledger import Ledger
from truetune.training.checkpoint import store
from truetune.training.checkpoint.meta import CheckpointMeta
from truetune.training.checkpoint.output_dir import checkpoints_in, discard
from truetune.training.samplers import Step
from truetune.training.terminal import Log


@dataclass
class Checkpointer:
    """Every method that saves or loads is a collective."""

    run_folder: Path
    parts: store.Parts
    meta: CheckpointMeta  # as it would be after the run's last step
    ledger: Callable[[], Ledger | None]  # a collective, which is called before anything is stored
    loss_scale_state: Callable[[], dict[str, float]]
    limit: int | None  # on the number of checkpoints that are kept
    ranks: Ranks
    log: Log
    hooks_state: Callable[[], dict[str, Any]] = dict
    best: Path | None = None  # outlasts the limit
    _saved_after: int | None = field(default=None, init=False)
    _was_told_to_stop: bool = field(default=False, init=False)

    def path_after(self, taken: int) -> Path:
        return self.run_folder / f"checkpoint-{taken}"

    def save(self, taken: int) -> None:
        if self._saved_after == taken:
            return
        scale, hooks, newest = self.loss_scale_state(), self.hooks_state(), self.path_after(taken)
        meta = replace(self.meta, step=taken, loss_scale=scale, supervisor=hooks)
        store.save(newest, self.parts, meta, self.ledger(), self.ranks)
        self._saved_after = taken
        if self.ranks.is_first and self.limit:
            stored = checkpoints_in(self.run_folder)
            spare = [path for path in stored if path not in (newest, self.best)]
            for old in spare[: max(len(stored) - self.limit, 0)]:
                discard(old)
        self.ranks.barrier()

    def load_best(self) -> None:
        """Training is over, so the optimizer's state is left out."""
        assert self.best
        store.load(self.best, {k: part for k, part in self.parts.items() if k != "optimizer"})

    def ask_to_stop(self) -> None:
        self._was_told_to_stop = True

    def stop_if_told(self, step: Step) -> None:
        """Saves and raises Stopped, on every rank, if any one was sent SIGTERM or SIGHUP."""
        if self.ranks.all_reduce_max(self._was_told_to_stop) and step.number < self.meta.step:
            self.save(step.number)
            self.ranks.barrier()  # A launcher may end the others once one has exited.
            self.log(f"Stopped after step {step.number}. To go on, add --resume_from_checkpoint.")
            raise Stopped
