"""A read-only view of a nested jaxpr."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from .. import _jax
from .._base import UsageError
from .._jax import Jaxpr
from .addresses import BodyAddress, BodyPath
from .registry import Body, bodies_of, inner_jaxprs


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


def all_equations(eqns: Iterable[Any]) -> Iterator[Any]:
    """These equations, and those in their bodies at any depth, even unregistered ones."""
    for eqn in eqns:
        yield eqn
        for body in inner_jaxprs(eqn):
            yield from equations_in(body)


def equations_in(jaxpr: Jaxpr) -> Iterator[Any]:
    """The equations of a jaxpr, open or closed, at any depth."""
    return all_equations(_jax.parts(jaxpr)[0].eqns)


def body_at(jaxpr: Jaxpr, at: BodyAddress) -> Body:
    """A body of one of the equations of an open jaxpr."""
    bodies = bodies_of(jaxpr.eqns[at.eqn]) if 0 <= at.eqn < len(jaxpr.eqns) else []
    if not 0 <= at.body < len(bodies) or (at.step is not None and not bodies[at.body].repeats):
        raise UsageError(f"The program has nothing at {at}.")
    return bodies[at.body]
