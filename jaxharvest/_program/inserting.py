"""Adds equations to a nested jaxpr.

No type changes, so an equation keeps all its parameters but its bodies. An edited body lives as
long as the original does, so JAX, which caches by jaxpr, compiles it no more often.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, DropVar, Var

from .. import _jax
from .._base import UnsupportedError
from .._jax import Jaxpr
from .addresses import BodyAddress, BodyPath, key_of
from .registry import bodies_of, higher_order
from .view import body_at


@dataclasses.dataclass(frozen=True)
class Gap:
    """A place between equations, the values that are edited there, and the uses that see it.

    Attributes:
        at: The index of the equation that follows the gap.
        until: The first equation that reads the original values again. None if none does.
        atoms: For each value, the variables that hold it.
        keys: The `key_of` each of those, which can be compared.
        operands: If given, the values are these operands of the equation `at`, and no other use
            of them changes.
    """

    at: int
    until: int | None = None
    atoms: tuple[tuple[Any, ...], ...] = dataclasses.field(default=(), compare=False)
    keys: tuple[tuple[Hashable, ...], ...] = ()
    operands: Sequence[int] | None = None

    @classmethod
    def over(cls, at: int, atoms: Iterable[Iterable[Any]], until: int | None = None) -> "Gap":
        groups = tuple(map(tuple, atoms))
        return cls(at, until, groups, tuple(tuple(map(key_of, group)) for group in groups))


class Insertion(NamedTuple):
    """A new equation.

    Attributes:
        make: Returns it, given a neighbouring equation, if there is one, and a variable for each
            of the gap's values. Its results replace the first of those values, so it may have
            none. It is part of a cache key.
    """

    path: BodyPath
    gap: Gap
    make: Callable[[Any, list[Any]], Any]


class Substitution(NamedTuple):
    """A change to the equation with the index `eqn`, such as to its custom derivative.

    Attributes:
        make: Returns the equation to use, given the original and the one with edited bodies.
    """

    path: BodyPath
    eqn: int
    make: Callable[[Any, Any], Any]


_Edits = tuple[Insertion | Substitution, ...]


def insert(jaxpr: Jaxpr, edits: Iterable[Insertion | Substitution]) -> Jaxpr:
    """Returns an edited copy of a jaxpr. Insertions at one gap run in the order given.

    Custom derivative rules are left as they are, though JAX may run one in its function's place.
    """
    inner, _ = _jax.parts(jaxpr)
    insertions: dict[int, list[Insertion]] = collections.defaultdict(list)
    substitutions: dict[int, list[Substitution]] = collections.defaultdict(list)
    inside: dict[int, dict[BodyAddress, list[Any]]] = collections.defaultdict(dict)
    for edit in edits:
        if edit.path:
            at = edit.path[0]
            inside[at.eqn].setdefault(at, []).append(edit._replace(path=edit.path[1:]))
        elif isinstance(edit, Insertion):
            insertions[edit.gap.at].append(edit)
        else:
            substitutions[edit.eqn].append(edit)
    taken = {key for own in insertions.values() for i in own for keys in i.gap.keys for key in keys}
    writer = _JaxprWriter(inner)
    for i, original in enumerate(inner.eqns):
        operands = writer.fill_gap(i, insertions.get(i, ()), original.invars)
        eqn = original if operands is original.invars else original.replace(invars=operands)
        if dropped := [var for var in eqn.outvars if type(var) is DropVar and var in taken]:
            writer.current.update((var, Var(var.aval)) for var in dropped)
            eqn = eqn.replace(outvars=writer.read(eqn.outvars))
        if i in inside:
            eqn = writer.with_edited_bodies(eqn, inside[i])
        for substitution in substitutions.get(i, ()):
            eqn = substitution.make(original, eqn)
        writer.eqns.append(eqn)
    end = len(inner.eqns)
    outvars = writer.fill_gap(end, insertions.get(end, ()), inner.outvars)
    return with_equations(jaxpr, writer.eqns, outvars, writer.effects)


def with_equations(
    jaxpr: Jaxpr, eqns: list[Any], outvars: list[Any], effects: Iterable[Any] = ()
) -> Jaxpr:
    """The jaxpr with other equations, which have these further effects, and other results."""
    inner, consts = _jax.parts(jaxpr)
    effects, info = {*inner.effects, *effects}, inner.debug_info
    edited = inner.replace(eqns=eqns, outvars=outvars, effects=effects, debug_info=info)
    return edited if inner is jaxpr else ClosedJaxpr(edited, consts)


@_jax.weak_cache(maxsize=None, trace_context_in_key=False)
def _edited_body(jaxpr: Jaxpr, edits: _Edits) -> Jaxpr:
    return insert(jaxpr, edits)


class _JaxprWriter:
    """The equations of an edited jaxpr so far.

    Attributes:
        current: The variable that now stands for each one that has been replaced.
        effects: The effects that the edits have added.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._jaxpr = jaxpr
        self.eqns: list[Any] = []
        self.effects: set[Any] = set()
        self.current: dict[Hashable, Any] = {}
        self._restored: dict[int, list[dict[Hashable, Any]]] = collections.defaultdict(list)

    def read(self, atoms: Iterable[Any]) -> list[Any]:
        return [self.current.get(key_of(atom), atom) for atom in atoms]

    def fill_gap(self, i: int, insertions: Sequence[Insertion], operands: list[Any]) -> list[Any]:
        """Adds what goes before the equation `i`, and returns that equation's new operands."""
        for before in reversed(self._restored.pop(i, ())):
            self.current.update(before)
        for _, gap, make in insertions:
            if gap.operands is None:
                outs = self._add(gap, make, self.read(group[-1] for group in gap.atoms))
                for out, keys, atoms in zip(outs, gap.keys, gap.atoms, strict=False):
                    if gap.until is not None:
                        before = dict(zip(keys, self.read(atoms), strict=True))
                        self._restored[gap.until].append(before)
                    self.current.update(dict.fromkeys(keys, out))
        if insertions or any(key_of(atom) in self.current for atom in operands):
            operands = self.read(operands)
        for _, gap, make in insertions:
            if gap.operands is not None:
                outs = self._add(gap, make, [operands[j] for j in gap.operands])
                for j, out in zip(gap.operands, outs, strict=False):
                    operands[j] = out
        return operands

    def _add(self, gap: Gap, make: Any, atoms: list[Any]) -> list[Any]:
        # An edit for certain readers belongs with the first of them, and any other with its writer.
        at = gap.at - (gap.until is None and gap.operands is None)
        eqns = self._jaxpr.eqns
        eqn = make(eqns[min(max(at, 0), len(eqns) - 1)] if eqns else None, atoms)
        self.eqns.append(eqn)
        self.effects |= eqn.effects
        return eqn.outvars

    def with_edited_bodies(self, eqn: Any, edits: dict[BodyAddress, list[Any]]) -> Any:
        jaxprs, effects = [body.jaxpr for body in bodies_of(eqn)], set()
        for at, own in edits.items():
            body = body_at(self._jaxpr, at).jaxpr
            if at.step is not None:
                raise UnsupportedError(
                    f"All steps of the `{eqn.primitive.name}` at {_jax.user_line(eqn)} share "
                    f"one body, so step {at.step} cannot be edited alone. Leave the step out."
                )
            jaxprs[at.body] = _edited_body(body, tuple(own))
            effects |= jaxprs[at.body].effects - body.effects
        self.effects |= effects
        how = higher_order(eqn.primitive)
        assert how is not None
        return how.with_bodies(eqn, jaxprs).replace(effects=eqn.effects | effects)
