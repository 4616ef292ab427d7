"""What `train` and `check` share: from flags to a run that is ready to start."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from truetune.cli.output import quiet_libraries
from truetune.errors import TrainingError
from truetune.settings.parser import Given
from truetune.settings.train import TrainSettings, without_effect

if TYPE_CHECKING:
    from truetune.training.prepare import Run
    from truetune.training.terminal import Terminal


@contextmanager
def prepared_run(given: Given, will_write: bool = True) -> Iterator[tuple["Run", "Terminal"]]:
    settings = TrainSettings.of(given)
    remarks = [*given.remarks, *without_effect(settings, given)]

    import torch

    try:
        with quiet_libraries():
            from truetune.training.prepare import prepare
            from truetune.training.summary import summary
            from truetune.training.terminal import Terminal

            terminal = Terminal(bar=not settings.output.disable_tqdm)
            for line in remarks:
                terminal.say(line)
            prepared = prepare(settings, terminal.say, will_write)
            for line in summary(prepared, settings):
                terminal.say(line)
            yield prepared, terminal
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "The GPU ran out of memory. Lower --per_device_train_batch_size or --max_length, "
            "or add --gradient_checkpointing or --use_peft."
        ) from error
