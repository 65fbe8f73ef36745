"""Which values each equation of one jaxpr reads and computes, as if its calls were inlined.

So wrapping code in `jit` changes neither the order in which values are computed, nor the order in
which they are first read. A call that returns its operand computes nothing new.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.extend.core import Literal

from .. import _jax
from .._jax import Jaxpr
from .addresses import key_of
from .registry import Body, bodies_of

CONSTANT, INPUT = -2, -1


class ValueId(NamedTuple):
    """An array, which several variables may hold. These sort in the order of computation.

    Attributes:
        eqn: The index of the equation that computes it, or `INPUT` or `CONSTANT`.
        rank: Its place among the values with the same `eqn`.
    """

    eqn: int
    rank: int


def is_array(atom: Any) -> bool:
    """Whether it holds data: it is not a `Ref` or a token, nor a number written in the source."""
    aval = atom.aval
    is_number = type(atom) is Literal and not aval.shape
    return type(aval) is jax.core.ShapedArray and aval.dtype != jax.float0 and not is_number


class DataFlow:
    """The data flow of one jaxpr. Get it with `of`, and treat it as read-only.

    A subclass overrides `_reads` and `_origins` for equations that only mark a value.

    Attributes:
        reads: For each equation, the operands that it really reads, in order of first use.
        made: For each equation, the values that it computes, in order.
        holders: For each such value, the variables that hold it, each after its equation's index.
        last_read: For each value, the last equation that reads it.
        outputs: The value of each result, or None for what is no array.
        inputs_read: The inputs that some equation reads, in order of first use.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        inputs = enumerate(jaxpr.invars)
        self._values = {var: ValueId(INPUT, i) if is_array(var) else None for i, var in inputs}
        self._last_use: dict[Hashable, int] = {}
        self.reads: list[list[Any]] = []
        self.made: list[list[ValueId]] = []
        self.holders: dict[ValueId, list[tuple[int, Any]]] = {}
        self.last_read: dict[ValueId | None, int] = {}
        for i, eqn in enumerate(jaxpr.eqns):
            self._add(i, eqn, bodies_of(eqn))
        self._use(len(jaxpr.eqns), jaxpr.outvars)
        self.outputs = [self.value(atom) for atom in jaxpr.outvars]
        self.inputs_read = [v.rank for v in self.last_read if v and v.eqn == INPUT]

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> Self:
        return _cached(jaxpr, cls)

    def value(self, atom: Any) -> ValueId | None:
        if (key := key_of(atom)) not in self._values:
            # Of two constants, the one that is used first counts as the more recent.
            self._values[key] = ValueId(CONSTANT, -len(self._values)) if is_array(atom) else None
        return self._values[key]

    def values(self, atoms: Iterable[Any]) -> set[ValueId]:
        return set(filter(None, map(self.value, atoms)))

    def is_used_from(self, var: Any, start: int) -> bool:
        """Whether a variable is returned, or is an operand of an equation from `start` on."""
        return self._last_use.get(var, -1) >= start

    def _add(self, i: int, eqn: Any, bodies: Sequence[Body]) -> None:
        self._use(i, eqn.invars)
        self.reads.append(self._reads(eqn, bodies))
        self.last_read.update(dict.fromkeys(map(self.value, self.reads[i]), i))
        self.made.append([])
        for var, origin in zip(eqn.outvars, self._origins(eqn, bodies), strict=True):
            self._define(var, i, origin)
        self.made[i].sort()

    def _use(self, i: int, atoms: Sequence[Any]) -> None:
        for atom in atoms:
            self._last_use[key_of(atom)] = i

    def _define(self, var: Any, i: int, origin: Any) -> None:
        if not is_array(var):
            self._values[var] = None
            return
        value = ValueId(i, origin) if type(origin) is int else self.value(origin) or ValueId(i, -1)
        self._values[var] = value
        if value.eqn == i and value not in self.holders:
            self.made[i].append(value)
        self.holders.setdefault(value, []).append((i, var))

    def _reads(self, eqn: Any, bodies: Sequence[Body]) -> list[Any]:
        if not bodies:
            return eqn.invars
        read = [0] if bodies[0].kind == "branch" else []
        for body in bodies:
            flow = self.of(body.jaxpr)
            # What a call merely returns is the same value, which is read where the result is.
            returned = [v.rank for v in flow.outputs if v and v.eqn == INPUT]
            inputs = (*flow.inputs_read, *(() if body.kind == "call" else returned))
            read += [body.operands[i] for i in inputs]
        return [eqn.invars[i] for i in dict.fromkeys(read)]

    def _origins(self, eqn: Any, bodies: Sequence[Body]) -> list[Any]:
        """For each result, the operand that it passes on, or else its rank."""
        origins = list(range(len(eqn.outvars)))
        if not bodies:
            return origins
        # Of several branches, the longest says in which order the results are computed.
        body = max(reversed(bodies), key=lambda b: (b.kind != "test", len(self.of(b.jaxpr).reads)))
        outputs = [v or ValueId(CONSTANT, i) for i, v in enumerate(self.of(body.jaxpr).outputs)]
        if body.kind != "call":  # Its results may differ from the body's in shape or derivative.
            order = sorted(origins, key=lambda i: (outputs[i], i))
            return sorted(origins, key=order.__getitem__)
        ranks = {value: rank for rank, value in enumerate(sorted(set(outputs)))}
        return [eqn.invars[body.operands[v.rank]] if v.eqn == INPUT else ranks[v] for v in outputs]


@_jax.weak_cache(maxsize=None, trace_context_in_key=False)
def _cached(jaxpr: Jaxpr, kind: type[DataFlow]) -> Any:
    return kind(_jax.parts(jaxpr)[0])
