"""Estimates how far rounding may have moved a value, for guards that must not compare exactly.

`tracked` traces a function and evaluates it with an error for each element (`propagation.py`).
Inside it, `exact`, `snapped`, `as_computed` and `as_solution` set or read those errors. Anywhere
else they return their argument.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ... import _jax
from ..._base import Setting
from ..._interpreter import trace_trees
from ..facts import propagation
from ..facts.precision import own_roundoff
from ..facts.propagation import mark_p
from ..graph.closure import Closure
from ..graph.graph import Var, is_float
from ..lowering.effects import muted

_TRACKING = contextvars.ContextVar("tracking", default=False)


def is_tracking() -> bool:
    return _TRACKING.get()


def tracked(f: Callable[[], Any], products: bool = True) -> tuple[Any, Any]:
    """The results of `f`, and the rounding error of each. Neither has derivatives.

    What `f` closes over is taken as exact. Unless `products`, so are the operands of matrix
    products, which an accelerator rounds.
    """
    return _tracked(f, products)[:2]


def _tracked(f: Callable[[], Any], products: bool) -> tuple[Any, Any, Any]:
    with Setting(_TRACKING, True):
        jaxpr, consts, tree = _staged(f)
    pairs = propagation.evaluate(jaxpr, [(x, None) for x in consts], products)
    values, errors = [x for x, _ in pairs], [propagation.error_of(pair) for pair in pairs]
    return tree.unflatten(values), tree.unflatten(errors), jaxpr


def explains(f: Callable[[], Any], sizes: Any) -> Any:
    """Whether rounding explains that the results of `f` are not zero, for each element.

    Near a pole or a saturation an estimate may be huge, and says nothing. So a result must also
    agree with zero to half the digits of the coarsest operation, relative to `sizes`.
    """
    values, errors, jaxpr = _tracked(f, True)
    cap, sizes = jnp.sqrt(2 * propagation.coarsest(jaxpr.eqns)), lax.stop_gradient(sizes)
    return jax.tree.map(
        lambda x, e, size: abs(x) <= jnp.minimum(e, cap * size), values, errors, sizes
    )


def second_opinion(ok: Any, settled: Any, f: Callable[[], Any]) -> Any:
    """`ok | f()`, but `f` runs only if some element is neither `ok` nor `settled`."""
    doubts = ~jnp.all(ok | settled)
    if not isinstance(doubts, jax.core.Tracer):
        return ok | f() if doubts else ok
    jaxpr, consts, _ = _staged(f)
    (verdict,) = (v.aval for v in jaxpr.outvars)
    axes = _jax.varying(verdict) | _jax.varying(doubts)

    def ask(state: Any) -> Any:
        # Unless the work depends on the state, XLA moves it out of the loop, where it always runs.
        tied = [
            lax.optimization_barrier((x, state[0]))[0]
            if is_float(aval := jax.typeof(x)) and _jax.varying(aval) >= axes
            else x
            for x in consts
        ]
        return jnp.zeros_like(state[0]), state[1] | _jax.evaluate(jaxpr, *tied)[0]

    # Under `vmap` a `cond` would run both branches. A loop runs only if some lane needs it.
    start = _jax.vary(doubts, axes), _jax.vary(jnp.asarray(ok), axes)
    return lax.while_loop(lambda state: state[0], ask, start)[1]


def _staged(f: Callable[[], Any]) -> Closure:
    """Traces `f`, which repeats work that has been done, without its effects or derivatives."""
    closed, tree = trace_trees(lambda: jax.tree.map(jnp.asarray, f()), jax.tree.structure(()), [])
    closed = muted(closed) if closed.effects else closed
    jaxpr, consts = _jax.hoist_consts(_jax.prune(closed))
    still = [lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in consts]
    return Closure(_jax.parts(jaxpr)[0], still, tree)


def _marked(kind: str, x: Any, size: tuple[float, ...] = ()) -> Any:
    return mark_p.bind(jnp.asarray(x), kind=kind, size=size) if is_tracking() else x


# `x`, taken to have no error.
exact = functools.partial(_marked, "exact")
# `x`, or zero if rounding explains that it is not.
snapped = functools.partial(_marked, "snap")


def growth(old: Any, new: Any) -> Any:
    """The factor by which a value has grown, which is at least 1."""
    return exact(jnp.maximum(jnp.nan_to_num(abs(new / old), posinf=1), 1))


def as_edited(x: Any, edited: Any) -> Any:
    """`x`, with the error that an edit gives it beyond its `growth`, if that is the larger."""
    if not is_float(x):
        return x
    edited = jnp.where(jnp.isfinite(edited), edited / growth(x, edited), x)
    return _marked("widest", jnp.stack([x, edited]))[0]


def as_computed(x: Any, var: Var) -> Any:
    """`x`, with the error that the function itself made when it computed this variable."""
    op = var.producer
    if not (is_tracking() and op and var.dtype is not None and is_float(var)):
        return x
    size = own_roundoff(op.name, op.params, var.dtype, op.ins[0].dtype if op.ins else None)
    return _marked("rounded", x, (size, float(jnp.finfo(var.dtype).tiny))) if size else x


def as_solution(x: Any, correction: Callable[[Any], Any]) -> Any:
    """`x`, with the error that it has as the solution of an equation.

    `correction` takes a point to the Newton step from it, which carries the errors of every term.
    """
    if not is_tracking():
        return x
    x = exact(x)
    return x + _marked("correction", correction(x)).astype(x.dtype)
