"""Keep sharded ranks in step when their data decides how many passes each one needs.

Every pass gathers weights, so all ranks must take it. Before each, the ranks say what they want
next and all do the most urgent thing: one that wanted something else takes an idle pass.
"""

from collections.abc import Callable
from enum import IntEnum

from truetune.ranks.group import Ranks


class _Wish(IntEnum):
    NOTHING = 0
    REDUCE = 1
    PASS = 2


class Lockstep:
    def __init__(self, ranks: Ranks, idle_pass: Callable[[], None]) -> None:
        self._ranks, self._idle_pass = ranks, idle_pass

    def before_pass(self) -> None:
        self._ranks.most(_Wish.PASS)

    def before_reduce(self) -> None:
        self._agree(_Wish.REDUCE)

    def wait_for_the_others(self, idle_reduce: Callable[[], None] = lambda: None) -> None:
        """Returns once no rank has work left."""
        while self._agree(_Wish.NOTHING) == _Wish.REDUCE:
            idle_reduce()

    def _agree(self, wish: _Wish) -> int:
        while (agreed := self._ranks.most(wish)) == _Wish.PASS:
            self._idle_pass()
        return agreed
