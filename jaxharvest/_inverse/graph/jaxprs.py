"""Two things that every layer does with jaxprs: searching them, and making one of a closure."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from ... import _jax
from ..._interpreter import trace_trees
from ..._jax import Jaxpr
from ..._program import inner_jaxprs


def all_equations(eqns: Iterable[Any]) -> Iterator[Any]:
    """These equations, and those in their bodies at any depth."""
    for eqn in eqns:
        yield eqn
        for body in inner_jaxprs(eqn):
            yield from equations_in(body)


def equations_in(jaxpr: Jaxpr) -> Iterator[Any]:
    """The equations of a jaxpr, open or closed, at any depth."""
    return all_equations(_jax.parts(jaxpr)[0].eqns)


class Closure(NamedTuple):
    """A traced function. Its jaxpr takes the `consts` that it closes over, then its arguments."""

    jaxpr: Jaxpr
    consts: list[Any]
    out_tree: Any

    @staticmethod
    def of(f: Callable[..., Any], *args: Any) -> "Closure":
        """Traces `f` on the types of these pytrees."""
        leaves, tree = jax.tree.flatten(args)
        closed, out_tree = trace_trees(f, tree, [jax.typeof(x) for x in leaves])
        return Closure(*_jax.hoist_consts(closed), out_tree)

    def evaluate(self, *consts_and_leaves: Any) -> list[Any]:
        return _jax.evaluate(self.jaxpr, *consts_and_leaves)
