"""Gives a solution that a loop found the derivatives that its equation implies, of any order."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ..._base import usual_promotion
from ..._jax import Jaxpr
from ..._program import equations_in
from ..graph.closure import Closure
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
            return f(x, _with(values, changed))

        with usual_promotion():  # A rule is traced after the inversion has returned.
            _, drift = jax.jvp(moved, ({i: values[i] for i in moving},), (moving,))
            return x, solve(x, values, drift)

    solution.defjvp(rule, symbolic_zeros=True)
    return solution(lax.stop_gradient(x), list(values))


def in_reverse(f: Equation, solve: Callable[..., Any], x: Any, values: Sequence[Any]) -> Any:
    """`implicit`, if `f` has a `custom_vjp`. JAX cannot `vmap` a JVP rule that holds its JVP."""
    solution = jax.custom_vjp(lambda x, values: x)

    def forward(x: Any, given: Any) -> tuple[Any, Any]:
        values = [own.value for own in given]
        moving = {i: own.value for i, own in enumerate(given) if own.perturbed}
        x = solution(x.value, values)
        return x, (x, values, {i: own for i, own in moving.items() if _moves(own)})

    def backward(saved: Any, cotangent: Any) -> tuple[None, list[Any]]:
        x, values, moving = saved
        if isinstance(cotangent, SymbolicZero):
            return None, [None] * len(values)
        with usual_promotion():
            drift, pull = jax.vjp(lambda changed: f(x, _with(values, changed)), moving)
            (pulled,) = pull(jax.vjp(lambda d: solve(x, values, d), drift)[1](cotangent)[0])
        return None, [pulled.get(i) for i in range(len(values))]

    solution.defvjp(forward, backward, symbolic_zeros=True)
    return solution(lax.stop_gradient(x), list(values))


def _with(values: Sequence[Any], changed: dict[int, Any]) -> list[Any]:
    return [changed.get(i, value) for i, value in enumerate(values)]


def log_det_in_reverse(measured: Equation, f: Equation) -> Any:
    """Gives a log-determinant derivatives in both modes, although `f` has a `custom_vjp`.

    For `[block, column]` unknowns, `measured` returns that of each block, and then the value and
    the Jacobians of `f`. Only the sum over blocks gets its derivative. That is a sum of derivatives
    of pullbacks of `f`, which forward mode can take where a loop stops reverse mode.
    """

    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        (x, values), (log_dets, near) = primals, measured(*primals)
        moving = {i: t for i, t in enumerate([*tangents[1], tangents[0]]) if _moves(t)}

        def pulled(g: Equation, x: Any, weights: Any) -> Any:
            def moved(changed: dict[int, Any]) -> Any:
                *others, own = _with([*values, x], changed)
                return g(own, others)

            return jax.vjp(moved, {i: [*values, x][i] for i in moving})[1](weights)[0]

        def column(probe: Any, weights: Any) -> Any:
            return jax.jvp(lambda x: pulled(f, x, weights), (x,), (jnp.zeros_like(x) + probe,))[1]

        def by_columns() -> Any:
            probes, inverses = jnp.eye(x.shape[1], dtype=x.dtype), jnp.linalg.inv(near[1])
            return jax.tree.map(lambda g: g.sum(0), jax.vmap(column, (0, 1))(probes, inverses))

        with usual_promotion():
            traced = None
            with contextlib.suppress(TypeError):
                traced = Closure.of(by_columns)
            if traced and can_run(traced.jaxpr):
                gradients = traced.out_tree.unflatten(traced.evaluate(*traced.consts))
            else:  # The rule of `f` calls `f` again, as an adjoint method does.
                gradients = pulled(lambda *args: measured(*args)[0], x, jnp.ones_like(log_dets))
            total = sum((gradients[i] * t).sum().astype(x.dtype) for i, t in moving.items())
            change = jnp.zeros_like(log_dets) + total / log_dets.size
        return (log_dets, near), (change, jax.tree.map(jnp.zeros_like, near))

    wrapped = jax.custom_jvp(measured)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def can_run(jaxpr: Jaxpr) -> bool:
    """Not if it differentiates a `custom_vjp` in forward mode, which JAX traces all the same."""
    return not any(eqn.primitive.name == "custom_lin" for eqn in equations_in(jaxpr))


def _moves(tangent: Any) -> bool:
    if isinstance(tangent, SymbolicZero):
        return False
    return jnp.issubdtype(jax.typeof(tangent).dtype, jnp.inexact)  # It may be a Python number.
