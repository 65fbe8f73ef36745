"""Replaces equations by others with the same distribution, which can be solved."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._program import source_of
from ..draws import draw_of, draw_p
from ..laws import continuous, discrete
from .choosers import constant_of
from .knowledge import Group, Knowledge, Var, is_inexact

Rewrite = Callable[..., Sequence[Any]]


def simplify(known: Knowledge, group: Group) -> bool:
    found = [
        (eqn, rewrite)
        for eqn in group.eqns
        for rule in (_constant_branch, _harmless_clip, _coin)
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


def _coin(known: Knowledge, eqn: Any) -> tuple[Rewrite, list[Var]] | None:
    """`uniform(key) < p` is a Bernoulli draw, if nothing else reads the uniform one."""
    if eqn.primitive.name not in ("lt", "le", "gt", "ge") or sum(map(known.knows, eqn.invars)) != 1:
        return None
    var, limit = sorted(eqn.invars, key=known.knows)
    source, out = known.producers[var], eqn.outvars[0].aval
    draw = draw_of(source)
    is_alone = known.is_read_once(var) and var.aval.shape == out.shape
    if not (draw and draw.law is continuous.LAWS["uniform"] and is_alone):
        return None
    is_below = (eqn.primitive.name[0] == "l") == (var is eqn.invars[0])
    law = discrete.LAWS["bernoulli"]
    coin = dataclasses.replace(draw, law=law, bounds=(None, None), cases=range(2))

    def toss(limit: Any, low: Any, high: Any) -> Sequence[Any]:
        p = (limit - low if is_below else high - limit) / (high - low)
        with source_of(source):
            return draw_p.bind(lax.broadcast_to_rank(p, out.ndim), draw=coin, aval=out)

    return toss, [limit, *source.invars]


def _harmless_clip(known: Knowledge, eqn: Any) -> tuple[Rewrite, list[Var]] | None:
    """Libraries clip a probability to `[tiny, 1 - eps]`, which does no more than rounding."""
    return None if (i := _clipped(known, eqn)) is None else (lambda x: [x], [eqn.invars[i]])


def _clipped(known: Knowledge, eqn: Any) -> int | None:
    """The index of the operand that a `max` or a `min` all but returns."""
    if eqn.primitive.name not in ("max", "min") or not is_inexact(out := eqn.outvars[0]):
        return None
    for i, (var, other) in enumerate([eqn.invars, eqn.invars[::-1]]):
        if var.aval.shape == out.aval.shape and (limit := constant_of(known, other)) is not None:
            (low, high), info = _bounds(known, var), jnp.finfo(out.aval.dtype)
            is_max = eqn.primitive.name == "max"
            if (
                (low == 0 and limit <= info.tiny)
                if is_max
                else (high == 1 and limit >= 1 - info.eps)
            ):
                return i
    return None


def _bounds(known: Knowledge, var: Var) -> tuple[Any, Any]:
    if known.knows(var):
        return None, None
    if draw := draw_of(eqn := known.producers[var]):
        return draw.bounds
    if eqn.primitive.name in ("copy", "convert_element_type"):
        return _bounds(known, eqn.invars[0])
    if (i := _clipped(known, eqn)) is not None:
        return _bounds(known, eqn.invars[i])
    return {"logistic": (0, 1), "exp": (0, None)}.get(eqn.primitive.name, (None, None))
