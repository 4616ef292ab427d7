"""`--load_best_model_at_end`: release the weights that scored best on the held-out records."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truetune.errors import InputError, TrainingError
from truetune.storage import rename_durably
from truetune.training.checkpoint.checkpointer import Checkpointer
from truetune.training.checkpoint.resume import CheckpointMeta
from truetune.training.run import Run
from truetune.training.terminal import Log

_STATE_KEY, _UNFINISHED = "best_model", ".unfinished-copy"


class BestModel:
    """The best weights are a checkpoint, so they outlast a restart and fit any number of ranks.

    Every method is a collective.
    """

    def __init__(self, run: Run, checkpointer: Checkpointer, log: Log) -> None:
        assert run.held_out
        output = run.settings.output
        self._run, self._checkpointer, self._log = run, checkpointer, log
        self._metric, self._sign = output.best_metric, 1 if output.prefers_greater else -1
        # Two scores can be compared only if they agree in all of this.
        self._criterion = [self._metric, self._sign, run.held_out.source.fingerprint]
        self._best: dict[str, Any] | None = run.mesh.ranks.on_first(self._restored)
        checkpointer.hooks_state = lambda: {_STATE_KEY: self._best}
        checkpointer.best = checkpointer.path_after(self._best["step"]) if self._best else None

    def consider(self, step: int, scores: Mapping[str, float | None]) -> None:
        """Saves a checkpoint even after a worse score.

        Otherwise the step that a crashed run resumes from would depend on later steps, which a
        private run's ledger would not have counted.
        """
        score = self._run.mesh.ranks.broadcast(scores[self._metric])
        best = self._sign * self._best["score"] if self._best else -math.inf
        if score is not None and math.isfinite(score) and self._sign * score > best:
            self._best = {"step": step, "score": score, "criterion": self._criterion}
            self._checkpointer.best = self._checkpointer.path_after(step)
        self._checkpointer.save(step)

    def load(self) -> None:
        if self._best is None or self._checkpointer.best is None:
            self._log(f"No step had a finite {self._metric}, so the last weights are kept.")
            return
        self._checkpointer.load_best()
        step, score = self._best["step"], self._best["score"]
        self._log(f"The best {self._metric} was {score:.4g}, so step {step}'s weights are kept.")

    def _restored(self) -> dict[str, Any] | None:
        start = self._run.start
        if start.checkpoint is None or start.meta is None:
            return None
        best = start.meta.supervisor.get(_STATE_KEY)
        if not isinstance(best, dict) or best.get("criterion") != self._criterion:
            cause = f"The checkpoint has no best {self._metric} on these held-out records"
        elif not _holds(path := start.checkpoint.with_name(f"checkpoint-{best['step']}"), best):
            cause = f"{path}, which was the best, is gone"
        else:
            _copy(path, self._checkpointer.path_after(best["step"]))
            return best
        self._log(f"{cause}, so the best model is chosen among the steps from here on.")
        return None


def _holds(checkpoint: Path, best: dict[str, Any]) -> bool:
    """Another run's checkpoint may have taken its name."""
    try:
        return CheckpointMeta.read(checkpoint).supervisor.get(_STATE_KEY) == best
    except InputError:
        return False


def _copy(checkpoint: Path, to: Path) -> None:
    """A run that resumes into another folder takes its best checkpoint along."""
    if to.exists():
        return
    try:
        shutil.rmtree(staging := to.with_name(_UNFINISHED), ignore_errors=True)
        rename_durably(shutil.copytree(checkpoint, staging), to)
    except OSError as error:
        raise TrainingError(f"{checkpoint} could not be copied to {to}: {error}.") from error
