"""What the user sees. Text from files, flags and models is shown, never interpreted."""

from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from truetune.console import DetachableStream, printable

Log = Callable[[str], None]


class _DetachableConsole(Console):
    """rich's own console ends the process when its pipe is closed, and the run would be lost."""

    @property  # type: ignore[misc]
    def file(self) -> Any:
        file: Any = super().file
        return DetachableStream(file)


class Terminal:
    """A progress bar on a terminal, and plain lines anywhere else."""

    def __init__(self, console: Console | None = None, bar: bool = True) -> None:
        self._console = console or _DetachableConsole()
        self.has_bar = bar and self._console.is_terminal and not self._console.is_dumb_terminal

    @classmethod
    def silent(cls) -> "Terminal":
        """Every rank but the first gets this one."""
        return cls(Console(quiet=True), bar=False)

    def log(self, text: str) -> None:
        self._console.out(printable(text, self._console.encoding), highlight=False)

    def progress(self) -> Progress:
        """Draws nothing until it is started."""
        return Progress(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=2,
        )
