"""Names the torch that the engine was tested on, and warns a user of another one."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

TESTED_TORCH = ("2.11", "2.12", "2.13", "2.14")


def torch_is_tested() -> bool:
    """Any build of a tested release counts. A nightly does not, as its operators may differ."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", torch.__version__)
    return release is not None and release[1] in TESTED_TORCH


def warn_if_torch_is_untested() -> None:
    if not torch_is_tested():
        _warn_once(torch.__version__)


@cache
def _warn_once(version: str) -> None:
    warnings.warn(
        f"truetune was tested on torch {TESTED_TORCH[0]} to {TESTED_TORCH[-1]}, and this is torch "
        f"{version}. It will "
        "compare its gradients with those of single examples much more often, which is slower. "
        f'For a model that you will release, install "torch=={TESTED_TORCH[-1]}.*".',
        stacklevel=1,
    )


@contextmanager
def private_torch_apis() -> Iterator[None]:
    """Gives a clear error if a private API that is used in here is gone."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"torch {torch.__version__} lacks a private API that truetune needs: {error}. "
            f'Install "torch=={TESTED_TORCH[-1]}.*", or a newer truetune.'
        ) from error
