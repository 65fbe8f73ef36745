"""Checks what a user's handler returns, and gives it the types that the program needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from .. import _jax
from .._base import HandlerError, caller
from .._interpreter import as_jax_array
from .._jax import Aval
from .._runtime import conform, describe, number_fits


class Equation(NamedTuple):
    """A primitive with its parameters and operand types. A handler is traced once for each."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    avals: tuple[Aval, ...]

    def __str__(self) -> str:
        return f"A handled `{self.primitive.name}`"


def varies(equation: Equation) -> HandlerError:
    return HandlerError(
        f"{equation} gives the state a value for each device of a `shard_map`, but there is one "
        "state. Reduce it with `jax.lax.psum` or `pmax`, on a path that every device takes, or put "
        f"`handle` inside the `shard_map`. (Called at {caller()}.)"
    )


def misfit(equation: Equation, complaint: str) -> HandlerError:
    return HandlerError(
        f"The handler of `{equation.primitive.name}` {complaint}. (Called at {caller()}.)"
    )


def _arrays(equation: Equation, leaves: Sequence[Any]) -> list[Any]:
    for leaf in leaves:
        if not jax.extend.core.valid_jaxtype(leaf):
            raise misfit(equation, f"must return arrays, but returns {leaf!r:.60}")
    return list(map(as_jax_array, leaves))


def checked_results(equation: Equation, results: Any) -> list[Any]:
    primitive = equation.primitive
    is_list = primitive.multiple_results and isinstance(results, list | tuple | None)
    outs = _arrays(equation, (results or []) if is_list else [results])
    try:
        avals, _ = primitive.abstract_eval(*equation.avals, **dict(equation.params))
    except NotImplementedError:  # Such a primitive can be bound, but not traced.
        return outs
    avals = list(avals) if primitive.multiple_results else [avals]
    if [(a.shape, a.dtype) for a in avals] != [(x.shape, x.dtype) for x in outs]:
        want, got = (describe(jax.tree.structure(xs), xs) for xs in (avals, outs))
        raise misfit(equation, f"returns {got}, but the rest of the program needs {want}")
    return list(map(conform, outs, avals))


def checked_state(equation: Equation, before: Any, after: Any) -> Any:
    tree: Any
    (olds, tree), (news, new_tree) = jax.tree.flatten(before), jax.tree.flatten(after)
    for old, new in zip(olds, news, strict=False):
        if not number_fits(new, old.dtype) and not jax.typeof(old).weak_type:
            raise misfit(equation, f"returns {new}, which overflows its state's {old.dtype}")
    news = _arrays(equation, news)

    def dtype(old: Any, new: Any) -> Any:
        """The state's next dtype, where a weak type gives way. None if they conflict."""
        if old.dtype == new.dtype or not (jax.typeof(old).weak_type or jax.typeof(new).weak_type):
            return old.dtype if old.dtype == new.dtype else None
        result = jnp.result_type(old, new)
        return result if jax.typeof(old).weak_type or result == old.dtype else None

    pairs = list(zip(olds, news, strict=False))
    if tree != new_tree or any(a.shape != b.shape or dtype(a, b) is None for a, b in pairs):
        raise misfit(
            equation,
            f"gets the state {describe(tree, olds)} but returns {describe(new_tree, news)}. A loop "
            "carries the state, so its types cannot change",
        )
    if any(not _jax.varying(new) <= _jax.varying(old) for old, new in pairs):
        raise varies(equation)

    def settled(old: Any, new: Any) -> Any:
        if jax.typeof(old) == jax.typeof(new):
            return new
        weak = jax.typeof(old).weak_type and jax.typeof(new).weak_type
        aval = jax.typeof(old).update(dtype=dtype(old, new), weak_type=weak)
        return conform(_jax.convert(new, aval.dtype, weak), aval)

    return jax.tree.unflatten(tree, [settled(old, new) for old, new in pairs])
