"""`truetune train`."""

import shlex

from truetune.cli.output import quiet_libraries
from truetune.errors import TrainingError
from truetune.settings.parser import Given, Parser
from truetune.settings.train import GROUPS, REFUSED, TrainSettings, without_effect

PARSER = Parser(
    "truetune train",
    "Fine-tune a model on a file of records, with or without differential privacy.",
    GROUPS,
    refused=REFUSED,
)


def run(given: Given) -> None:
    settings = TrainSettings.of(given)
    remarks = [*given.remarks, *without_effect(settings, given)]

    import torch

    try:
        with quiet_libraries():
            _prepare_and_train(settings, remarks)
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "The GPU ran out of memory. Lower --per_device_train_batch_size or --max_length, "
            "or add --gradient_checkpointing or --use_peft."
        ) from error


def _prepare_and_train(settings: TrainSettings, remarks: list[str]) -> None:
    from truetune.training.loop import train
    from truetune.training.prepare import prepare
    from truetune.training.summary import summary
    from truetune.training.terminal import Terminal

    terminal = Terminal(bar=not settings.output.disable_tqdm)
    for line in remarks:
        terminal.say(line)
    prepared = prepare(settings, terminal.say)
    for line in summary(prepared, settings):
        terminal.say(line)
    outcome = train(prepared, terminal)
    if outcome.statement:
        terminal.say(outcome.statement["guarantee"])
        terminal.say(f"Epsilon does not cover the figures above, nor {prepared.folder / 'run'}.")
    folder = shlex.quote(str(prepared.folder))
    terminal.say(f'Saved. Try it: truetune generate {folder} --prompt "..."')
