"""A read-only view of a nested jaxpr, which follows a value in and out of bodies.

Calls, branches and carries only copy a value to another variable, so `uses` and `definitions` pass
through them. A map, and a `scan`'s `xs` and `ys`, split or stack an array. That makes a new value,
so the search stops there.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import Literal

from .. import _jax
from .._base import UsageError
from .._jax import Jaxpr
from .addresses import BodyAddress, BodyPath, UseAddress, ValueAddress, key_of
from .flow import CONSTANT, INPUT, DataFlow
from .registry import Body, Scan, While, bodies_of, higher_order

_Address = ValueAddress | UseAddress


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr, with all the bodies inside it."""

    jaxpr: Jaxpr

    def jaxpr_at(self, path: BodyPath) -> Jaxpr:
        """The open jaxpr at the end of a path."""
        jaxpr = _jax.parts(self.jaxpr)[0]
        for at in path:
            jaxpr = _jax.parts(body_at(jaxpr, at).jaxpr)[0]
        return jaxpr

    def equations(self, path: BodyPath = ()) -> Iterator[tuple[BodyPath, int, Any]]:
        """Each equation under a path with its own path and index, before those in its bodies."""
        for i, eqn in enumerate(self.jaxpr_at(path).eqns):
            yield path, i, eqn
            for body in range(len(bodies_of(eqn))):
                yield from self.equations((*path, BodyAddress(i, body)))

    def uses(self, value: ValueAddress) -> list[UseAddress]:
        """The operands that compute with a value or a copy of it, and the program's results."""
        return [end for end in _ends(value, self._after) if isinstance(end, UseAddress)]

    def definitions(self, value: _Address) -> list[_Address]:
        """The variables that a value, or a use, is a copy of: several after a `cond` or a loop.

        A literal has no variable, so its address is that of its use.
        """
        return _ends(value, self._before)

    def _after(self, at: _Address) -> list[_Address]:
        """Where a value goes next. A use that computes with it is among its own successors."""
        jaxpr = self.jaxpr_at(at.path)
        if isinstance(at, ValueAddress):
            uses = DataFlow.of(jaxpr).uses.get(atom_at(jaxpr, at), ())
            return [UseAddress(at.path, *use) for use in uses]
        if at.eqn < len(jaxpr.eqns):
            return self._into(at, jaxpr.eqns[at.eqn])
        if not at.path:
            return [at]
        path, inside, eqn, body = self._around(at.path)
        if body.kind == "step" and at.operand < len(body.carry):
            done = steps_before(eqn, inside.step)
            return _carried_to(
                path, inside.eqn, eqn, at.operand, None if done is None else done + 1
            )
        return [ValueAddress(path, eqn.outvars[at.operand]) if _copies_results(body) else at]

    def _into(self, use: UseAddress, eqn: Any) -> list[_Address]:
        found: list[_Address] = []
        for number, body in enumerate(bodies_of(eqn)):
            if use.operand not in body.operands:
                continue
            i = body.operands.index(use.operand)
            if i in body.carry:
                return _carried_to(use.path, use.eqn, eqn, i - body.carry.start, 0)
            if _copies_input(body, i):
                path = (*use.path, BodyAddress(use.eqn, number))
                found.append(ValueAddress(path, _jax.parts(body.jaxpr)[0].invars[i]))
        return found or [use]

    def _before(self, at: _Address) -> list[_Address]:
        """Where a value comes from. A definition is among its own predecessors."""
        atom = atom_at(jaxpr := self.jaxpr_at(at.path), at)
        if isinstance(at, UseAddress):
            return [at if type(atom) is Literal else ValueAddress(at.path, atom)]
        index, position = DataFlow.of(jaxpr).definitions[atom]
        if index == CONSTANT or (index == INPUT and not at.path):
            return [at]
        if index == INPUT:
            path, inside, eqn, body = self._around(at.path)
            if position in body.carry:
                slot, done = position - body.carry.start, steps_before(eqn, inside.step)
                return _carried_from(path, inside.eqn, eqn, slot, done)
            operand = UseAddress(path, inside.eqn, body.operands[position])
            return [operand if _copies_input(body, position) else at]
        bodies = bodies_of(eqn := jaxpr.eqns[index])
        if bodies and position < len(bodies[-1].carry):
            return _carried_from(at.path, index, eqn, position, _length(eqn))
        if not (bodies and _copies_results(bodies[0])):
            return [at]
        return [_result(at.path, BodyAddress(index, i), b, position) for i, b in enumerate(bodies)]

    def _around(self, path: BodyPath) -> tuple[BodyPath, BodyAddress, Any, Body]:
        """Splits off the last body of a path, and gives its equation and itself too."""
        jaxpr = self.jaxpr_at(path[:-1])
        return path[:-1], path[-1], jaxpr.eqns[path[-1].eqn], body_at(jaxpr, path[-1])


def body_at(jaxpr: Jaxpr, at: BodyAddress) -> Body:
    """A body of one of the equations of an open jaxpr."""
    bodies = bodies_of(jaxpr.eqns[at.eqn]) if 0 <= at.eqn < len(jaxpr.eqns) else []
    if not 0 <= at.body < len(bodies) or (at.step is not None and not bodies[at.body].repeats):
        raise UsageError(f"The program has nothing at {at}.")
    return bodies[at.body]


def operands_at(jaxpr: Jaxpr, eqn: int) -> Sequence[Any]:
    """The operands of an equation of an open jaxpr, or its results after the last equation."""
    return jaxpr.outvars if eqn == len(jaxpr.eqns) else jaxpr.eqns[eqn].invars


def atom_at(jaxpr: Jaxpr, address: _Address) -> Any:
    """The variable or literal at an address, given the open jaxpr at the end of its path."""
    if isinstance(address, ValueAddress):
        if key_of(address.var) in DataFlow.of(jaxpr).definitions:
            return address.var
    elif 0 <= address.eqn <= len(jaxpr.eqns):
        operands = operands_at(jaxpr, address.eqn)
        if 0 <= address.operand < len(operands):
            return operands[address.operand]
    raise UsageError(f"The program has nothing at {address}.")


def position_of(jaxpr: Jaxpr, address: _Address) -> int:
    """The index of the equation that follows a definition, or that holds a use."""
    atom = atom_at(jaxpr, address)
    if isinstance(address, UseAddress):
        return address.eqn
    return max(DataFlow.of(jaxpr).definitions[atom][0] + 1, 0)


def _ends(start: _Address, neighbours: Callable[[_Address], list[_Address]]) -> list[_Address]:
    """The addresses that can be reached from `start`, and that are their own neighbours."""
    seen, stack, ends = set(), [start], []
    while stack:
        if (at := stack.pop()) not in seen:
            seen.add(at)
            stack += reversed(near := neighbours(at))
            ends += [at] * (at in near)
    return ends


def _copies_input(body: Body, i: int) -> bool:
    return body.kind != "map" and not (body.kind == "step" and i >= body.carry.stop)


def _copies_results(body: Body) -> bool:
    return body.kind != "map" and not body.repeats


def _result(path: BodyPath, at: BodyAddress, body: Body, i: int) -> UseAddress:
    return UseAddress((*path, at), len(_jax.parts(body.jaxpr)[0].eqns), i)


# A loop's carry is described by how many steps are `done`, which is None for any number.


def _steps(eqn: Any) -> range | None:
    how = higher_order(eqn.primitive)
    return how.steps(eqn.params) if isinstance(how, Scan | While) else None


def _length(eqn: Any) -> int | None:
    steps = _steps(eqn)
    return len(steps) if steps is not None and len(bodies_of(eqn)) == 1 else None


def steps_before(eqn: Any, step: int | None) -> int | None:
    """How many steps run before this one, if known. A negative one counts from a `scan`'s end."""
    steps, length = _steps(eqn), _length(eqn)
    if step is None or steps is None:
        return None
    if not (step >= 0 if length is None else -length <= step < length):
        has = "no known length" if length is None else f"{length} steps"
        raise UsageError(
            f"The `{eqn.primitive.name}` at {_jax.user_line(eqn)} has {has}, so it has no step "
            f"{step}."
        )
    return steps.index(step % length if length else step)


def _carried_to(path: BodyPath, i: int, eqn: Any, slot: int, done: int | None) -> list[_Address]:
    """The variables that hold one element of a loop's carry."""
    steps, length = _steps(eqn), _length(eqn)
    result: list[_Address] = [ValueAddress(path, eqn.outvars[slot])]
    if length is not None and (done == length or not length):
        return result
    step = None if done is None or steps is None else steps[done]
    inputs = [
        ValueAddress(
            (*path, BodyAddress(i, number, step)),
            _jax.parts(body.jaxpr)[0].invars[body.carry[slot]],
        )
        for number, body in enumerate(bodies_of(eqn))
    ]
    return [*inputs, *(result if done is None or length is None else ())]


def _carried_from(path: BodyPath, i: int, eqn: Any, slot: int, done: int | None) -> list[_Address]:
    """The uses that give one element of a loop's carry its value."""
    steps, bodies = _steps(eqn), bodies_of(eqn)
    first = UseAddress(path, i, bodies[-1].operands[bodies[-1].carry[slot]])
    if done == 0:
        return [first]
    step = None if done is None or steps is None else steps[done - 1]
    later = _result(path, BodyAddress(i, len(bodies) - 1, step), bodies[-1], slot)
    return [first, later] if step is None else [later]
