"""Replaces equations by others with the same distribution, which can be solved."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..draws import draw_of, draw_p
from ..laws import continuous, discrete
from .choosers import constant_of
from .guards import Rewrite, idle_clip, idle_test
from .knowledge import Group, Knowledge, Var
from .links import tamed


def simplify(known: Knowledge, group: Group) -> bool:
    found = [
        (eqn, rewrite)
        for eqn in group.eqns
        for rule in (idle_test, _constant_branch, _times_zero, idle_clip, _intervals)
        if (rewrite := rule(known, eqn))
    ]
    for eqn, (f, operands) in found:
        known.replace(eqn, f, operands)
    return bool(found)


def _constant_branch(known: Knowledge, eqn: Any) -> tuple[Rewrite, list[Var]] | None:
    name = eqn.primitive.name
    if name not in ("cond", "select_n") or (index := constant_of(known, eqn.invars[0])) is None:
        return None
    if name == "select_n":
        return lambda x: [x], [eqn.invars[1 + index]]
    branch = eqn.params["branches"][np.clip(index, 0, len(eqn.params["branches"]) - 1)]
    return functools.partial(_jax.evaluate, branch), eqn.invars[1:]


def _times_zero(known: Knowledge, eqn: Any) -> tuple[Rewrite, list[Var]] | None:
    if eqn.primitive.name != "mul" or all(constant_of(known, v) != 0 for v in eqn.invars):
        return None
    aval = eqn.outvars[0].aval
    return lambda: [jnp.zeros(aval.shape, aval.dtype)], []


def _intervals(known: Knowledge, eqn: Any) -> tuple[Rewrite, list[Var]] | None:
    """A uniform draw that is only compared with known limits chooses a gap between them."""
    draw, var = draw_of(eqn), eqn.outvars[0]
    if not (draw and draw.law is continuous.LAWS["uniform"]) or known.knows(var):
        return None
    if not (tests := _comparisons(known, var)):
        return None
    count = 1 + sum(test.outvars[0].aval.size // var.aval.size for test, _ in tests)
    limits = [test.invars[1 - i] for test, i in tests]
    if count == 2 and draw.bounds == (0, 1) and (tame := tamed(known, limits[0])):
        law = discrete.CORRECTED[discrete.LAWS["bernoulli"]]
        coin = dataclasses.replace(draw, law=law, cases=range(2))

        def toss(*parameters: Any) -> list[Any]:
            own = (_by_element(var.aval.shape, tests[0], x)[..., 0] for x in parameters)
            (is_below,) = draw_p.bind(*own, draw=coin, aval=var.aval.update(dtype=np.dtype(bool)))
            return [(2 - 3 * is_below).astype(var.aval.dtype)]  # Past any limit that can be met.

        return toss, [known.new(jax.typeof(x), x, known.levels[limits[0]]) for x in tame]
    choice = dataclasses.replace(
        draw, law=discrete.PROPORTIONAL, bounds=(0, None), cases=range(count)
    )

    def choose(low: Any, high: Any, *limits: Any) -> list[Any]:
        rows = map(functools.partial(_by_element, var.aval.shape), tests, limits)
        low, high = (jnp.broadcast_to(x, var.aval.shape)[..., None] for x in (low, high))
        inner = jnp.concatenate(list(rows), -1).astype(low.dtype)
        inner = jnp.where(inner < low, low, jnp.where(inner > high, high, inner))
        ends = jnp.concatenate([low, jnp.sort(inner), high], -1)
        (index,) = draw_p.bind(
            jnp.diff(ends), draw=choice, aval=var.aval.update(dtype=np.dtype("i"))
        )
        middles = lax.stop_gradient(ends[..., 1:] + ends[..., :-1]) / 2
        # An empty gap at an end has no mass, but its slope is that of a value just beyond.
        beyond = np.array([-1, *[0] * (count - 2), 1]) * lax.stop_gradient(high - low) * 1e-6
        middles += jnp.where(jnp.diff(ends) == 0, beyond, 0)
        return [jnp.take_along_axis(middles, index[..., None], -1)[..., 0].astype(var.aval.dtype)]

    return choose, [*eqn.invars, *limits]


def _comparisons(known: Knowledge, var: Var) -> list[tuple[Any, int]] | None:
    """Those that read a variable, each with its operand's index, or None if anything else does."""
    tests, stack = [], [var]
    while stack:
        if (own := stack.pop()) in known.wanted or own in known.given:
            return None
        for eqn in known.consumers.get(own, ()):
            name, i = eqn.primitive.name, eqn.invars.index(own)
            if name in ("lt", "le", "gt", "ge") and known.knows(eqn.invars[1 - i]):
                tests.append((eqn, i))
            elif (
                name in ("broadcast_in_dim", "squeeze")
                and eqn.outvars[0].aval.size == own.aval.size
            ):
                stack.append(eqn.outvars[0])
            else:
                return None
    return tests


def _by_element(shape: Sequence[int], test: tuple[Any, int], limit: Any) -> Any:
    """For each element of a draw, the limits that a comparison holds it against, on a last axis."""
    whole, own = test[0].outvars[0].aval.shape, test[0].invars[test[1]].aval.shape
    spread = [axis for axis, size in enumerate(whole) if not own or own[axis] < size]
    limit = jnp.moveaxis(jnp.broadcast_to(limit, whole), spread, range(-len(spread), 0))
    return limit.reshape(*shape, -1)
