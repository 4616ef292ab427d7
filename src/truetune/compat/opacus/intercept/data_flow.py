"""Follows a number that the loop read from a tensor through the source of the loop.

Once `len(x)` or `loss.item()` has returned, torch no longer sees the number. The source shows
whether it is only logged, is given back to torch, or decides what the code does.
"""

import ast
import functools
import linecache
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

# For a shape, the axes that an expression holds. Any other number has the single axis 0.
Axes = tuple[int, ...]

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.Module)
_CLAUSES = ast.excepthandler | ast.match_case | ast.keyword
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_KEEPS_ITS_ARGUMENT = ("append", "extend", "insert", "add", "update", "setdefault")


class Span(NamedTuple):
    start: tuple[int, int]
    end: tuple[int, int]

    def contains(self, other: "Span") -> bool:
        return self.start <= other.start and other.end <= self.end


@dataclass(frozen=True)
class Use:
    """An expression that holds the number."""

    span: Span
    axes: Axes
    node: ast.AST | None = None

    @property
    def is_stored(self) -> bool:
        """Tells if it is an argument of a call such as `append`, which gives nothing back."""
        match self.node and vars(self.node).get("parent"):
            case ast.Call(ast.Attribute(attr=method)):
                return _keeps_its_argument(method)
        return False

    def multiplies(self, other: "Use") -> bool:
        match self.node and vars(self.node).get("parent"):
            case ast.BinOp(op=ast.Mult(), right=right):
                return right is other.node
        return False

    def passed_to(self) -> tuple[Span, int | str] | None:
        """Gives the call that has it as an argument, and its position or keyword there."""
        parent = self.node and vars(self.node).get("parent")
        if isinstance(parent, ast.keyword) and parent.arg:
            return _span_of(vars(parent)["parent"]), parent.arg
        if isinstance(parent, ast.Call) and self.node in parent.args:
            place = parent.args.index(self.node)
            if not any(isinstance(each, ast.Starred) for each in parent.args[:place]):
                return _span_of(parent), place
        return None

    def values_after(self) -> int | None:
        """Counts the positional values after it in a call, as 1 in `zeros((2, count, 8))`."""
        node, count = self.node, 0
        while isinstance(parent := node and vars(node).get("parent"), ast.Tuple | ast.List):
            node, count = parent, count + _values_in(parent.elts[parent.elts.index(node) + 1 :])
        if not (isinstance(parent, ast.Call) and node in parent.args):
            return None
        return count + _values_in(parent.args[parent.args.index(node) + 1 :])


@dataclass(frozen=True)
class Statement:
    """A simple statement, or the head of a compound one."""

    node: ast.AST
    parts: tuple[ast.AST, ...]

    @property
    def span(self) -> Span:
        return _span_of(self.node)

    def contains(self, span: Span) -> bool:
        whole = span == self.span  # `if tensor:` reads at the statement's own span.
        return whole or any(_span_of(part).contains(span) for part in self.parts)

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        return [node for part in self.parts for node in ast.walk(part)]

    @functools.cached_property
    def loads(self) -> list[tuple[str, ast.AST]]:
        names = (node for node in self._nodes if isinstance(node, ast.Name | ast.Attribute))
        return [(ast.unparse(node), node) for node in names if isinstance(node.ctx, ast.Load)]

    @property
    def targets(self) -> list[ast.expr]:
        match self.node:
            case ast.Assign(targets=targets):
                return targets
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                return [target]
            case ast.Expr(ast.Call(ast.Attribute(held, method))) if _keeps_its_argument(method):
                return [held]
            case ast.With(items):
                return [item.optional_vars for item in items if item.optional_vars]
        return []

    @property
    def may_store(self) -> bool:
        """Tells if it does more than set local variables."""
        parts = (node for target in self.targets for node in ast.walk(target))
        sets_a_part = any(isinstance(node, ast.Attribute | ast.Subscript) for node in parts)
        return sets_a_part or isinstance(self.node, ast.Expr)

    @property
    def returns(self) -> bool:
        yields = isinstance(getattr(self.node, "value", None), ast.Yield | ast.YieldFrom)
        return yields or isinstance(self.node, ast.Return | ast.Lambda)

    def only_checks(self, backward: Span | None) -> bool:
        """Tells if it only prints, raises or skips this function's `backward` call."""
        match self.node:
            case ast.If(body=[*_, ast.Raise()], orelse=[]) | ast.Assert() | ast.Raise():
                return True
            case ast.If(body=[*_, ast.Continue() | ast.Break()], orelse=[]) if backward:
                loop = self.node
                while not isinstance(loop, ast.For | ast.AsyncFor | ast.While):
                    loop = vars(loop)["parent"]
                return _span_of(loop).contains(backward)
            case ast.If(body=[ast.Expr(ast.Call(ast.Name("print")))], orelse=[]):
                return True
        return False

    def branches_on(self, use: Use) -> bool:
        if isinstance(self.node, ast.If | ast.While | ast.For | ast.Match):
            return True
        return not use.is_stored and any(_span_of(each).contains(use.span) for each in self._tests)

    @functools.cached_property
    def _tests(self) -> list[ast.AST]:
        found: list[ast.AST] = []
        for node in self._nodes:
            if isinstance(node, ast.IfExp):
                found.append(node.test)
            elif isinstance(node, ast.BoolOp | ast.NamedExpr):
                found.append(node)
            elif isinstance(node, ast.comprehension):
                found += [node.iter, *node.ifs]
        return found

    def indexes_with(self, use: Use) -> bool:
        indices = (node.slice for node in self._nodes if isinstance(node, ast.Subscript))
        return any(_span_of(index).contains(use.span) for index in indices)

    @functools.cached_property
    def results(self) -> set[str]:
        """The variables that it may set, return or backpropagate from, in any of its branches."""
        chosen: list[ast.AST] = []
        # An `if` around the only backward() skips the batch, which has a refusal of its own.
        may_skip = isinstance(self.node, ast.If) and not self.node.orelse
        for node in ast.walk(self.node):
            match node:
                case ast.Name(ctx=ast.Store()):
                    chosen.append(node)
                case ast.Return(value) if value:
                    chosen += _operands_of(value)
                case ast.Call(ast.Attribute(loss, "backward"), args) if not may_skip:
                    chosen += [each for part in (loss, *args) for each in _operands_of(part)]
        return {node.id for node in chosen if isinstance(node, ast.Name)}

    @property
    def objects_given(self) -> set[str]:
        """The receiver and arguments of a call that is made for its effect, and may change them."""
        match self.node:
            case ast.Expr(ast.Call(func, args, keywords)):
                given = [getattr(func, "value", None), *args, *(each.value for each in keywords)]
                return {ast.unparse(e) for e in given if isinstance(e, ast.Name | ast.Attribute)}
        return set()

    def assigns(self, name: str) -> bool:
        return any(each == name for each, _ in self.assigned(Use(self.span, ())))

    def writes_at(self, span: Span) -> bool:
        return any(_span_of(target) == span for target in self.targets)

    def use_at(self, span: Span, axes: Axes) -> Use:
        reads = (node for node in self._nodes if isinstance(node, ast.Attribute | ast.Call))
        node = next((node for node in reads if _span_of(node).end == span.end), None)
        return Use(span, axes) if node is None else self.use_of(node, axes)

    def use_of(self, node: ast.AST, axes: Axes) -> Use:
        """`x.shape[0]` holds only one axis of the shape."""
        parent = vars(node).get("parent")
        if isinstance(parent, ast.Subscript) and parent.value is node and len(axes) > 1:
            try:
                picked = axes[_literal_index(parent.slice)]
                return Use(_span_of(parent), picked if type(picked) is tuple else (picked,), parent)
            except (ValueError, IndexError, TypeError):
                pass
        return Use(_span_of(node), axes, node)

    def assigned(self, use: Use) -> Iterator[tuple[str, Axes]]:
        """Yields the variables that may now hold the number."""
        for target in self.targets:
            names = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
            is_unpacked = getattr(self.node, "value", None) is use.node
            is_unpacked &= len(names) == len(use.axes)
            for place, name in enumerate(names):
                while isinstance(name, ast.Subscript | ast.Starred):
                    name = name.value
                axes = use.axes[place : place + 1] if is_unpacked else use.axes
                yield ast.unparse(name).removesuffix(".data"), axes


def is_comprehension(frame: FrameType) -> bool:
    """Its code is part of a statement of its caller."""
    return frame.f_code.co_name in _COMPREHENSIONS


def span_at(code: CodeType, instruction: int) -> Span:
    line, end_line, column, end_column = _positions(code)[instruction // 2]
    return Span((line or 0, column or 0), (end_line or 0, end_column or 0))


def statements_from(code: CodeType, span: Span, later: Collection[Span]) -> list[Statement]:
    """Gives the statement that holds `span` and those after it, or none if there is no source.

    If one of the `later` calls stands before it, a loop went round, and its statements follow too.
    """
    found = statements_around(code, span)
    first = next((place for place, each in enumerate(found) if each.contains(span)), len(found))
    if not found or not (earlier := [each for each in later if each.end <= span.start]):
        return found[first:]
    both = Span(min(earlier).start, span.end)
    loops = [
        place
        for place, each in enumerate(found)
        if isinstance(each.node, ast.For | ast.While) and _span_of(each.node).contains(both)
    ]
    return found[first:] + (found[loops[-1] :] if loops else [])


def statements_around(code: CodeType, span: Span) -> list[Statement]:
    """Gives all of the function that holds `span`, or nothing if there is no source."""
    return _statements_around("".join(linecache.getlines(code.co_filename)), span)


def parameter_of(frame: FrameType, argument: int | str) -> str | None:
    """Names the parameter that got this argument, unless that is `*args` or `**kwargs`."""
    code = frame.f_code
    if isinstance(argument, str):
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return argument if argument in names else None
    names = code.co_varnames[: code.co_argcount]
    return next(iter(names[argument + (names[:1] in (("self",), ("cls",))) :]), None)


def value_of(name: str, frame: FrameType) -> Any:
    root, *path = name.split(".")
    value = frame.f_locals.get(root, frame.f_globals.get(root))
    return functools.reduce(lambda each, part: getattr(each, part, None), path, value)


def shares_variable(name: str, owner: FrameType, other: FrameType) -> bool:
    """Tells if `other` sees this variable of `owner`: in a closure, as a global or on `self`."""
    code, (root, dot, _) = other.f_code, name.partition(".")
    if dot and root in other.f_locals:
        return other.f_locals[root] is owner.f_locals.get(root)
    if root in code.co_freevars:
        return root in owner.f_code.co_cellvars
    is_global = owner.f_code.co_name == "<module>" and owner.f_globals is other.f_globals
    return is_global and root in code.co_names and root not in code.co_varnames


@functools.lru_cache(maxsize=1024)
def _statements_around(source: str, span: Span) -> list[Statement]:
    scope: ast.AST = _parsed(source)
    for node in ast.walk(scope):  # Inner scopes come later.
        if isinstance(node, _SCOPES[:-1]) and _span_of(node).contains(span):
            scope = node
    is_lambda = isinstance(scope, ast.Lambda)
    found = [Statement(scope, (vars(scope)["body"],))] if is_lambda else list(_statements(scope))
    return found if any(each.contains(span) for each in found) else []


def _statements(parent: ast.AST) -> Iterator[Statement]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, (ast.expr, *_SCOPES)):
            continue
        children = list(ast.iter_child_nodes(node))
        if any(isinstance(child, ast.stmt | ast.match_case) for child in children):
            heads = [getattr(child, "context_expr", child) for child in children]
            if isinstance(node, ast.stmt):
                yield Statement(node, tuple(head for head in heads if isinstance(head, ast.expr)))
            yield from _statements(node)
        elif isinstance(node, ast.stmt):
            yield Statement(node, (node,))


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file was edited after it was imported.
        return ast.Module([], [])
    for parent in ast.walk(tree):
        for child in ast.iter_child_nodes(parent):
            if isinstance(child, ast.expr | ast.stmt | _CLAUSES):
                vars(child)["parent"] = parent
    return tree


@functools.lru_cache(maxsize=1024)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


def _span_of(node: Any) -> Span:
    return Span((node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset))


def _keeps_its_argument(method: str) -> bool:
    is_in_place = method.endswith("_") and not method.endswith("__")
    return is_in_place or method in _KEEPS_ITS_ARGUMENT


def _operands_of(node: ast.AST) -> Iterator[ast.AST]:
    """Leaves out the tensor of `loss.item()` or `loss.detach()`, which passes no gradient on."""
    if not (isinstance(node, ast.Attribute) and node.attr in ("item", "detach", "data")):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _operands_of(child)


def _values_in(nodes: Sequence[ast.AST]) -> int:
    return sum(_values_in(n.elts) if isinstance(n, ast.Tuple | ast.List) else 1 for n in nodes)


def _literal_index(index: ast.expr) -> Any:
    if isinstance(index, ast.Slice):
        parts = (index.lower, index.upper, index.step)
        return slice(*(part and ast.literal_eval(part) for part in parts))
    return ast.literal_eval(index)
