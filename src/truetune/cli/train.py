"""`truetune train`."""

import shlex
from typing import TYPE_CHECKING

from truetune.cli.preparing import launched, prepared_run
from truetune.errors import InputError
from truetune.ranks.launch import must_launch
from truetune.settings.parser import Given, Parser
from truetune.settings.train import GROUPS, REFUSED

if TYPE_CHECKING:
    from truetune.training.evaluation import Metrics

PARSER = Parser(
    "truetune train",
    "Fine-tune a model on a file of records, with or without differential privacy.",
    GROUPS,
    refused=REFUSED,
)


def run(given: Given, compute_metrics: "Metrics | None" = None) -> int:
    if compute_metrics and must_launch(given.values.get("num_processes")):
        raise InputError("--num_processes would not run this script. Start it with torchrun.")
    if (status := launched(given, PARSER)) is not None:
        return status
    with prepared_run(given, PARSER) as (prepared, terminal):
        from truetune.checking.runs import cleared_for_training
        from truetune.training.loop import train

        outcome = train(cleared_for_training(prepared, terminal.say), terminal, compute_metrics)
    if outcome.statement:
        terminal.say(outcome.statement["guarantee"])
        terminal.say(f"Epsilon does not cover the figures above, nor {prepared.folder / 'run'}.")
    folder = shlex.quote(str(prepared.folder))
    terminal.say(f'Saved. Try it: truetune generate {folder} --prompt "..."')
    return 0
