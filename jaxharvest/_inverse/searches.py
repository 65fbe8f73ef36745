"""A custom inverse that searches for its answer has no useful derivative of its own.

That of a bisection is zero, and a `while_loop` has none in reverse mode. The function's own slopes
stand in for it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from .. import _compat
from .._compat import Jaxpr
from .._errors import NonInvertibleError
from . import matrices
from .blocks import Blocks, pick

_COMPARISONS = ("lt", "le", "gt", "ge", "sign")
_HAVE_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", "custom_linear_solve")
# A formula with cases has a few comparisons. A bisection that is written out has one for each bit.
_MANY = 16


def searches(jaxpr: Jaxpr) -> bool:
    return _comparisons(jaxpr) >= _MANY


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
            iterates = name in ("while", "pure_callback") or (name == "scan" and inner)
            total += _MANY if iterates else inner
    return total


def _has_floats(variables: Sequence[Any]) -> bool:
    return any(jnp.issubdtype(getattr(v.aval, "dtype", bool), jnp.floating) for v in variables)


def as_root(f: Callable[[Any], Any], blocks: Blocks, x: Any) -> Any:
    """`x`, with the derivatives that it has as a root of `f`."""

    def solve(linear: Callable[[Any], Any], y: Any) -> Any:
        pairs = zip(blocks.groups, blocks.jacobians(linear, jnp.zeros_like(x)), strict=True)
        return blocks.by_column(
            [matrices.factor(a).solve(pick(y, group.rows)[..., None]) for group, a in pairs]
        )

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
