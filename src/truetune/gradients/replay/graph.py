"""Holds a recorded pass as a flat graph, prunes it, and turns it into one Python function."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Value:
    """Names a result. Views share the `base` of the tensor whose storage they lie in."""

    name: str
    base: str


@dataclass
class Node:
    """Stands for one call. `source` names only values and the graph's constants."""

    source: str
    reads: list[Value]
    results: list[Value | None] = field(default_factory=list)
    unpacks: bool = False  # the call returns a sequence
    writes: Sequence[Value] = ()
    has_effects: bool = False


class Graph:
    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self._constants: dict[str, Any] = {}
        self._values = 0

    def value(self, viewed: Value | None = None) -> Value:
        self._values += 1
        name = f"v{self._values}"
        return Value(name, viewed.base if viewed else name)

    def constant(self, value: Any) -> str:
        """Returns a name for it, so that nothing of the model is ever parsed as code."""
        self._constants[name := f"c{id(value)}"] = value
        return name

    def function(self) -> Callable[..., None]:
        """It takes the `inputs`, and frees each value after its last use."""
        lines, later = [], set[Value]()
        for node in reversed(_pruned(self.nodes)):
            results = [each for each in node.results if each is not None]
            if done := [each.name for each in {*node.reads, *results} - later]:
                lines.append(f"del {', '.join(done)}")
            later.update(node.reads)
            lines.append(_statement(node))
        body = "".join(f"    {line}\n" for line in reversed(lines))
        source = f"def replay({', '.join(each.name for each in self.inputs)}):\n{body}"
        code = compile(source, "<recording>", "exec")
        used = code.co_consts[0].co_names
        scope = {name: self._constants[name] for name in used if name in self._constants}
        exec(code, scope)
        return scope.pop("replay")  # In its own globals, it would wait for the garbage collector.


def _pruned(nodes: Iterable[Node]) -> list[Node]:
    """Drops the calls that nothing depends on, such as the logits that only a cache wanted."""
    kept, names, storages = [], set[Value | None](), set[str]()
    for node in reversed(list(nodes)):
        is_read = any(each in names for each in node.results)
        if node.has_effects or is_read or any(each.base in storages for each in node.writes):
            kept.append(node)
            names.update(node.reads)
            storages.update(each.base for each in node.reads)
    return kept[::-1]


def _statement(node: Node) -> str:
    if not any(node.results):
        return node.source
    # A result that has no name is a number, or lies in a tensor that has one.
    targets = ", ".join(each.name if each else "_" for each in node.results)
    cleared = "; del _" if None in node.results else ""
    return f"{targets}{',' * node.unpacks} = {node.source}{cleared}"
