"""Finds the command, runs it, and turns its errors into one message and an exit status."""

import difflib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from truetune.cli import (
    audit,
    check,
    epsilon,
    evaluate,
    export,
    generate,
    plan,
    predict,
    synthesize,
    train,
)
from truetune.cli.output import remark, show
from truetune.console import detachable_streams
from truetune.distributed.launch import STOPPED
from truetune.errors import InputError, PrivacyError, RankError, Stopped, TrainingError

COMMANDS = {
    "train": train,
    "synthesize": synthesize,
    "plan": plan,
    "check": check,
    "evaluate": evaluate,
    "predict": predict,
    "generate": generate,
    "export": export,
    "audit": audit,
    "epsilon": epsilon,
}

DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the process is ours
        prefer_huge_pages()
        arguments = sys.argv[1:]
    with detachable_streams():
        return status_of(lambda: _dispatch(list(arguments)))


def prefer_huge_pages() -> None:
    """Call it before importing torch. A new tensor then costs one page fault in 2 MiB, not 512."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def status_of(command: Callable[[], int | None]) -> int:
    try:
        return command() or DONE
    except (InputError, PrivacyError, TrainingError) as error:
        remark(" ".join([f"error: {error}", *getattr(error, "__notes__", ())]))
        return BAD_INPUT if isinstance(error, InputError | PrivacyError) else FAILED
    except RankError as error:
        return BAD_INPUT if isinstance(error.__cause__, InputError | PrivacyError) else FAILED
    except Stopped:
        return STOPPED
    except KeyboardInterrupt:
        remark("Interrupted.")
        return INTERRUPTED


def _dispatch(arguments: list[str]) -> int | None:
    if not arguments:
        raise InputError(f"Give a command.\n\n{_usage()}")
    name, *rest = arguments
    if name in COMMANDS:
        return COMMANDS[name].run(COMMANDS[name].PARSER.parse(rest))
    if name not in ("-h", "--help", "--version"):
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(COMMANDS)}."
        raise InputError(f'"{name}" is not a command. {hint}')
    show(f"truetune {version('truetune')}" if name == "--version" else _usage())
    return DONE


def _usage() -> str:
    lines = [f"  {name:<12}{command.PARSER.description}" for name, command in COMMANDS.items()]
    more = "`truetune COMMAND --help` lists a command's flags."
    return "\n".join(["usage: truetune COMMAND [flags]", "", *lines, "", more])
