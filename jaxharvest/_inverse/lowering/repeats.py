"""Finds a Python loop in a graph: the same operations, applied again and again to their result.

The first round may start from a constant. Lowering leaves calls on known values as they are, so
operations are compared as the equations that they came from.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from ... import _jax
from ..._program import has_custom_rule
from ..facts.constants import constant, fixed
from ..graph.evaluation import original
from ..graph.graph import Agenda, Op, Var, is_float

# The most operations in one round.
_MAX_OPS = 2048


class Repeat(NamedTuple):
    """A number of `rounds`, the last of which leads from `start` to the result.

    Attributes:
        operands: What else that round reads.
        ops: The operations of all the rounds.
    """

    start: Var
    rounds: int
    operands: list[Var]
    ops: list[Op]


def repeats(result: Var) -> Iterator[Repeat]:
    """The ways in which a variable ends a loop that reads the same live values at every round."""
    last, pending = result.producer, Agenda(-1)
    assert last is not None
    pending.push([last])
    for _ in range(_MAX_OPS):
        if (op := pending.pop()) is None:
            return
        pending.push(var.producer for var in op.ins if var.live and var.producer)
        if op is last or op.name != last.name or not _alike(op.out, result):
            continue
        match, count, end = _Match(result, op.out), 1, op.out
        while (earlier := match.start_of(end)) is not None:
            count, end = count + 1, earlier
        if count > 1 and any(var.live for var in match.shared):
            ops = sorted({*match.ops, last}, key=lambda op: op.index)
            yield Repeat(op.out, count, match.operands(), ops)


class _Match:
    """Compares earlier rounds with the one from `start` to `result`."""

    def __init__(self, result: Var, start: Var) -> None:
        self._result, self._start = result, start
        self.shared, self.ops = set[Var](), set[Op]()

    def start_of(self, end: Var) -> Var | None:
        """The value from which the same round gives `end`, if there is one."""
        starts, shared, ops = set[Var](), set[Var](), set[Op]()
        stack, seen = [(self._result, end)], set[tuple[Var, Var]]()
        while stack:
            if (pair := stack.pop()) in seen:
                continue
            seen.add(pair)
            ours, theirs = map(_unbroadcast, pair)
            a, b = original(ours), original(theirs)
            if not _alike(a, b):
                return None
            if a is self._start:
                starts.add(b)
            elif a is b:
                shared.add(a)
            elif not _same_constant(a, b):
                op, other = _call_like(ours, b.producer) or a.producer, b.producer
                if op is None or other is None or not _same_operation(op, other):
                    return None
                if [original(var) for var in op.outs].index(a) != other.outs.index(b):
                    return None
                ops.update(own for own in (op, other) if own.name != "call")
                stack.extend(zip(_operands(op), _operands(other), strict=True))
        if len(starts) != 1:
            return None
        self.shared |= shared
        self.ops |= ops
        return starts.pop()

    def operands(self) -> list[Var]:
        """What is computed from known values is left in the round, so that its masks show."""
        found, seen, stack = list[Var](), {self._start}, [self._result]
        while stack:
            if (var := stack.pop()) in seen:
                continue
            seen.add(var)
            op = var.producer
            is_outside = var in self.shared if var.live else op and op.effects
            if op is None or is_outside or constant(var) is not None:
                found.append(var)
            else:
                stack.extend([*op.ins, *(var.shortcut.ins if var.shortcut else ())])
        return found


def _alike(a: Var, b: Var) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype


def _unbroadcast(var: Var) -> Var:
    """Goes back past a broadcast that lowering has made explicit."""
    op = var.producer
    added = op and op.name == "broadcast_in_dim" and op.name != op.origin.eqn.primitive.name
    return op.ins[0] if op and added else var


def _call_like(var: Var, other: Op | None) -> Op | None:
    """The inlined call that gives `var`, if `other` is such a call that was not inlined."""
    while other and var.producer and original(var) is not var:
        if var.shortcut and var.shortcut.origin.eqn.primitive.name == other.name:
            return var.shortcut
        var = var.producer.ins[0]
    return None


def _operands(op: Op) -> list[Var]:
    return op.ins * 2 if op.name == "square" and op.origin.eqn.primitive.name == "mul" else op.ins


def _same_constant(a: Var, b: Var) -> bool:
    ours, theirs = fixed(a), fixed(b)
    return ours is not None and theirs is not None and np.array_equal(ours, theirs, is_float(a))


def _same_operation(a: Op, b: Op) -> bool:
    is_pure = a.name == "sow" or not (a.effects or b.effects)
    named = a.name == b.name or a.name in ("call", "square")
    counts = len(_operands(a)) == len(_operands(b))
    return is_pure and named and counts and _same_primitive(a.origin.eqn, b.origin.eqn)


def _same_primitive(a: Any, b: Any) -> bool:
    """Rules for derivatives are not compared, since they do not change a value."""
    names = (
        ["call_jaxpr"] if has_custom_rule(a.primitive) and "call_jaxpr" in a.params else a.params
    )
    return a.primitive is b.primitive and all(_same(a.params[k], b.params.get(k)) for k in names)


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    if hasattr(a, "eqns"):
        return _same_jaxpr(a, b)
    if isinstance(a, jax.Array):
        return False
    if hasattr(a, "__array__"):
        return np.array_equal(a, b, np.asarray(a).dtype.kind == "f")
    return bool(a == b)


def _same_jaxpr(a: Any, b: Any) -> bool:
    (a, ours), (b, theirs) = _jax.parts(a), _jax.parts(b)
    if len(a.eqns) != len(b.eqns) or not _same(list(ours), list(theirs)):
        return False
    return all(map(_same_primitive, a.eqns, b.eqns)) and _same(_wiring(a), _wiring(b))


def _wiring(jaxpr: Any) -> list[Any]:
    """What each equation reads, and the jaxpr returns: a literal, or the number of a variable."""
    made = [*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: i for i, var in enumerate(made)}
    return [
        [np.asarray(atom.val) if type(atom) is Literal else numbers[atom] for atom in atoms]
        for atoms in (*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars)
    ]
