"""Finds the arrays that a failing Python check looked at.

Labels cannot follow a value into Python, and NumPy reads a CPU array without calling JAX. So
this reads the source of the frames that raised. It starts from the conditions that led to the
`raise`, and goes back through the statements and arguments that gave their variables a value, until
it meets arrays of the tape. Whatever else Python read or computed on the way plays no part.
"""

import ast
import dataclasses
import inspect
import itertools
import linecache
from collections.abc import Iterator, Sequence
from types import CodeType, TracebackType
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from .. import _host
from .._program import is_ref
from .labels import is_float
from .python import is_deliberate, traceback_entries
from .tape import Event, Tape, is_machinery

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_EXITS = (ast.Return, ast.Continue, ast.Break)
_UPDATES = (ast.Assign, ast.AugAssign, ast.Expr)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# These have frames of their own, but are part of the function that they are written in.
_INLINE = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}
# These tell nothing of an array's elements.
_ABOUT_TYPES = {"shape", "ndim", "size", "dtype", "len", "isinstance", "hasattr", "type"}
# These use every element of their first argument.
_OF_THE_WHOLE = set(
    """abs all any append array asarray bool count_nonzero device_get enumerate flatten float int
    isfinite isinf isnan item items leaves list logical_not max mean min norm ravel sum tolist tuple
    values""".split()  # noqa: SIM905
)
_UNKNOWN = object()
Position = tuple[int, int]


@dataclasses.dataclass
class Checked:
    """What a check looked at.

    Attributes:
        tested: Groups of variables. The check depends on one of each group, but which is not known.
        suspects: All the arrays that it was given. It may have looked at only some elements.
        picks: Whether its code may pass over some elements of what Python has read.
    """

    tested: list[list[Var]] = dataclasses.field(default_factory=list)
    suspects: list[Var] = dataclasses.field(default_factory=list)
    picks: bool = False

    def add(self, variables: Sequence[Any]) -> None:
        flags = [var for var in variables if not is_float(var.aval)]
        if flags or (variables and all(var.aval.size == 1 for var in variables)):
            self.tested.append(flags or list(variables))
        self.suspects += variables


def failed_check(error: BaseException, tape: Tape) -> Checked | None:
    """What the check that raised looked at, or None if its source cannot be found."""
    entries = traceback_entries(error)
    if is_machinery(entries[-1].tb_frame.f_code.co_filename):  # As `checkify`'s `throw` is.
        return None
    # If `f` caught another error and raised this one, the first one's check counts too.
    caught, frames = error.__context__, [entry.tb_frame for entry in entries]
    is_own = caught and caught.__traceback__ and caught.__traceback__.tb_frame in frames
    inner = failed_check(caught, tape) if caught and is_own and is_deliberate(caught) else None
    check, callee = inner or Checked(), None
    for entry in reversed(entries):
        if is_machinery(entry.tb_frame.f_code.co_filename):
            continue
        if (function := _function_of(entry)) is None:
            return check if check.suspects else None
        frame = _RaisingFrame(entry, function, tape, check, callee)
        if callee and callee.parameters:
            for argument in frame.arguments_for(callee):
                frame.follow(argument, _start(argument))
        if not (callee and callee.is_guarded):
            body = [] if isinstance(function, ast.Lambda) else function.body
            for statement, condition in _conditions(body, entry.tb_lineno):
                frame.is_guarded = True
                frame.follow(condition, _start(statement))
        if frame.is_guarded and not frame.parameters:
            break
        callee = frame
    return check


def _function_of(entry: TracebackType) -> Any:
    """The syntax tree of a frame's function, if its source can be found."""
    code = entry.tb_frame.f_code
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, entry.tb_frame.f_globals)))
    except SyntaxError:  # The file has changed.
        return None
    functions = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS))
    named = (f for f in functions if getattr(f, "name", "<lambda>") == code.co_name)
    around = [f for f in named if _holds(f, entry.tb_lineno)]
    return around[-1] if around else None


def _holds(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def _start(node: Any) -> Position:
    return node.lineno, node.col_offset


def _end(node: Any) -> Position:
    return node.end_lineno, node.end_col_offset


def _blocks(statement: Any) -> Iterator[list[Any]]:
    for owner in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield from (getattr(owner, name, []) for name in ("body", "orelse", "finalbody"))


def _conditions(block: Sequence[Any], line: int) -> list[tuple[Any, Any]]:
    """The tests around a line, each with its statement, or else the last early exit before it."""
    for i, statement in enumerate(block):
        if not _holds(statement, line):
            continue
        found = [pair for inner in _blocks(statement) for pair in _conditions(inner, line)]
        is_inside = any(_holds(other, line) for inner in _blocks(statement) for other in inner)
        if isinstance(statement, ast.Assert) or (is_inside and hasattr(statement, "test")):
            found.append((statement, statement.test))
        if found:
            return found
        has_ended = any(_holds(other, line) for other in getattr(statement, "orelse", ()))
        earlier: Iterator[Any] = (
            node for other in block[: i + has_ended] for node in ast.walk(other)
        )
        exits = [node for node in earlier if _may_exit(node) and not _holds(node, line)]
        return [(node, node.test) for node in sorted(exits, key=_start)[-1:]]
    return []


def _may_exit(node: Any) -> bool:
    return isinstance(node, ast.If) and any(isinstance(x, _EXITS) for x in node.body + node.orelse)


def _called(node: Any) -> str:
    """The name of the function or method, if the node is a call."""
    return getattr(node.func, "id", getattr(node.func, "attr", "")) if hasattr(node, "func") else ""


def _is_of_the_whole(call: ast.Call) -> bool:
    has_mask = any(keyword.arg == "where" for keyword in call.keywords)
    has_index = _called(call) == "item" and call.args
    return _called(call) in _OF_THE_WHOLE and not (has_mask or has_index)


def _names(node: Any) -> set[str]:
    return {own.id for own in ast.walk(node) if isinstance(own, ast.Name)}


def _stops(function: Any, index: Any) -> Iterator[Any]:
    """The `n` of each loop over `range(n)` whose variable is this index. None for another loop."""
    for loop in ast.walk(function) if isinstance(index, ast.Name) else ():
        if isinstance(loop, ast.For | ast.comprehension) and index.id in _names(loop.target):
            arguments = getattr(loop.iter, "args", [])
            yield arguments[0] if _called(loop.iter) == "range" and len(arguments) == 1 else None


def _splits(statement: Any) -> bool:
    """Whether it gives the parts of one value to several names, or overwrites a part."""
    targets = getattr(statement, "targets", [])
    is_written_out = isinstance(getattr(statement, "value", None), ast.Tuple)
    parts = (ast.Subscript, *(() if is_written_out else (ast.Tuple, ast.List)))
    return any(isinstance(target, parts) and _key(target) is None for target in targets)


def _references(node: Any) -> Iterator[Any]:
    """The variables, and their attributes and items, whose values an expression depends on."""
    is_identity = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot)
    if is_identity or getattr(node, "attr", _called(node)) in _ABOUT_TYPES:
        return
    if _root(node) and not isinstance(node.ctx, ast.Store):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _references(child)


def _root(node: Any) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _sources(function: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """The expressions that may have given a variable its value, each with its statement."""
    for node in ast.walk(function):
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        value = getattr(node, "value", getattr(node, "iter", None))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):  # As in `a.append(b)`.
            targets = [getattr(node.value.func, "value", None)]
        parts = (part for x in targets for part in getattr(x, "elts", [x]))
        if name in map(_root, parts) and value is not None:
            yield node if isinstance(node, ast.stmt) else value, value
        elif isinstance(node, ast.If):  # As in `if b: a = True`.
            own = (x for x in node.body + node.orelse if isinstance(x, _UPDATES))
            if any(any(_sources(x, name)) for x in own):
                yield node, node.test


def _key(node: Any) -> str | None:
    """The key of `name["key"]`."""
    is_item = isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)
    key = node.slice.value if is_item and isinstance(node.slice, ast.Constant) else None
    return key if isinstance(key, str) else None


def _for_key(statement: Any, source: Any, key: str | None) -> Any:
    """The part of a dict's source that gives the item with this key, or None if none does."""
    if key is None:
        return source
    targets = getattr(statement, "targets", [getattr(statement, "target", None)])
    if len(targets) == 1 and (written := _key(targets[0])) is not None:
        return source if written == key else None
    if isinstance(source, ast.Dict) and all(isinstance(k, ast.Constant) for k in source.keys):
        pairs = zip(source.keys, source.values, strict=True)
        return {getattr(k, "value", None): part for k, part in pairs}.get(key)
    if isinstance(source, ast.Call) and getattr(source.func, "id", "") == "dict":
        return next((k.value for k in source.keywords if k.arg == key), source)
    return source


def _accumulates(statement: Any) -> bool:
    """Whether earlier runs of it count too, as those of `if b: a.append(i)` do."""
    if isinstance(statement, ast.If):
        return True
    kinds = (ast.AugAssign, ast.Expr, *_COMPREHENSIONS)
    return any(isinstance(node, kinds) for node in ast.walk(statement))


def _position(code: CodeType, offset: int) -> tuple[Position, Position]:
    line, last, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    return (line or 0, column or 0), (last or 0, end or 0)


class _RaisingFrame:
    """One frame of the traceback.

    Attributes:
        parameters: The function's parameters that the check depends on, and that hold no array of
            the tape. The search goes on in the caller's arguments.
        is_guarded: Whether a condition here, or in a frame that this one called, led to the error.
    """

    def __init__(
        self,
        entry: TracebackType,
        function: Any,
        tape: Tape,
        check: Checked,
        callee: "_RaisingFrame | None",
    ) -> None:
        self._entry, self._function, self._tape, self._check = entry, function, tape, check
        self.code = entry.tb_frame.f_code
        self.parameters: set[str] = set()
        self.is_guarded: bool = bool(callee and callee.is_guarded)
        self._followed: set[tuple[str, str | None]] = set()
        self._events = []  # Each with the offset of the instruction that caused it, and its depth.
        for event in tape.events:
            codes, offsets = event.stack
            depth = next((i for i, code in enumerate(codes) if code is self.code), None)
            if depth is not None and not (callee and offsets[depth] == entry.tb_lasti):
                calls = sum(code.co_name not in _INLINE for code in codes[:depth])
                self._events.append((offsets[depth], calls, event))
        self._starts = {i: _position(self.code, i)[0] for i in {i for i, _, _ in self._events}}

    def arguments_for(self, callee: "_RaisingFrame") -> list[Any]:
        """The expressions that gave the callee the parameters that the check depends on."""
        _, end = _position(self.code, self._entry.tb_lasti)
        calls = (n for n in ast.walk(self._function) if isinstance(n, ast.Call) and _end(n) == end)
        if (call := next(calls, None)) is None:
            return []
        names = callee.code.co_varnames[: callee.code.co_argcount]
        owner = [getattr(call.func, "value", call.func)] * (names[:1] in (("self",), ("cls",)))
        given = dict(zip(names, [*owner, *call.args], strict=False))
        given.update((keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg)
        return [given[name] for name in sorted(callee.parameters) if name in given]

    def follow(self, expression: Any, start: Position, every_run: bool = False) -> None:
        """Adds the arrays behind an expression, whose code begins at `start`."""
        runs = itertools.islice(self._runs(start, _end(expression)), None if every_run else 1)
        seen = set().union(*map(self._add_run, runs))
        self._check.picks |= self._picks(expression)
        for reference in _references(expression):
            self._follow_reference(reference, seen)

    def _picks(self, node: Any) -> bool:
        """Whether an expression may pass over some elements of a NumPy array or a list."""
        if getattr(node, "attr", _called(node)) in _ABOUT_TYPES:
            return False
        if isinstance(node, ast.Call) and not _is_of_the_whole(node):
            runs = self._runs(_start(node), _end(node))
            kinds = {event.eqn is None for run in runs for _, event in run}
            return kinds != {False}  # If it only binds equations, the tape has what it picks.
        if isinstance(node, ast.Subscript):
            if isinstance(self._value(node.value), dict | jax.Array):
                return self._picks(node.value)
            return not self._runs_over_all(node) or self._picks(node.value)
        is_logic = isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)
        if is_logic and _names(node.left) != _names(node.right):  # One may mask the other.
            return True
        return any(map(self._picks, ast.iter_child_nodes(node)))

    def _runs_over_all(self, item: ast.Subscript) -> bool:
        """Whether the index of `a[i]` is the variable of a loop that is as long as `a`."""
        stops = {*map(self._count, _stops(self._function, item.slice))}
        return None not in stops and stops == {self._length(item.value)}

    def _length(self, node: Any) -> int | None:
        value = self._value(node)
        is_array = isinstance(value, np.ndarray | jax.Array) and value.ndim
        is_exact = isinstance(node, ast.Name)  # Of a part of an array, only the whole is known.
        return len(value) if (is_array and is_exact) or isinstance(value, list | tuple) else None

    def _count(self, node: Any) -> int | None:
        """The value of a number, a variable, `len(a)` or `a.shape[0]`, where it can be told."""
        match node:
            case ast.Call(func=ast.Name(id="len"), args=[owner]) | ast.Subscript(
                ast.Attribute(owner, "shape"), ast.Constant(0)
            ):
                return self._length(owner)
        return value if isinstance(value := self._value(node), int) else None

    def _add_run(self, events: list[tuple[int, Event]]) -> set[Var]:
        """Adds what Python read in one run of an expression. Returns the arrays that it used."""
        computed = [i for i, (_, event) in enumerate(events) if event.eqn is not None]
        last = computed[-1] if computed else -1
        reads = [(i, depth, e.variable) for i, (depth, e) in enumerate(events) if e.eqn is None]
        for var in dict.fromkeys(var for i, depth, var in reads if i < last and not depth):
            self._check.add([var])  # As in `a.any() or b.any()`.
        if after := [*dict.fromkeys(var for i, _, var in reads if i > last)]:
            self._check.add(after)
        elif computed:  # NumPy has read one of its results without a trace.
            self._check.add([var for var in events[last][1].eqn.outvars if not is_ref(var)])
        return {var for i in computed for var in events[i][1].eqn.invars}.union(after)

    def _follow_reference(self, reference: Any, seen: set[Var]) -> None:
        value, name = self._value(reference), _root(reference)
        array = _host.twin_of(value)
        var = self._tape.find(array) if isinstance(array, jax.Array) else None
        if var is None and isinstance(value, np.ndarray | float):
            var = self._tape.behind(value)
        if var is not None:
            if var not in seen:
                self._check.add([var])
            return
        if isinstance(value, jax.Array) or (isinstance(value, float) and np.isfinite(value)):
            return
        leaves = jax.tree.leaves(value) if type(value) in (dict, list, tuple) else []
        arrays = [self._tape.find(x) for x in leaves if isinstance(x, jax.Array)]
        floats = (self._tape.behind(x) for x in leaves if isinstance(x, float))
        if arrays := [*arrays, *filter(None, floats)]:
            self._check.add([var for var in arrays if var and var not in seen])
        elif name and (name, key := _key(reference)) not in self._followed:
            self._followed.add((name, key))
            if name in self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount]:
                self.parameters.add(name)
            for statement, source in _sources(self._function, name):
                if (part := _for_key(statement, source, key)) is not None:
                    start = _start(statement if part is source else part)
                    self._check.picks |= _splits(statement)
                    self.follow(part, start, _accumulates(statement))

    def _value(self, node: Any) -> Any:
        """The value of a reference, or the array that it is part of, without running user code."""
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return self._entry.tb_frame.f_locals.get(node.id, _UNKNOWN)
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return _UNKNOWN
        owner = self._value(node.value)
        if isinstance(owner, jax.Array | np.ndarray):
            return owner
        if isinstance(node, ast.Attribute):
            if isinstance(owner, tuple) and node.attr in getattr(owner, "_fields", ()):
                return getattr(owner, node.attr)
            return inspect.getattr_static(owner, node.attr, _UNKNOWN)
        key = self._value(node.slice)
        items = dict(enumerate(owner)) if isinstance(owner, list | tuple) else owner
        is_plain = isinstance(items, dict) and isinstance(key, str | int)
        return dict.get(items, key, _UNKNOWN) if is_plain else _UNKNOWN

    def _runs(self, start: Position, end: Position) -> Iterator[list[tuple[int, Event]]]:
        """The events of each run of the code in this span, with their depths. The last is first."""
        run: list[tuple[int, Event]] = []
        following = 0
        for offset, depth, event in reversed(self._events):
            is_inside = start <= self._starts[offset] < end
            # One instruction of this frame itself reads one array.
            is_repeat = offset == following and not depth and event.eqn is None
            if run and (not is_inside or offset > following or is_repeat):
                yield run[::-1]
                run = []
            if is_inside:
                run.append((depth, event))
                following = offset
        if run:
            yield run[::-1]
