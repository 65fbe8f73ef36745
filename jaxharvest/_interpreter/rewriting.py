"""Traces a new body from an old one, once for as long as the old one lives."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from .. import _jax
from .._jax import Aval, Jaxpr


class RewrittenBody(NamedTuple):
    """A rewritten jaxpr, and the tree of its results."""

    jaxpr: Jaxpr
    out_tree: Any

    def unflatten(self, outs: Sequence[Any]) -> Any:
        return jax.tree.unflatten(self.out_tree, outs)


def rewrite(f: Callable[..., Any], jaxpr: Jaxpr, static: Hashable, *args: Any) -> RewrittenBody:
    """Traces `f(jaxpr, static, *args)`, where `args` are pytrees of values or of their types.

    The result lives as long as `jaxpr` does. So a body is traced once however often it is
    called, and JAX, which caches by jaxpr, compiles it no more often than the original.
    """
    leaves, tree = jax.tree.flatten(args)
    return _rewrite(jaxpr, f, static, tree, tuple(map(_jax.type_of, leaves)))


@_jax.weak_cache
def _rewrite(
    jaxpr: Jaxpr, f: Callable[..., Any], static: Hashable, tree: Any, avals: tuple[Aval, ...]
) -> RewrittenBody:
    return trace_trees(functools.partial(f, jaxpr, static), tree, avals, like=jaxpr)


def trace_trees(
    f: Callable[..., Any], tree: Any, avals: Sequence[Aval], like: Jaxpr = None
) -> RewrittenBody:
    """Traces a function of pytrees, whose arguments have this structure and these leaves."""
    out_trees = []

    def flat(*leaves: Any) -> list[Any]:
        outs, out_tree = jax.tree.flatten(f(*jax.tree.unflatten(tree, leaves)))
        out_trees.append(out_tree)
        return outs

    return RewrittenBody(_jax.trace(flat, avals, like), out_trees[0])


def in_avals(jaxpr: Jaxpr) -> list[Aval]:
    return [v.aval for v in _jax.parts(jaxpr)[0].invars]
