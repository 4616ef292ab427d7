"""Keep the user's schedulers still during the extra turns that we add to their loop.

How many turns a step takes depends on the data. If a scheduler counted them, so would the learning
rate, and it would run ahead of the schedule that the user wrote.
"""

import gc
from typing import Any

from torch.optim import Optimizer

_SCHEDULED = ("noise_multiplier", "max_grad_norm")


class ScheduleHold:
    def __init__(self, optimizer: Optimizer, wrapped: Optimizer) -> None:
        self._optimizers = optimizer, wrapped
        self._schedulers: list[dict[str, Any]] | None = None
        self._held: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def look_again(self) -> None:
        self._schedulers = None

    def hold(self) -> None:
        if self._schedulers is None:
            self._schedulers = self._find_schedulers()
        optimizer = self._optimizers[0]
        tables = [*self._schedulers, *optimizer.param_groups]
        self._held = [(table, dict(table)) for table in tables]
        self._held.append((vars(optimizer), {name: vars(optimizer)[name] for name in _SCHEDULED}))

    def put_back(self) -> None:
        for table, values in self._held:
            table.update(values)
        self._held = []

    def _find_schedulers(self) -> list[dict[str, Any]]:
        """A scheduler knows its optimizer, but not the other way round: ask the collector."""
        tables = (
            referrer if isinstance(referrer, dict) else getattr(referrer, "__dict__", {})
            for referrer in gc.get_referrers(*self._optimizers)
        )
        return [table for table in tables if "optimizer" in table and "last_epoch" in table]
