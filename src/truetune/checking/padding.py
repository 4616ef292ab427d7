"""Whether padding changes an example's loss or gradient, tried in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from truetune.checking.canaries import PlantedLosses
from truetune.data.batches import padded
from truetune.errors import PrivacyError
from truetune.gradients.batch import Batch, LossesOf
from truetune.gradients.comparing import FULL_PRECISION, difference, plain_sample
from truetune.gradients.gathered import OutOfStep
from truetune.gradients.upcasting import in_fp32
from truetune.models.losses import INPUTS, TaskLosses
from truetune.models.made_up import MadeUp
from truetune.models.own_loss import OwnLoss
from truetune.training.run import Run
from truetune.training.sharded import in_step

_MORE_TOKENS = 3
_USUAL_INPUTS = {*INPUTS, "labels", "position_ids", "start_positions", "end_positions"}


class PaddingProbe:
    """Its answers are True if padding matters, False if not, and None if that could not be told."""

    def __init__(self, run: Run) -> None:
        self._run, self._filler = run, run.train.filler().tensors
        self._losses_of = replace(run, losses_of=_in_fp32(run.losses_of)).losses_of_a_unit

    @property
    def has_padding(self) -> bool:
        return bool(self._run.train.source.padding(self._filler))

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """A collective, inside which the ranks may ask different questions."""
        run, plain = self._run, self._losses_of
        with in_step(run.model, plain, run.layout, self._filler) as self._losses_of:
            yield
        self._losses_of = plain

    def on_made_up_example(self) -> bool | None:
        """Of the records, only the names and dtypes of their inputs are used."""
        run = self._run
        if run.layout.shards is not None and not self._filler.keys() <= _USUAL_INPUTS:
            return None  # the model might reject such values, and an error would end a sharded job
        padding = run.train.source.padding(self._filler)
        return self.on(MadeUp.for_model(run.model).short_example(self._filler, padding))

    def on(self, example: Batch) -> bool | None:
        run = self._run
        padding = run.train.source.padding(example)
        longer = padded(example, padding, lambda length: length + _MORE_TOKENS)
        try:
            with in_fp32(run.train.device):
                alone, _ = plain_sample(run.model, self._losses_of, example)
                within, _ = plain_sample(run.model, self._losses_of, longer)
        except (PrivacyError, OutOfStep):
            raise
        except Exception:  # the model may well reject this example
            return None
        if alone.counts_as_zero or not alone.is_finite:
            return None
        return not replace(difference([within], [alone]), tolerance=FULL_PRECISION).agrees


def _in_fp32(losses_of: LossesOf) -> TaskLosses | OwnLoss:
    if isinstance(losses_of, PlantedLosses):
        return _in_fp32(losses_of.losses_of)
    if isinstance(losses_of, OwnLoss):
        return replace(losses_of, computing=replace(losses_of.computing, precision="fp32"))
    assert isinstance(losses_of, TaskLosses)
    return replace(losses_of, precision="fp32", head=None)
