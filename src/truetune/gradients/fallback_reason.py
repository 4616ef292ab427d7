"""Says why the trace gave up, and where in the user's code."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType

from truetune.backend.parameters import describe
from truetune.backend.torch_private import running_backward_node

_PLUMBING = (
    "torch.",
    "truetune.auditing",
    "truetune.backend",
    "truetune.gradients",
    "truetune.compat",
    "truetune.checking",
    "contextlib",
)
_RECORDED_FRAME = re.compile(r'File "(.+)", line (\d+)')


@dataclass(frozen=True)
class FallbackReason:
    problem: str
    operator: str | None = None
    module: str | None = None
    source: str | None = None
    recurs: bool = True  # False: this batch's values caused it, so the next is traced again

    def __str__(self) -> str:
        what = f"{self.operator} {self.problem}" if self.operator else self.problem
        where = ", ".join(part for part in (self.module, self.source) if part)
        return f"{where}: {what}" if where else what


def caller() -> tuple[str, str]:
    """Names the module and function of the nearest code that is not torch's or the engine's."""
    frame = _users_frame()
    return (frame.f_globals.get("__name__", ""), frame.f_code.co_name) if frame else ("", "")


def is_called_from(package: str) -> bool:
    """Tells whether `package` lies between here and the nearest code that is not torch's."""
    for frame in _frames():
        name = f"{frame.f_globals.get('__name__')}."
        if name.startswith(package) or not name.startswith(_PLUMBING):
            return name.startswith(package)
    return False


def reason_here(
    problem: str, operator: str | None, names: Mapping[int, str], recurs: bool = True
) -> FallbackReason:
    """Places a problem at the innermost module in `names` and the user's line now running."""
    selves = (
        frame.f_locals.get("self") for frame in _frames() if "self" in frame.f_code.co_varnames
    )
    inside = next((module for module in selves if id(module) in names), None)
    module = None if inside is None else describe(names[id(inside)], inside)
    return FallbackReason(problem, operator, module, _source_line(), recurs)


def users_line() -> str | None:
    """Returns the file and line of the nearest code that is neither torch's nor the engine's."""
    frame = _users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None


def users_line_in(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """Returns the innermost such line of a traceback."""
    lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if _is_users(frame)]
    return lines[-1] if lines else None


def _source_line() -> str | None:
    node = running_backward_node()
    if node is None:
        return users_line()
    # Autograd knows the forward line only in anomaly mode, which `check` turns on.
    for entry in reversed(node.metadata.get("traceback_", ())):
        found = _RECORDED_FRAME.search(entry)
        if found and not re.search(r"[/\\](torch|truetune[/\\](gradients|backend))[/\\]", found[1]):
            return f"the backward pass of {found[1]}:{found[2]}"
    return f"the backward pass ({node.name()})"


def _users_frame() -> FrameType | None:
    return next(filter(_is_users, _frames()), None)


def _is_users(frame: FrameType) -> bool:
    return not f"{frame.f_globals.get('__name__')}.".startswith(_PLUMBING)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
