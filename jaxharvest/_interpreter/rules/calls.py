"""The rules for calls and for `cond`. A body runs at most once, so channels just pass through."""

from collections.abc import Sequence
from typing import Any

import jax

from ... import _jax
from ..._program import Call, Expansion, PlainCall, bind
from .visit import ChannelCall, Visit


def call_rule(how: Call, visit: Visit, args: list[Any]) -> Sequence[Any]:
    call = ChannelCall(visit)
    body = call.body(visit.params[how.param])
    consts, params = how.widened(visit.params, body.jaxpr)
    return call.finish(body, bind(visit.primitive, params, [*consts, *args, *call.operands]))


def inline_rule(how: PlainCall, visit: Visit, args: list[Any]) -> Sequence[Any]:
    return visit.interpreter.walk(visit.frame, visit.params[how.param], args)


def expansion_rule(how: Expansion, visit: Visit, args: list[Any]) -> Sequence[Any]:
    jaxpr = how.jaxpr(visit.primitive, visit.params, [jax.typeof(x) for x in args])
    return visit.interpreter.walk(visit.frame, jaxpr, args)


def cond_rule(_: Any, visit: Visit, args: list[Any]) -> Sequence[Any]:
    # Each branch is rewritten for the claims of all, so that their results line up.
    call = ChannelCall(visit)
    bodies = [call.body(branch) for branch in visit.params["branches"]]
    params = dict(visit.params, branches=tuple(body.jaxpr for body in bodies))
    with _jax.marked(_jax.OUR_COND):
        outs = visit.primitive.bind(*args, *call.operands, **params)
    return call.finish(bodies[0], outs)
