"""Which values each equation of a jaxpr reads and makes, as if its calls were inlined.

So wrapping code in `jit` changes neither which value is the last to leave a scope, nor which is
the first to enter it.
"""

import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from .. import _compat
from .._compat import Jaxpr
from .._harvest.primitives import sow_p
from .._interpreter.bodies import Body, bodies_of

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
        outputs: The value of each result, or None for what is no array.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        jaxpr, _ = _compat.parts(jaxpr)
        self._values = {var: Value(INPUT, i) for i, var in enumerate(jaxpr.invars)}
        self._last_read: dict[Demand, dict[Value | None, int]] = {demand: {} for demand in Demand}
        self.reads: list[list[Any]] = []
        for i, eqn in enumerate(jaxpr.eqns):
            bodies = bodies_of(eqn)
            self.reads.append([a for a in _reads(eqn, bodies) if is_array(a)])
            demand = Demand.BACKWARD if _compat.is_transposed(eqn) else Demand.FORWARD
            self._last_read[demand].update(dict.fromkeys(map(self.value, self.reads[-1]), i))
            for var, origin in zip(eqn.outvars, _origins(eqn, bodies), strict=True):
                passed_on = None if isinstance(origin, int) else self.value(origin)
                self._values[var] = passed_on or Value(i, origin if isinstance(origin, int) else -1)
        self.outputs = [self.value(atom) for atom in jaxpr.outvars]
        read = dict.fromkeys(self._values[key_of(a)] for atoms in self.reads for a in atoms)
        self.inputs_read = [value.rank for value in read if value.eqn == INPUT]

    def value(self, atom: Any) -> Value | None:
        if not is_array(atom):
            return None
        # Of two constants, the one that is used first counts as the more recent.
        return self._values.setdefault(key_of(atom), Value(CONSTANT, -len(self._values)))

    def demand(self, value: Value | None, start: int) -> Demand:
        """What the equations from `start` on need a value for."""
        found = (d for d, last in self._last_read.items() if last.get(value, -1) >= start)
        return max(found, default=Demand.NOTHING)


@_compat.weak_cache(maxsize=None, trace_context_in_key=False)
def flow_of(jaxpr: Jaxpr) -> Flow:
    return Flow(jaxpr)


def _reads(eqn: Any, bodies: Sequence[Body]) -> list[Any]:
    if not bodies:
        return list(eqn.invars)
    read = [0] if bodies[0].kind == "branch" else []
    for body in bodies:
        flow = flow_of(body.jaxpr)
        # What a call merely returns is the same value, and is read by whoever reads the result.
        returned = [v.rank for v in flow.outputs if v and v.eqn == INPUT and body.kind != "call"]
        read += [body.operands[i] for i in (*flow.inputs_read, *returned)]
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
    if body.kind != "call":  # One value may feed two results that then differ.
        order = sorted(origins, key=lambda i: (outputs[i], i))
        return sorted(origins, key=order.__getitem__)
    ranks = {value: rank for rank, value in enumerate(sorted(set(outputs)))}
    return [eqn.invars[body.operands[v.rank]] if v.eqn == INPUT else ranks[v] for v in outputs]
