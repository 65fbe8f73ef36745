"""Replaces equations by others with the same distribution, which can be solved."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from ... import _jax
from .choosers import constant_of
from .gaps import draw_a_gap
from .guards import Rewrite, idle_clip, idle_test
from .knowledge import Group, Knowledge, Var


def simplify(known: Knowledge, group: Group) -> bool:
    found = [
        (eqn, rewrite)
        for eqn in group.eqns
        for rule in (idle_test, _constant_branch, _times_zero, _scale_last, idle_clip)
        if (rewrite := rule(known, eqn))
    ]
    for eqn, (f, operands) in found:
        known.replace(eqn, f, operands)
    return bool(found) or any([draw_a_gap(known, eqn) for eqn in group.eqns])  # noqa: C419


def _constant_branch(known: Knowledge, eqn: Any) -> tuple[Rewrite, list[Var]] | None:
    name = eqn.primitive.name
    if name not in ("cond", "select_n") or (index := constant_of(known, eqn.invars[0])) is None:
        return None
    if name == "select_n":
        return lambda x: [x], [eqn.invars[1 + index]]
    branch = eqn.params["branches"][np.clip(index, 0, len(eqn.params["branches"]) - 1)]
    return functools.partial(_jax.evaluate, branch), eqn.invars[1:]


def _scale_last(known: Knowledge, eqn: Any) -> tuple[Rewrite, list[Var]] | None:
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


def _times_zero(known: Knowledge, eqn: Any) -> tuple[Rewrite, list[Var]] | None:
    if eqn.primitive.name != "mul" or all(constant_of(known, v) != 0 for v in eqn.invars):
        return None
    aval = eqn.outvars[0].aval
    return lambda: [jnp.zeros(aval.shape, aval.dtype)], []
