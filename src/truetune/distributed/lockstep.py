"""Keeps sharded ranks in step when their data decides how many passes each one needs.

Every pass gathers weights, so all ranks must take it. Before each, the ranks say what they want
next and all do the most urgent thing: one that wanted something else takes a dummy pass.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum

from truetune.distributed.process_group import Ranks


class _NextCollective(IntEnum):
    NOTHING = 0
    REDUCE = 1
    REDUCING_PASS = 2
    PASS = 3


class Lockstep:
    def __init__(
        self,
        ranks: Ranks,
        dummy_pass: Callable[[], None],
        reducing: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """Within `reducing`, a pass adds up gradients over the ranks as it goes."""
        self._ranks, self._dummy_pass, self._reducing = ranks, dummy_pass, reducing
        self._has_agreed = False

    def before_pass(self) -> None:
        if not self._has_agreed:
            self._ranks.all_reduce_max(_NextCollective.PASS)

    @contextmanager
    def reducing_pass(self) -> Iterator[None]:
        self._agree(_NextCollective.REDUCING_PASS)
        self._has_agreed = True
        with self._reducing():
            yield
        self._has_agreed = False

    def before_reduce(self) -> None:
        self._agree(_NextCollective.REDUCE)

    def wait_for_the_others(self, idle_reduce: Callable[[], None] = lambda: None) -> None:
        """Returns once no rank has work left."""
        while self._agree(_NextCollective.NOTHING) == _NextCollective.REDUCE:
            idle_reduce()

    def _agree(self, wanted: _NextCollective) -> int:
        while (agreed := self._ranks.all_reduce_max(wanted)) > max(wanted, _NextCollective.REDUCE):
            with self._reducing() if agreed == _NextCollective.REDUCING_PASS else nullcontext():
                self._dummy_pass()
        return agreed
