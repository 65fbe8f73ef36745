"""Gives a custom inverse the right derivatives, even if it searches for its answer.

The derivative of a bisection is zero, or that of its bracket, and no look at its code can tell it
from a formula with cases. So only an inverse that makes no decision at all is differentiated as it
is written without more ado. Any other gets its derivatives from the function's own slopes, by the
implicit function theorem. Where that takes a large Jacobian, the written derivative is used if it
passes a check against those slopes, and is NaN if not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from .. import _compat
from .._compat import Jaxpr
from .._errors import NonInvertibleError
from .._interpreter.derivatives import is_inexact, partial_vjp
from . import matrices
from .blocks import Blocks, pick
from .rounding import as_solution, is_tracking

_COMPARISONS = ("lt", "le", "gt", "ge", "sign")
# These decide too, as does any operation that turns floats into booleans or integers.
_DECISIONS = {
    *("sign", "abs", "max", "min", "clamp", "floor", "ceil", "round", "rem", "copysign"),
    *("reduce_max", "reduce_min", "cummax", "cummin", "sort", "top_k", "nextafter"),
    *("reduce_precision", "stop_gradient", "while", "pure_callback"),
}
_HAVE_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", "custom_linear_solve")
# A Jacobian with blocks of this many unknowns is cheap.
FEW_UNKNOWNS = 64
_MANY_COMPARISONS = 16
# How far a written derivative may be off before it is taken for that of a search.
_SLACK = 0.05


def decides(jaxpr: Jaxpr) -> bool:
    """Whether its results are not a smooth function of its inputs, by construction."""
    for eqn in _compat.parts(jaxpr)[0].eqns:
        name, bodies = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
        if name in _HAVE_DERIVATIVES:
            continue
        discrete = name in _DECISIONS or not (bodies or _has_floats(eqn.outvars))
        if (discrete and eqn.outvars and _has_floats(eqn.invars)) or any(map(decides, bodies)):
            return True
    return False


def iterates(jaxpr: Jaxpr) -> bool:
    """Whether its written derivative is not worth a try, however large the Jacobian is."""
    return _comparisons(jaxpr) >= _MANY_COMPARISONS


def is_flat(jaxpr: Jaxpr, count: int) -> bool:
    """Whether no output has a derivative in the last `count` inputs, as with a look-up."""
    variables = _compat.parts(jaxpr)[0].invars
    inputs = [i >= len(variables) - count and _has_floats([v]) for i, v in enumerate(variables)]
    try:
        return (
            any(inputs) and bool(jaxpr.out_avals) and not any(_compat.has_tangents(jaxpr, inputs))
        )
    except (ValueError, NotImplementedError):
        return True


def _comparisons(jaxpr: Jaxpr) -> int:
    total = 0
    for eqn in _compat.parts(jaxpr)[0].eqns:
        name = eqn.primitive.name
        if name in _COMPARISONS:
            total += _has_floats(eqn.invars)
        elif name not in _HAVE_DERIVATIVES and _has_floats(eqn.outvars):
            inner = sum(map(_comparisons, jaxprs_in_params(eqn.params)))
            loops = name in ("while", "pure_callback") or (name == "scan" and inner)
            total += _MANY_COMPARISONS if loops else inner
    return total


def _has_floats(variables: Sequence[Any]) -> bool:
    return any(jnp.issubdtype(getattr(v.aval, "dtype", bool), jnp.floating) for v in variables)


def slopes_agree(
    f: Callable[..., Any], inverse: Callable[..., Any], xs: Sequence[Any], ys: Sequence[Any]
) -> Any:
    """Whether the Jacobians of two flat functions undo each other, along one fixed direction."""
    rng = np.random.default_rng(0)

    def along(x: Any) -> Any:
        if not is_inexact(x):
            return np.zeros(x.shape, jax.dtypes.float0)
        return jnp.zeros_like(x) + rng.uniform(1, 2, x.shape[-2:]).astype(x.dtype)

    (found, back), (made, forth) = partial_vjp(inverse, ys), partial_vjp(f, xs)
    direction = list(map(along, found))
    between = [along(y) if ct is None else ct for y, ct in zip(made, back(direction), strict=True)]
    pairs = zip(direction, forth(between), strict=True)
    return ~jnp.stack([(abs(b - a) > _SLACK * a).any() for a, b in pairs if b is not None]).any()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_slopes_if(failure: str, ok: Any, x: Any) -> Any:
    """`x`, whose derivative is NaN unless `ok`. If none is taken, `ok` is not even computed."""
    return x


@with_slopes_if.defjvp
def _slopes_if(failure: str, primals: Any, tangents: Any) -> Any:
    ok, x = primals
    _compat.check_under_checkify(ok, failure)
    return with_slopes_if(failure, ok, x), tangents[1] * jnp.where(ok, 1, jnp.nan).astype(x.dtype)


def as_root(f: Callable[[Any], Any], blocks: Blocks, x: Any) -> Any:
    """`x`, with the derivatives that it has as a root of `f`."""

    def solve(linear: Callable[[Any], Any], y: Any) -> Any:
        pairs = zip(blocks.groups, blocks.jacobians(linear, jnp.zeros_like(x)), strict=True)
        return blocks.by_column(
            [matrices.factor(a).solve(pick(y, group.rows)[..., None]) for group, a in pairs]
        )

    if is_tracking():  # Errors do not pass through a search either.
        return as_solution(x, lambda x: solve(*jax.linearize(f, x)[::-1]))
    return lax.custom_root(f, x, lambda f, x: x, solve)


@jax.custom_jvp
def only_slopes(x: Any) -> Any:
    """Zero, with the derivatives of `x`. Unless one is taken, `x` is not even computed."""
    return jnp.zeros_like(x)


only_slopes.defjvp(lambda primals, tangents: (only_slopes(*primals), *tangents))


def without_slopes(inputs: Any, dtype: Any, reason: str) -> Any:
    """Zero, which refuses to be differentiated in these inputs."""
    zero = jax.custom_jvp(lambda inputs: jnp.zeros((), dtype))

    @zero.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise NonInvertibleError(reason)

    return zero(inputs)
