"""Replaces equations by others with the same distribution, which can be solved."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ... import _jax
from ..refusals import described
from .bounds import bounds_of, clipped_operand, ends_of, presume
from .constants import constant_of
from .gaps import draw_a_gap
from .knowledge import Knowledge, ObservationGroup, Var

# A function to put in the place of an equation, and its operands.
Rewrite = tuple[Callable[..., Sequence[Any]], list[Var]]


def simplify(known: Knowledge, group: ObservationGroup) -> bool:
    found = [
        (eqn, rewrite)
        for eqn in group.eqns
        for rule in (_idle_test, _constant_branch, _times_zero, _scale_last, _idle_clip)
        if (rewrite := rule(known, eqn))
    ]
    for eqn, (f, operands) in found:
        known.replace(eqn, f, operands)
    return bool(found) or any([draw_a_gap(known, eqn) for eqn in group.eqns])  # noqa: C419


def _constant_branch(known: Knowledge, eqn: Any) -> Rewrite | None:
    name = eqn.primitive.name
    if name not in ("cond", "select_n") or (index := constant_of(known, eqn.invars[0])) is None:
        return None
    if name == "select_n":
        return lambda x: [x], [eqn.invars[1 + index]]
    branch = eqn.params["branches"][np.clip(index, 0, len(eqn.params["branches"]) - 1)]
    return functools.partial(_jax.evaluate, branch), eqn.invars[1:]


def _scale_last(known: Knowledge, eqn: Any) -> Rewrite | None:
    """`(k * a) * b` as `k * (a * b)`, so that one step undoes a known `k`."""
    if eqn.primitive.name != "mul" or eqn.outvars[0] not in known.pending:
        return None
    for first, b in (eqn.invars, eqn.invars[::-1]):
        if known.knows(first) or known.knows(b) or first is b or not known.is_read_once(first):
            continue
        inner = known.producers[first]
        for k, a in (inner.invars, inner.invars[::-1]) if inner.primitive.name == "mul" else ():
            if known.knows(k):
                return lambda k, a, b: [k * (a * b)], [k, a, b]
    return None


def _times_zero(known: Knowledge, eqn: Any) -> Rewrite | None:
    if eqn.primitive.name != "mul" or all(constant_of(known, v) != 0 for v in eqn.invars):
        return None
    aval = eqn.outvars[0].aval
    return lambda: [jnp.zeros(aval.shape, aval.dtype)], []


# Libraries guard their samplers against rounding with tests and clips. The exact distribution never
# meets those, so they are dropped, and make no point mass.


def _idle_test(known: Knowledge, eqn: Any) -> Rewrite | None:
    """Drops a test for a draw outside its range, as in `where(u < 0, nan, ...)`."""
    name, out = eqn.primitive.name, eqn.outvars[0].aval
    if name not in ("lt", "gt") or (limit := constant_of(known, eqn.invars[1])) is None:
        return None
    end = bounds_of(known, eqn.invars[0])[name == "gt"]
    if np.isinf(end) or (limit < end if name == "gt" else limit > end):
        return None
    return lambda: [jnp.zeros(out.shape, bool)], []


def _idle_clip(known: Knowledge, eqn: Any) -> Rewrite | None:
    """Drops a clip of a probability to `[tiny, 1 - eps]`, which does no more than rounding."""
    if (i := clipped_operand(known, eqn)) is None:
        i = clipped_operand(known, eqn, on_trust=True)
        if i is None or not (ends := ends_of(known, eqn.invars[i])):
            return None
        low, high = jnp.minimum(*ends), jnp.maximum(*ends)
        holds = (low >= 0 if eqn.primitive.name == "max" else high <= 1).all()
        if not presume(known, holds, f"{described(eqn)} makes a point mass."):
            return None
    return lambda x: [x], [eqn.invars[i]]
