"""Gives a custom inverse the right derivatives, even if it searches for its answer.

Autodiff through a bisection gives zero, or the derivative of its bracket, and no look at its code
can tell a bisection from a formula with cases. Nor need a search compare: `tanh(1e9 * d)` is a sign
too. But it has to try the function several times. So an inverse is differentiated as it is written
only if it makes no decision on floats, and does little more work than the function. Any other gets
the derivatives that the function implies, by the implicit function theorem.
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
from ..._jax import Jaxpr
from ..._program import bodies_of, has_custom_rule, inner_jaxprs
from ..execution import matrices
from ..execution.blocks import Blocks, pick
from ..execution.implicit import implicit
from ..execution.rounding import as_solution, is_tracking
from ..facts.precision import epsilon, operand_roundoff, roundoff
from ..graph.closure import Closure
from ..graph.graph import Graph, is_float
from ..graph.primitives import BILINEAR
from . import refinement

# From one vector to another.
Flat = Callable[[Any], Any]

# These make a decision, as does any operation that turns floats into booleans or integers.
_DECISIONS = {
    *("sign", "abs", "max", "min", "clamp", "floor", "ceil", "round", "rem", "copysign"),
    *("reduce_max", "reduce_min", "cummax", "cummin", "sort", "top_k", "nextafter"),
    *("reduce_precision", "stop_gradient", "while", "pure_callback"),
}


# These are linear, as is a product with a constant. So is anything that only moves elements.
_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "convert_element_type", "copy"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "pad", "split"),
    *("slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "scatter-add"),
    *("select_n", "stack", "unstack", "tile", "reshard", "sharding_constraint", "pvary"),
}
# How many nonlinear operations on each element a formula may take beyond those of its function.
SPARE_WORK = 5


def work(jaxpr: Jaxpr, inputs: Sequence[bool], enters_rules: bool = False) -> int:
    """How many numbers its nonlinear operations compute from these inputs.

    What has a custom derivative counts as one operation, unless it `enters_rules`.
    """
    inner, total = _jax.parts(jaxpr)[0], 0
    reached = {id(var) for var, is_used in zip(inner.invars, inputs, strict=True) if is_used}
    for eqn in inner.eqns:
        name, operands = eqn.primitive.name, [id(atom) in reached for atom in eqn.invars]
        if not any(operands):
            continue
        reached.update(map(id, eqn.outvars))
        is_scaled = (name in BILINEAR and not all(operands)) or (name == "div" and not operands[1])
        if (bodies := bodies_of(eqn)) and (enters_rules or not _has_own_derivative(eqn)):
            for body in bodies:
                own = [operands[j] or i in body.carry for i, j in enumerate(body.operands)]
                total += eqn.params.get("length", 1) * work(body.jaxpr, own, enters_rules)
        elif not (name in _LINEAR or is_scaled):
            total += sum(var.aval.size for var in eqn.outvars if _has_floats([var]))
    return total


def decides(jaxpr: Jaxpr) -> bool:
    """Whether it makes a decision on floats, so that its results may not be smooth."""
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


def as_root(f: Flat, blocks: Blocks, x: Any, y: Any) -> Any:
    """`x`, with the derivatives that `f(x) == y` implies, from the dense blocks of the Jacobian.

    A tall block is solved by least squares, which is exact for a tangent along the range of `f`.
    """

    def solve(slopes: Flat, x: Any, drift: Any) -> Any:
        pairs = zip(blocks.groups, blocks.jacobians(slopes, jnp.zeros_like(x)), strict=True)
        return blocks.by_column(
            [matrices.factor(a).solve(pick(drift, group.rows)[..., None]) for group, a in pairs]
        )

    return _as_root(f, x, y, solve)


def as_wide_root(f: Flat, written: Flat, x: Any, y: Any, graph: Graph, name: str) -> Any:
    """Like `as_root`, for a square Jacobian that is too large to build. `graph` is that of `f`.

    The derivative of the `written` inverse is the first guess of an iteration.
    """
    back, consts, _ = Closure.of(written, y)
    failure = (
        f"The derivative of {name} does not undo that of the function, whose Jacobian is too "
        "ill-conditioned to iterate on. Give it a derivative with `jax.custom_jvp`."
    )

    def solve(slopes: Flat, x: Any, drift: Any, y: Any, tolerance: Any, *consts: Any) -> Any:
        try:
            _, pull = jax.vjp(lambda y: _jax.evaluate(back, *consts, y)[0], y)
        except (ValueError, NotImplementedError):
            _, pull = jax.vjp(lambda y: y, y)
        solved = functools.partial(refinement.solve, slopes, lambda v: pull(v)[0], tolerance)
        # A check cannot depend on a tangent. This solve is dead code unless `checkify` reads it.
        _jax.check_under_checkify(jnp.isfinite(solved(jnp.ones_like(y))).all(), failure)
        return solved(drift)

    return _as_root(f, x, y, solve, y, _tolerance(graph), *consts)


def _as_root(f: Flat, x: Any, y: Any, solve: Callable[..., Any], *given: Any) -> Any:
    """`solve(slopes, x, drift, *given)` finds the tangent that `slopes` takes to `drift`."""
    # A JVP rule is traced late, so what `f` closes over must be passed to it as arguments.
    forth, own, _ = Closure.of(f, x)

    def residual(x: Any, values: Sequence[Any]) -> Any:
        return values[0] - _jax.evaluate(forth, *values[1 : 1 + len(own)], x)[0]

    def newton(x: Any, values: Sequence[Any], drift: Any) -> Any:
        _, slopes = jax.linearize(lambda x: -residual(x, values), x)
        return solve(slopes, x, drift, *lax.stop_gradient(values[1 + len(own) :]))

    values = [y, *own, *given]
    if is_tracking():  # Rounding errors do not pass through a search either.
        return as_solution(x, lambda x: newton(x, values, residual(x, values)))
    return implicit(residual, newton, x, values)


def _tolerance(graph: Graph) -> Any:
    """The relative error that rounding may leave in a product with its Jacobian."""
    made = [(op, var.dtype) for op in graph.ops for var in op.outs if var.live and is_float(var)]
    products = {(op.params["precision"], dtype) for op, dtype in made if "precision" in op.params}
    errors = [operand_roundoff({"precision": precision}, dtype) for precision, dtype in products]
    errors += {roundoff(dtype) for _, dtype in made}
    widest = jnp.result_type(np.float32, *(var.dtype for var in graph.outputs))
    least = epsilon(widest) ** (2 / 3)
    return functools.reduce(jnp.maximum, (4 * error for error in errors), least)


def slopes_off_range(f: Flat, written: Flat, root: Any, y: Any) -> Any:
    """Zero, with the derivatives of `written(y) - written(f(root))`, to add to a `root`.

    If `f` has more outputs than inputs, it says nothing of tangents that leave its range. With this
    term a right formula keeps its own derivatives there. Along the range `f(root)` is `y`, so the
    term vanishes to all orders, whatever is written.
    """
    # Both calls see the very same value, so that they make the same decisions.
    beside = written(lax.stop_gradient(y) + only_slopes(f(root)))
    # A wild derivative would not cancel to rounding, and one that is plainly wrong is of no use.
    _, pull = jax.vjp(lambda x: written(y + only_slopes(f(x))), root)
    probe = jnp.zeros_like(root) + np.random.default_rng(0).uniform(1, 2, root.shape)
    is_sane = (abs(lax.stop_gradient(pull(probe.astype(root.dtype))[0]) - probe) < 0.5).all()
    return only_slopes(jnp.where(is_sane, written(y) - beside, 0))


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
