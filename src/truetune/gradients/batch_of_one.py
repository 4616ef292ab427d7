"""Explains the error of a model that takes several examples but not one. It changes no result."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truetune.backend.parameters import CollectiveDesyncError
from truetune.errors import InputError, PrivacyError
from truetune.gradients.fallback_reason import users_line, users_line_in
from truetune.gradients.state.guard import StateGuard


class BatchOfOneError(InputError):
    """The model cannot be run on one example, which is how an example's gradient is defined."""


class SqueezeFinder(TorchFunctionMode):
    """Notes the first line that calls `squeeze()` with no axis and so drops a leading one."""

    line: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_squeeze = func in (torch.squeeze, Tensor.squeeze, Tensor.squeeze_)
        if is_squeeze and len(args) == 1 and not kwargs and 1 in args[0].shape[:2]:
            self.line = self.line or users_line()
        return func(*args, **kwargs or {})


def _described(error: BaseException) -> str:
    line = users_line_in(traceback.walk_tb(error.__traceback__))
    return f"{type(error).__name__}{f' at {line}' if line else ''}: {str(error).rstrip('.')}"


def explain_failure(error: Exception, guard: StateGuard, row: int) -> None:
    """Raise a clearer error than `error`, which the pass on `row` alone gave, if there is one.

    Two copies of the row are tried together. The caller raises in any case.
    """
    if isinstance(error, InputError | PrivacyError | torch.OutOfMemoryError):
        return
    if isinstance(error, CollectiveDesyncError):  # Sharded ranks cannot take another pass.
        cause = error.__cause__
        if cause is None or isinstance(cause, PrivacyError | torch.OutOfMemoryError):
            return
        raise CollectiveDesyncError(
            f"On a batch of one example, the model raised {_described(cause)}. If it takes larger "
            "batches, look for a `.squeeze()` that drops the axis of examples."
        ) from cause
    guard.start_again()
    try:
        guard.run([row, row], keeps_gradients=False)
    except PrivacyError:  # BatchNorm fails on one example too, and is refused for what it learns.
        raise
    except Exception:
        return
    with SqueezeFinder() as finder, suppress(Exception):
        guard.run([row], keeps_gradients=False)
    if finder.line is None:
        remedy = "Make it keep the axis of examples when that has size 1: look for `.squeeze()`."
    else:
        remedy = (
            f"`.squeeze()` at {finder.line} also drops the axis of examples when that has size 1. "
            "Name the axis to drop, as in `.squeeze(-1)`."
        )
    raise BatchOfOneError(
        "The model runs on a batch of several examples but fails on a batch of one, which private "
        f"training needs. It raised {_described(error)}. {remedy}"
    ) from error
