"""Which values each equation of a jaxpr reads and makes, as if its calls were inlined.

So wrapping code in `jit` changes neither which value is the last to leave a scope, nor which is
the first to enter it.
"""

import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from .. import _jax
from .._host import host_p, role_of
from .._jax import Jaxpr
from .._program import Body, bodies_of
from .._runtime import sow_effect, sow_p

CONSTANT, INPUT = -2, -1


class Value(NamedTuple):
    """What several variables may stand for. Values sort in the order that they are computed.

    Attributes:
        eqn: The index of the equation that computes it, or `INPUT` or `CONSTANT`.
        rank: Its place among the values of that origin.
    """

    eqn: int
    rank: int


class Demand(enum.IntEnum):
    """What needs a value."""

    NOTHING = 0
    BACKWARD = 1  # Only a backward pass: it is a residual.
    FORWARD = 2


def key_of(atom: Any) -> Hashable:
    """Arrays that a function closes over may be literals, which do not hash."""
    return id(atom.val) if type(atom) is Literal else atom


def is_array(atom: Any) -> bool:
    """Whether it can be sown: not a `Ref` or a token, nor a number in the source."""
    aval = atom.aval
    is_number = type(atom) is Literal and not aval.shape
    return type(aval) is jax.core.ShapedArray and aval.dtype != jax.float0 and not is_number


class Flow:
    """The data flow of one jaxpr.

    Attributes:
        reads: For each equation, the operands that it really reads, in order of first use.
        made: For each equation, the values that it computes, in order.
        results: For each such value, the variables that stand for it, each with its equation.
        last_use: For each variable, the last equation that takes it, or past all if it is returned.
        sown: The variables that a plant may part from others that stand for the same value.
        outputs: The value of each result, or None for what is no array.
        inputs_read: The inputs that some equation reads, in order of first use.
        taken: For each value, the equations through which Python takes it, or what the host
            computed from it. A plant could not change what Python makes of that.
        overwritten: The NumPy arrays that were written to at a time that is not known.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        jaxpr, _ = _jax.parts(jaxpr)
        inputs = enumerate(jaxpr.invars)
        self._values = {var: Value(INPUT, i) if is_array(var) else None for i, var in inputs}
        self._last_forward: dict[Value | None, int] = {}
        self._last_read: dict[Value | None, int] = {}
        self.reads: list[list[Any]] = []
        self.made: list[list[Value]] = []
        self.results: dict[Value, list[tuple[int, Any]]] = {}
        self.last_use: dict[Hashable, int] = {}
        self.sown: set[Hashable] = set()
        self.overwritten: set[Value | None] = set()
        takers = []
        for i, eqn in enumerate(jaxpr.eqns):
            bodies = bodies_of(eqn)
            if bodies or eqn.primitive is host_p or role_of(eqn) == "read":
                takers.append((i, eqn, bodies))
            elif role_of(eqn) == "overwritten":
                self.overwritten.add(self.value(eqn.invars[0]))
            self.last_use.update(dict.fromkeys(map(key_of, eqn.invars), i))
            self.reads.append(_reads(eqn, bodies))
            read = dict.fromkeys(map(self.value, self.reads[-1]), i)
            self._last_read.update(read)
            if not _jax.is_transposed(eqn):
                self._last_forward.update(read)
            self.made.append([])
            for var, origin in zip(eqn.outvars, _origins(eqn, bodies), strict=True):
                self._define(var, i, origin)
                if sow_effect in eqn.effects or (self.sown and key_of(origin) in self.sown):
                    self.sown.add(var)
            self.made[-1].sort()
        self.last_use.update(dict.fromkeys(map(key_of, jaxpr.outvars), len(jaxpr.eqns)))
        self.outputs = [self.value(atom) for atom in jaxpr.outvars]
        self.inputs_read = [v.rank for v in self._last_read if v and v.eqn == INPUT]
        self.taken: dict[Value | None, list[int]] = {}
        for i, eqn, bodies in reversed(takers):
            if eqn.primitive is host_p and eqn.params["step"].fate.has_escaped:
                self.taken.setdefault(self.value(eqn.outvars[0]), []).append(len(jaxpr.eqns))
            for atom in self._taken_by(eqn, bodies):
                self.taken.setdefault(self.value(atom), []).append(i)

    def _taken_by(self, eqn: Any, bodies: Sequence[Body]) -> Sequence[Any]:
        if eqn.primitive is host_p:
            return eqn.invars if self.value(eqn.outvars[0]) in self.taken else ()
        inputs = ((body, v) for body in bodies for v in flow_of(body.jaxpr).taken)
        operands = [eqn.invars[body.operands[v.rank]] for body, v in inputs if v and v.eqn == INPUT]
        return operands if bodies else eqn.invars

    def _define(self, var: Any, i: int, origin: Any) -> None:
        if not is_array(var):
            self._values[var] = None
            return
        value = Value(i, origin) if isinstance(origin, int) else self.value(origin) or Value(i, -1)
        self._values[var] = value
        if value.eqn == i and value not in self.results:
            self.made[i].append(value)
        self.results.setdefault(value, []).append((i, var))

    def value(self, atom: Any) -> Value | None:
        if (key := key_of(atom)) not in self._values:
            # Of two constants, the one that is used first counts as the more recent.
            self._values[key] = Value(CONSTANT, -len(self._values)) if is_array(atom) else None
        return self._values[key]

    def values(self, atoms: Sequence[Any]) -> set[Value]:
        return set(filter(None, map(self.value, atoms)))

    def demand(self, value: Value | None, start: int) -> Demand:
        """What the equations from `start` on need a value for."""
        if self._last_read.get(value, -1) < start:
            return Demand.NOTHING
        return Demand.FORWARD if self._last_forward.get(value, -1) >= start else Demand.BACKWARD


@_jax.weak_cache(maxsize=None, trace_context_in_key=False)
def flow_of(jaxpr: Jaxpr) -> Flow:
    return Flow(jaxpr)


def _is_plain(eqn: Any, body: Body) -> bool:
    """Whether its results are just its body's. Others may differ in value, shape or derivative."""
    return body.kind == "call"


def _reads(eqn: Any, bodies: Sequence[Body]) -> list[Any]:
    if not bodies:
        return eqn.invars if role_of(eqn) in (None, "read", "overwritten") else []
    read = [0] if bodies[0].kind == "branch" else []
    for body in bodies:
        flow = flow_of(body.jaxpr)
        # What a plain call merely returns is the same value, and is read with the result.
        returned = [v.rank for v in flow.outputs if v and v.eqn == INPUT]
        inputs = (*flow.inputs_read, *(() if _is_plain(eqn, body) else returned))
        read += [body.operands[i] for i in inputs]
    return [eqn.invars[i] for i in dict.fromkeys(read)]


def _origins(eqn: Any, bodies: Sequence[Body]) -> list[Any]:
    """For each result, the operand that it passes on, or else its rank."""
    origins: list[Any] = list(range(len(eqn.outvars)))
    if eqn.primitive is sow_p:  # Whether it has results depends on the harvest. Sites must not.
        count = min(eqn.params["sown"].tree.num_leaves, len(origins))
        return [*eqn.invars[:count], *origins[count:]]
    if not bodies:
        return origins
    body = max(reversed(bodies), key=lambda b: (b.kind != "test", len(flow_of(b.jaxpr).reads)))
    outputs = [v or Value(CONSTANT, i) for i, v in enumerate(flow_of(body.jaxpr).outputs)]
    if not _is_plain(eqn, body):
        order = sorted(origins, key=lambda i: (outputs[i], i))
        return sorted(origins, key=order.__getitem__)
    ranks = {value: rank for rank, value in enumerate(sorted(set(outputs)))}
    return [eqn.invars[body.operands[v.rank]] if v.eqn == INPUT else ranks[v] for v in outputs]
