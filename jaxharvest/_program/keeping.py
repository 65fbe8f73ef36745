"""Reduces a program to what some of its values need.

The steps that hold those values are taken out of their loops. JAX's dead code elimination can then
drop the later steps, which it cannot do while they are one equation.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _jax
from .._jax import Jaxpr
from .addresses import UseAddress, ValueAddress
from .evaluation import Environment, source_of
from .steps import array_at, locate
from .view import body_at

_Addresses = Sequence[ValueAddress | UseAddress]


def keep(jaxpr: Jaxpr, addresses: _Addresses) -> Jaxpr:
    """A closed jaxpr with the same inputs, which computes only these values and every effect.

    It returns the values, and then for each whether the program reached it. Only a `while` can end
    too soon, and the value is then zeros.
    """
    own = len(_jax.parts(jaxpr)[0].outvars)
    return _jax.prune(_exposed(jaxpr, addresses), [False] * own + [True] * 2 * len(addresses))


def _exposed(jaxpr: Jaxpr, addresses: _Addresses) -> Jaxpr:
    avals = [var.aval for var in _jax.parts(jaxpr)[0].invars]
    return _jax.trace(functools.partial(_run_exposed, jaxpr, addresses), avals, jaxpr)


def _run_exposed(jaxpr: Jaxpr, addresses: _Addresses, *args: Any) -> list[Any]:
    """Returns the jaxpr's own results, and then what `keep` does."""
    env, (jaxpr, _) = Environment.of(jaxpr, args), _jax.parts(jaxpr)
    # For each equation and each of its steps, the indices of the addresses there.
    inside: dict[int, dict[int, list[int]]] = collections.defaultdict(dict)
    for i, address in enumerate(addresses):
        for at in address.path[:1]:
            inside[at.eqn].setdefault(locate(jaxpr, at)[1], []).append(i)
    found: dict[int, tuple[Any, Any]] = {}
    for index, eqn in enumerate(jaxpr.eqns):
        if index not in inside:
            env.run([eqn])
            continue
        at = addresses[next(iter(inside[index].values()))[0]].path[0]
        stepper, body = locate(jaxpr, at)[0](eqn, env.read(eqn.invars)), body_at(jaxpr, at).jaxpr
        with source_of(eqn), eqn.ctx.manager:
            state, done = stepper.start(), 0
            for number, own in sorted(inside[index].items()):
                wanted = [addresses[i]._replace(path=addresses[i].path[1:]) for i in own]
                state, count = stepper.skip(state, done, number), len(own)
                outs = stepper.call(state, _exposed(body, wanted), stepper.inputs(state, number))
                results, values, reached = (
                    outs[: -2 * count],
                    outs[-2 * count : -count],
                    outs[-count:],
                )
                found.update(zip(own, zip(values, reached, strict=True), strict=True))
                state, done = stepper.advance(state, results), number + 1
            env.write(eqn.outvars, stepper.results(stepper.skip(state, done, None)))
    pairs = [
        found[i] if address.path else (*env.read([array_at(jaxpr, address)]), np.True_)
        for i, address in enumerate(addresses)
    ]
    return [*env.read(jaxpr.outvars), *(x for x, _ in pairs), *(flag for _, flag in pairs)]
