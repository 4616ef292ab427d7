"""Find the command, run it, and turn its errors into one message and an exit status."""

import difflib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from truetune.cli import check, epsilon, generate, train
from truetune.cli.output import remark, show
from truetune.errors import InputError, PrivacyError, TrainingError

COMMANDS = {"train": train, "check": check, "generate": generate, "epsilon": epsilon}

DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (InputError, PrivacyError, TrainingError) as error:
        remark(f"error: {error}")
        return FAILED if isinstance(error, TrainingError) else BAD_INPUT
    except KeyboardInterrupt:
        remark("Interrupted.")
        return INTERRUPTED
    return DONE


def _dispatch(arguments: list[str]) -> None:
    if not arguments:
        raise InputError(f"Give a command.\n\n{_usage()}")
    name, *rest = arguments
    if name in ("-h", "--help"):
        show(_usage())
    elif name == "--version":
        show(f"truetune {version('truetune')}")
    elif name in COMMANDS:
        COMMANDS[name].run(COMMANDS[name].PARSER.parse(rest))
    else:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(COMMANDS)}."
        raise InputError(f'"{name}" is not a command. {hint}')


def _usage() -> str:
    lines = [f"  {name:<10}{command.PARSER.description}" for name, command in COMMANDS.items()]
    more = "`truetune COMMAND --help` lists a command's flags."
    return "\n".join(["usage: truetune COMMAND [flags]", "", *lines, "", more])
