"""Gives a solution that a loop found the derivatives that its equation implies, of any order."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ..._base import usual_promotion
from .rounding import as_solution, is_tracking

# From the solution and the equation's other values.
Equation = Callable[[Any, Sequence[Any]], Any]


def root(f: Equation, slope: Equation, x: Any, y: Any, values: Sequence[Any]) -> Any:
    """`x`, where `f(x, values) == y` holds element by element."""
    if is_tracking():
        return as_solution(x, lambda x: (y - f(x, values)) / slope(x, values))
    return implicit(
        lambda x, values: values[0] - f(x, values[1:]),
        lambda x, values, drift: drift / slope(x, values[1:]),
        x,
        [y, *values],
    )


def fixed_point(
    f: Equation,
    repeat: Callable[[Callable[[Any], Any], Any, Sequence[Any]], Any],
    x: Any,
    values: Sequence[Any],
) -> Any:
    """`x`, where `f(x, values) == x`.

    `repeat(g, start, values)` iterates an affine function to its fixed point. Its slopes are those
    of `f`, or their transpose.
    """

    def solve(x: Any, values: Sequence[Any], drift: Any) -> Any:
        _, slopes = jax.linearize(lambda x: f(x, values), x)

        def iterate(matvec: Any, b: Any) -> Any:
            return repeat(lambda v: b + (v - matvec(v)), b, lax.stop_gradient(values))

        return lax.custom_linear_solve(lambda v: v - slopes(v), drift, iterate, iterate)

    if is_tracking():
        return as_solution(x, lambda x: solve(x, values, f(x, values) - x))
    return implicit(f, solve, x, values)


def implicit(f: Equation, solve: Callable[..., Any], x: Any, values: Sequence[Any]) -> Any:
    """`solve` takes the change in `f` at a fixed `x` to the change in `x`."""
    solution = jax.custom_jvp(lambda x, values: x)

    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        x, values = solution(*primals), primals[1]
        # A zero times an infinite slope would be NaN, so only what moves is differentiated.
        moving = {i: t for i, t in enumerate(tangents[1]) if _moves(t)}

        def moved(changed: dict[int, Any]) -> Any:
            return f(x, [changed.get(i, value) for i, value in enumerate(values)])

        with usual_promotion():  # A rule is traced after the inversion has returned.
            _, drift = jax.jvp(moved, ({i: values[i] for i in moving},), (moving,))
            return x, solve(x, values, drift)

    solution.defjvp(rule, symbolic_zeros=True)
    return solution(lax.stop_gradient(x), list(values))


def _moves(tangent: Any) -> bool:
    if isinstance(tangent, SymbolicZero):
        return False
    return jnp.issubdtype(jax.typeof(tangent).dtype, jnp.inexact)  # It may be a Python number.
