"""Flattens a linear program, so that each layer's senders and receivers are variables."""

import functools
from typing import Any

from jax.extend.core import Var

from .. import _jax
from .._jax import Jaxpr
from .._program import Environment, Scan, higher_order, inline, scan_operands, unrolled
from .labels import BACKWARDS, FORWARDS

_LONGEST = 128  # A longer scan would take too long to compile. It stays one equation.


def flattened(jaxpr: Jaxpr, known: int) -> Jaxpr:
    """Inlines calls, and unrolls the scans whose rows are those of an input or a result.

    The first `known` inputs are constants of the linear map.
    """
    jaxpr = _jax.prune(inline(jaxpr))
    while scans := _over_sites(_jax.parts(jaxpr)[0], known):
        run = functools.partial(_unrolling, jaxpr, scans)
        jaxpr = _jax.prune(_jax.trace(run, jaxpr.in_avals, jaxpr))
    return jaxpr


def _over_sites(jaxpr: Jaxpr, known: int) -> set[int]:
    sent, received = set(jaxpr.invars[known:]), set(_variables(jaxpr.outvars))
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in FORWARDS and sent.intersection(_variables(eqn.invars)):
            sent.update(eqn.outvars)
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name in BACKWARDS and eqn.outvars[0] in received:
            received.update(_variables(eqn.invars))
    found = set()
    for i, eqn in enumerate(jaxpr.eqns):
        if isinstance(higher_order(eqn.primitive), Scan) and 0 < eqn.params["length"] <= _LONGEST:
            _, carry, xs = scan_operands(eqn.params, eqn.invars)
            if sent.intersection(_variables(xs)) or received.intersection(
                eqn.outvars[len(carry) :]
            ):
                found.add(i)
    return found


def _variables(atoms: Any) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _unrolling(jaxpr: Jaxpr, scans: set[int], *args: Any) -> list[Any]:
    env, (jaxpr, _) = Environment.of(jaxpr, args), _jax.parts(jaxpr)
    for i, eqn in enumerate(jaxpr.eqns):
        if i in scans:
            env.write(eqn.outvars, unrolled(eqn.params, *env.read(eqn.invars)))
        else:
            env.run([eqn])
    return env.read(jaxpr.outvars)
