"""Flattens a linear program, so that each layer's senders and receivers are variables."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from .. import _jax
from .._jax import Jaxpr
from .._program import (
    Environment,
    Scan,
    Starts,
    higher_order,
    inline,
    scan_operands,
    unrolled,
    variables,
)
from .labels import BACKWARDS, FORWARDS

_LONGEST = 128  # A longer scan would take too long to compile. It stays one equation.


def flattened(jaxpr: Jaxpr, known: int) -> Jaxpr:
    """Inlines calls, unrolls scans over the rows of an input or a result, and fixes row numbers.

    The first `known` inputs are constants of the linear map.
    """
    jaxpr = _jax.prune(inline(jaxpr, differentiable=True))
    while rewrites := _rewrites(jaxpr, known):
        run = functools.partial(_rewritten, jaxpr, rewrites)
        jaxpr = _jax.prune(_jax.trace(run, jaxpr.in_avals, jaxpr))
    return jaxpr


def _rewrites(jaxpr: Jaxpr, known: int) -> dict[int, Callable[..., Any]]:
    """The function to call in the place of some equations, by their number."""
    starts, (jaxpr, _) = Starts(jaxpr), _jax.parts(jaxpr)
    sent, received = set(jaxpr.invars[known:]), set(variables(jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name in BACKWARDS and eqn.outvars[0] in received:
            received.update(variables(eqn.invars))
    found: dict[int, Callable[..., Any]] = {}
    for i, eqn in enumerate(jaxpr.eqns):
        is_sent = not sent.isdisjoint(variables(eqn.invars))
        if eqn.primitive.name in FORWARDS and is_sent:
            sent.update(eqn.outvars)
        elif eqn.primitive is lax.dynamic_slice_p and is_sent:
            at = list(map(starts, eqn.invars[1:]))
            if all(x is not None and x.dtype != object for x in at):
                found[i] = functools.partial(_slice, np.array(at), eqn.params["slice_sizes"])
                sent.update(eqn.outvars)
        elif isinstance(higher_order(eqn.primitive), Scan) and 0 < eqn.params["length"] <= _LONGEST:
            _, carry, xs = scan_operands(eqn.params, eqn.invars)
            if sent.intersection(variables(xs)) or received.intersection(eqn.outvars[len(carry) :]):
                found[i] = functools.partial(unrolled, eqn.params)
    return found


def _slice(starts: Any, sizes: Any, x: Any, *_: Any) -> list[Any]:
    starts = starts.clip(0, np.subtract(x.shape, sizes))
    return [lax.slice(x, starts.tolist(), (starts + sizes).tolist())]


def _rewritten(jaxpr: Jaxpr, rewrites: dict[int, Callable[..., Any]], *args: Any) -> list[Any]:
    env, (jaxpr, _) = Environment.of(jaxpr, args), _jax.parts(jaxpr)
    for i, eqn in enumerate(jaxpr.eqns):
        if i in rewrites:
            env.write(eqn.outvars, rewrites[i](*env.read(eqn.invars)))
        else:
            env.run([eqn])
    return env.read(jaxpr.outvars)
