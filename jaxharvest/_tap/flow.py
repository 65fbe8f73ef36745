"""The data flow of a jaxpr for `tap`, where sows and notes compute nothing and Python may read."""

import enum
from collections.abc import Hashable, Sequence
from typing import Any

from .. import _jax
from .._frameworks import ALIAS
from .._host import host_p, note_p, role_of
from .._jax import Jaxpr
from .._program import INPUT, Body, DataFlow, ValueId, is_array, key_of
from .._runtime import sow_effect, sow_p


class Demand(enum.IntEnum):
    """What needs a value."""

    NOTHING = 0
    BACKWARD = 1  # Only a backward pass: it is a residual.
    FORWARD = 2


class TapFlow(DataFlow):
    """What `tap` needs to know besides.

    Attributes:
        sown: The variables that have passed through a `sow`, or are an argument's alias. A plant
            there makes them differ from other variables of the same value.
        taken: For each value, the equations at which Python reads it, or something computed from
            it on the host. A plant could not change what Python then does.
        folded: For each variable, the equations through which it leads to a "folded" note.
        overwritten: The NumPy arrays that were written to at an unknown time.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.sown: set[Hashable] = set()
        self.taken: dict[ValueId | None, list[int]] = {}
        self.overwritten: set[ValueId | None] = set()
        self._last_forward: dict[ValueId | None, int] = {}
        self._takers: list[tuple[int, Any, Sequence[Body]]] = []
        super().__init__(jaxpr)
        self.folded = _folded(jaxpr.eqns)
        for i, eqn, bodies in reversed(self._takers):
            if eqn.primitive is host_p and eqn.params["step"].fate.has_escaped:
                self.taken.setdefault(self.value(eqn.outvars[0]), []).append(len(jaxpr.eqns))
            for atom in self._taken_by(eqn, bodies):
                self.taken.setdefault(self.value(atom), []).append(i)

    def demand(self, value: ValueId | None, start: int) -> Demand:
        """What the equations from `start` on need a value for."""
        if self.last_read.get(value, -1) < start:
            return Demand.NOTHING
        return Demand.FORWARD if self._last_forward.get(value, -1) >= start else Demand.BACKWARD

    def _add(self, i: int, eqn: Any, bodies: Sequence[Body]) -> None:
        is_forward = not _jax.is_transposed(eqn)
        if is_forward and not bodies and _makes_one_array(eqn):
            return self._add_ordinary(i, eqn)
        super()._add(i, eqn, bodies)
        if is_forward:
            self._last_forward.update(dict.fromkeys(map(self.value, self.reads[i]), i))
        if bodies or eqn.primitive is host_p or role_of(eqn) == "read":
            self._takers.append((i, eqn, bodies))
        elif role_of(eqn) == "overwritten":
            self.overwritten.add(self.value(eqn.invars[0]))

    def _add_ordinary(self, i: int, eqn: Any) -> None:
        """What `_add` comes to for nearly every equation of a model, in half the time."""
        for atom in eqn.invars:
            value = self.value(atom)
            self._last_use[key_of(atom)] = self.last_read[value] = self._last_forward[value] = i
        (var,), value = eqn.outvars, ValueId(i, 0)
        self._values[var], self.holders[value] = value, [(i, var)]
        self.reads.append(eqn.invars)
        self.made.append([value])

    def _reads(self, eqn: Any, bodies: Sequence[Body]) -> list[Any]:
        reads = role_of(eqn) in (None, "read", "overwritten") and not is_alias(eqn)
        return super()._reads(eqn, bodies) if reads else []

    def _origins(self, eqn: Any, bodies: Sequence[Body]) -> list[Any]:
        if is_alias(eqn):
            self.sown.update(eqn.outvars)
            return eqn.invars
        origins = super()._origins(eqn, bodies)
        if (
            eqn.primitive is sow_p
        ):  # Only some harvests give it results, but all see the same sites.
            count = min(eqn.params["sown"].tree.num_leaves, len(origins))
            origins[:count] = eqn.invars[:count]
        if (sows := sow_effect in eqn.effects) or self.sown:
            pairs = zip(eqn.outvars, origins, strict=True)
            self.sown.update([var for var, origin in pairs if sows or key_of(origin) in self.sown])
        return origins

    def _taken_by(self, eqn: Any, bodies: Sequence[Body]) -> Sequence[Any]:
        if eqn.primitive is host_p:
            is_taken = self.value(eqn.outvars[0]) in self.taken and not is_alias(eqn)
            return eqn.invars if is_taken else ()
        inputs = ((body, v) for body in bodies for v in self.of(body.jaxpr).taken)
        operands = [eqn.invars[body.operands[v.rank]] for body, v in inputs if v and v.eqn == INPUT]
        return operands if bodies else eqn.invars


def _folded(eqns: Sequence[Any]) -> dict[Hashable, list[int]]:
    uses: dict[Hashable, list[int]] = {}
    for i in reversed(range(len(eqns))):
        if role_of(eqn := eqns[i]) == "folded" or (uses and uses.keys() & eqn.outvars):
            for atom in eqn.invars:
                uses.setdefault(key_of(atom), []).append(i)
    return uses


def _makes_one_array(eqn: Any) -> bool:
    """Whether JAX computes one new array, and does nothing else."""
    is_plain = not eqn.effects and eqn.primitive not in (host_p, note_p, sow_p)
    return is_plain and len(eqn.outvars) == 1 and is_array(eqn.outvars[0]) and not is_alias(eqn)


def is_alias(eqn: Any) -> bool:
    """Whether it only gives a layer's argument a variable of its own."""
    if eqn.primitive is not host_p and eqn.primitive.name != "copy":
        return False
    last = _jax.name_stack(eqn)[-1:]
    return len(eqn.invars) == 1 and any(e.name == ALIAS and not _jax.is_scope(e) for e in last)
