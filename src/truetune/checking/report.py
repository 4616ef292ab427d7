"""Holds what `check` found, in a form that prints well."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, repr=False)
class Report:
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    method: Literal["trace", "loop"] | None = None  # None: the set-up cannot run privately
    reason: str | None = None  # why the reference is used
    examples_mix: bool | None = None  # None: could not be told
    errors: dict[str, float] = field(default_factory=dict)  # relative, against the reference

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        count = len(self.problems)
        lines = ["ok" if self.ok else f"NOT OK: {count} problem{'s' if count > 1 else ''}"]
        if self.method is not None:
            mixing = {True: "yes", False: "no", None: "could not be told"}[self.examples_mix]
            lines.append(f"  method: {self.method}" + (f" ({self.reason})" if self.reason else ""))
            lines.append(f"  one example influences another: {mixing}")
        if self.errors:
            width = max(map(len, self.errors))
            lines.append("  relative error against one example at a time:")
            lines += [f"    {name:<{width}}  {error:.1e}" for name, error in self.errors.items()]
        lines += [f"  note: {note}" for note in self.notes]
        lines += [f"  problem: {problem}" for problem in self.problems]
        return "\n".join(lines)
