"""Tries in fp32 whether padding changes an example's loss or gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from truetune.backend.batch import Batch, LossesOf
from truetune.backend.parameters import CollectiveDesyncError
from truetune.data.batching.collate import padded
from truetune.errors import PrivacyError
from truetune.gradients.fused.kernels import FUSED_KERNELS
from truetune.gradients.verification.compare import FULL_PRECISION, difference
from truetune.gradients.verification.dry_run import DryRun
from truetune.gradients.verification.upcasting import in_fp32
from truetune.models.dummy_inputs import DummyInputs
from truetune.models.objectives.task_loss import TaskLosses
from truetune.models.objectives.user_loss import UserLoss
from truetune.tasks.base import INPUTS
from truetune.training.private.sharded import in_step
from truetune.training.run import Run
from truetune.training.setup.engine import memory_limit

_MORE_TOKENS = 3
_USUAL_INPUTS = {*INPUTS, "labels", "position_ids", "start_positions", "end_positions"}


class PaddingProbe:
    """Its answers are True if padding matters, False if not, and None if that could not be told."""

    def __init__(self, run: Run) -> None:
        self._run, self._dummy = run, run.train.dummy_batch().tensors
        self._losses_of = replace(run, losses_of=_in_fp32(run.losses_of)).losses_of_a_unit

    @property
    def has_padding(self) -> bool:
        return bool(self._run.train.source.padding(self._dummy))

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """This is a collective, inside which the ranks may ask different questions."""
        run, plain = self._run, self._losses_of
        with in_step(run.model, plain, run.mesh, self._dummy) as self._losses_of:
            yield
        self._losses_of = plain

    def on_dummy_example(self) -> bool | None:
        """Of the records, only the names and dtypes of their inputs are used."""
        run = self._run
        if run.mesh.shards is not None and not self._dummy.keys() <= _USUAL_INPUTS:
            return None  # the model might reject such values, and an error would end a sharded job
        padding = run.train.source.padding(self._dummy)
        return self.on(DummyInputs.for_model(run.model).short_example(self._dummy, padding))

    def on(self, example: Batch) -> bool | None:
        run = self._run
        padding = run.train.source.padding(example)
        longer = padded(example, padding, lambda length: length + _MORE_TOKENS)
        dry_run = DryRun(run.model, self._losses_of, FUSED_KERNELS, memory_limit(run))
        try:
            with in_fp32(run.train.device):
                alone, _ = dry_run.reference(example)
                within, _ = dry_run.reference(longer)
        except (PrivacyError, CollectiveDesyncError):
            raise
        except Exception:  # the model may well reject this example
            return None
        if alone.counts_as_zero or not alone.is_finite:
            return None
        return not replace(difference([within], [alone]), tolerance=FULL_PRECISION).agrees


def _in_fp32(losses_of: LossesOf) -> TaskLosses | UserLoss:
    losses_of = getattr(losses_of, "task_losses", losses_of)  # An audit wraps the task's losses.
    if isinstance(losses_of, UserLoss):
        return replace(losses_of, computing=replace(losses_of.computing, precision="fp32"))
    assert isinstance(losses_of, TaskLosses)
    return replace(losses_of, precision="fp32", head=None)
