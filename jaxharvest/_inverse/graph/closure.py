"""A traced function, with what it closes over as data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ... import _jax
from ..._interpreter import trace_trees
from ..._jax import Jaxpr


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
