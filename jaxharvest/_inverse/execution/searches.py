"""Gives a custom inverse the right derivatives, even if it searches for its answer.

The derivative of a bisection is zero, or that of its bracket, and no look at its code can tell it
from a formula with cases. So only an inverse that makes no decision at all is differentiated as it
is written without more ado. Any other gets its derivatives from the function's own slopes, by the
implicit function theorem. Where their Jacobian is large, the written derivative serves as a first
guess. Only where there is no square one is it used as it is, if it passes a check, and NaN if not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._base import NonInvertibleError
from ..._interpreter import is_inexact, partial_vjp
from ..._jax import Jaxpr
from ..._program import has_custom_rule, inner_jaxprs
from ..facts.precision import operand_roundoff, roundoff
from ..graph.graph import Graph, is_float
from . import matrices, refinement
from .blocks import Blocks, pick
from .implicit import implicit
from .rounding import as_solution, is_tracking

# These decide, as does any operation that turns floats into booleans or integers.
_DECISIONS = {
    *("sign", "abs", "max", "min", "clamp", "floor", "ceil", "round", "rem", "copysign"),
    *("reduce_max", "reduce_min", "cummax", "cummin", "sort", "top_k", "nextafter"),
    *("reduce_precision", "stop_gradient", "while", "pure_callback"),
}
# A Jacobian with blocks of this many unknowns is cheap.
FEW_UNKNOWNS = 64


def decides(jaxpr: Jaxpr) -> bool:
    """Whether its results are not a smooth function of its inputs, by construction."""
    inner = _jax.parts(jaxpr)[0]
    # log|x| is smooth wherever it is finite, and most log-determinants hold one.
    others = [eqn.invars for eqn in inner.eqns if eqn.primitive.name != "log"]
    used = {id(var) for own in (*others, inner.outvars) for var in own}
    for eqn in inner.eqns:
        name, bodies = eqn.primitive.name, inner_jaxprs(eqn)
        if _has_own_derivative(eqn) or (name == "abs" and id(eqn.outvars[0]) not in used):
            continue
        discrete = name in _DECISIONS or not (bodies or _has_floats(eqn.outvars))
        if (discrete and eqn.outvars and _has_floats(eqn.invars)) or any(map(decides, bodies)):
            return True
    return False


def iterates(jaxpr: Jaxpr) -> bool:
    """Whether it decides in a loop or a callback, which makes its derivative a poor guess."""
    for eqn in _jax.parts(jaxpr)[0].eqns:
        name, bodies = eqn.primitive.name, inner_jaxprs(eqn)
        if _has_own_derivative(eqn) or not _has_floats(eqn.outvars):
            continue
        test = decides if name == "scan" else iterates
        if name in ("while", "pure_callback") or any(map(test, bodies)):
            return True
    return False


def _has_own_derivative(eqn: Any) -> bool:
    return has_custom_rule(eqn.primitive) or eqn.primitive is lax.linear_solve_p


def is_flat(jaxpr: Jaxpr, count: int) -> bool:
    """Whether no output has a derivative in the last `count` inputs, as with a look-up."""
    variables = _jax.parts(jaxpr)[0].invars
    inputs = [i >= len(variables) - count and _has_floats([v]) for i, v in enumerate(variables)]
    try:
        return any(inputs) and bool(jaxpr.out_avals) and not any(_jax.has_tangents(jaxpr, inputs))
    except (ValueError, NotImplementedError):
        return True


def _has_floats(variables: Sequence[Any]) -> bool:
    return any(jnp.issubdtype(getattr(v.aval, "dtype", bool), jnp.floating) for v in variables)


def tolerance_of(graph: Graph) -> Any:
    """The relative error that rounding may leave in a product with its Jacobian."""
    made = [(op, var.dtype) for op in graph.ops for var in op.outs if var.live and is_float(var)]
    products = {(op.params["precision"], dtype) for op, dtype in made if "precision" in op.params}
    errors = [operand_roundoff({"precision": precision}, dtype) for precision, dtype in products]
    errors += {roundoff(dtype) for _, dtype in made}
    widest = jnp.result_type(np.float32, *(var.dtype for var in graph.outputs))
    least = float(jnp.finfo(widest).eps) ** (2 / 3)
    return functools.reduce(jnp.maximum, (4 * error for error in errors), least)


def slopes_agree(
    f: Callable[..., Any],
    inverse: Callable[..., Any],
    xs: Sequence[Any],
    ys: Sequence[Any],
    tolerance: Any,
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
    slack = jnp.sqrt(tolerance) / 2  # Ill-conditioning magnifies the rounding of both.
    return ~jnp.stack([(abs(b - a) > slack * a).any() for a, b in pairs if b is not None]).any()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_slopes_if(failure: str, ok: Any, x: Any) -> Any:
    """`x`, whose derivative is NaN unless `ok`. If none is taken, `ok` is not even computed."""
    return x


@with_slopes_if.defjvp
def _slopes_if(failure: str, primals: Any, tangents: Any) -> Any:
    ok, x = primals
    _jax.check_under_checkify(ok, failure)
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


def as_wide_root(
    f: Callable[[Any], Any],
    written: Callable[[Any], Any],
    x: Any,
    y: Any,
    tolerance: Any,
    failure: str,
) -> Any:
    """`x`, with the derivatives that `f(x) == y` implies. Those of `written` are a first guess."""
    (forth, own), (back, theirs) = _closure_of(f, x), _closure_of(written, y)

    def residual(x: Any, values: Sequence[Any]) -> Any:
        return values[0] - _jax.evaluate(forth, *values[2 : 2 + len(own)], x)[0]

    def solve(x: Any, values: Sequence[Any], drift: Any) -> Any:
        y, tolerance, *consts = lax.stop_gradient(values)
        _, slopes = jax.linearize(lambda x: -residual(x, values), x)
        try:
            _, pull = jax.vjp(lambda y: _jax.evaluate(back, *consts[len(own) :], y)[0], y)
        except (ValueError, NotImplementedError):
            _, pull = jax.vjp(lambda y: y, y)
        solved = functools.partial(refinement.solve, slopes, lambda v: pull(v)[0], tolerance)
        # A check cannot depend on a tangent. This solve is dead code unless `checkify` reads it.
        _jax.check_under_checkify(jnp.isfinite(solved(jnp.ones_like(y))).all(), failure)
        return solved(drift)

    values = [y, tolerance, *own, *theirs]
    if is_tracking():
        return as_solution(x, lambda x: solve(x, values, residual(x, values)))
    return implicit(residual, solve, x, values)


def _closure_of(f: Callable[[Any], Any], x: Any) -> tuple[Jaxpr, list[Any]]:
    """A rule for derivatives runs late, so what `f` closes over must be passed to it."""
    return _jax.hoist_consts(_jax.trace(lambda x: [f(x)], [jax.typeof(x)]))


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
