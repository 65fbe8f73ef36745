"""The gradient method: every slice's effect to first order, from one backward pass."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._interpreter import is_inexact, reshard, spec_of, stage
from .blindness.guards import Guards, changes_integers, raveled, traced_in_shares
from .experiment import Experiment
from .runs import Compiler
from .schedule import SweepRequest


def estimate(
    experiment: Experiment,
    compiler: Compiler,
    request: SweepRequest,
    progress: bool | None,
    change: bool,
) -> Any:
    """Each slice's first-order effect, laid out as the exact sweep is."""
    guards: list[Guards] = []

    def run(probes: list[Any], shares: Any) -> Any:
        return experiment.run(*map(experiment.masks, (shares, *probes)))

    def first_order() -> tuple[Any, Any]:
        shares = experiment.zeros(experiment.shape)
        program = stage(run, (), [jax.typeof(shares)] * 2, jax.typeof(shares))
        jaxpr = traced_in_shares(experiment) if experiment.function else program.program.jaxpr
        guards.append(Guards.of(experiment, jaxpr))
        out, ((huge, faint), effects) = jacobian(
            program, ([shares] * 2, shares), request.batch_size
        )
        counts = faint if guards[0].any_size else huge
        return laid_out(experiment, out, effects, change), guards[0].suspects(counts, out, effects)

    result, suspects = compiler.evaluate(first_order)
    return guards[0].apply(result, suspects, compiler, request, progress)


def jacobian(f: Callable[..., Any], args: Any, batch_size: int | None) -> tuple[Any, Any]:
    """`f(*args)`, and the gradients of each number in it, stacked."""
    out, pullback = jax.vjp(f, *args)
    flat, unravel = raveled(out)

    def like(ct: Any, x: Any) -> Any:
        return _jax.vary(reshard(ct, spec_of(x), x), _jax.varying(x))

    def gradients(i: Any) -> Any:
        picked = unravel((jnp.arange(flat.size) == i).astype(flat.dtype))
        return pullback(jax.tree.map(like, picked, out))

    if flat.size == 1:
        return out, jax.tree.map(lambda x: x[None], gradients(0))
    return out, lax.map(gradients, jnp.arange(flat.size), batch_size=batch_size)


def laid_out(experiment: Experiment, out: Any, effects: Any, change: bool) -> Any:
    """A sweep's result, from the metric's and the effects on each of its numbers."""
    flat, unravel = raveled(out)
    rows = effects.reshape(flat.size, math.prod(experiment.shape)).T
    if not change:
        rows = rows + flat[None].astype(rows.dtype)
    if experiment.values and not all(map(is_inexact, experiment.site.execution.avals)):
        rows = jnp.where(changes_integers(experiment).reshape(-1, 1), jnp.nan, rows)

    def shaped(rows: Any, x: Any) -> Any:
        spec = (*[None] * len(experiment.shape), *spec_of(x))
        return reshard(rows.reshape(experiment.shape + jnp.shape(x)), spec, x)

    return jax.tree.map(shaped, jax.vmap(unravel)(rows.astype(flat.dtype)), out)
