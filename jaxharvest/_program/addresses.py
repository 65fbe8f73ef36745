"""Addresses of the places in a nested jaxpr. They are hashable, and hold no values."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from jax.extend.core import Literal


class BodyAddress(NamedTuple):
    """One body of the equation with the index `eqn`, or one step of it if that is a loop.

    Attributes:
        body: Its index among `bodies_of` the equation.
        step: The index of the step, or None for every step. In a `scan` it may be negative.
    """

    eqn: int
    body: int = 0
    step: int | None = None


# The bodies that lead from the outermost jaxpr to an inner one.
BodyPath = tuple[BodyAddress, ...]


class EquationAddress(NamedTuple):
    """The equation with the index `eqn`, in the jaxpr at the end of `path`."""

    path: BodyPath
    eqn: int


def key_of(atom: Any) -> Hashable:
    """What identifies a variable or a literal. A closed-over array may be an unhashable literal."""
    return id(atom.val) if type(atom) is Literal else atom


def variables(atoms: Iterable[Any]) -> list[Any]:
    """The atoms that are not literals."""
    return [atom for atom in atoms if type(atom) is not Literal]
