"""The command line. A command imports torch only after its flags have been accepted."""

from truetune.cli.entry import main

__all__ = ["main"]
