"""The rules for `jit`, `checkpoint`, `cond` and plain calls. All pass every channel through."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive

from ... import _jax
from ..._jax import Params
from ..claims import Survey
from ..handler import Frame, Handler
from ..survey import RULES, Rule, as_branches, survey_jaxpr
from ..walking import Call, walk


def _survey_body(handler: Handler, primitive: Primitive, params: Params) -> Survey:
    return survey_jaxpr(params["jaxpr"], handler)


def _jit(
    frame: Frame, survey: Survey, primitive: Primitive, params: Params, args: list[Any]
) -> Sequence[Any]:
    call = Call(frame, survey)
    body = call.body(params["jaxpr"])
    outs = primitive.bind(*args, *call.operands, **_jax.jit_params(params, body.jaxpr))
    return call.finish(body, outs)


RULES["jit"] = Rule(_survey_body, _jit)


def _remat(
    frame: Frame, survey: Survey, primitive: Primitive, params: Params, args: list[Any]
) -> Sequence[Any]:
    call = Call(frame, survey)
    body = call.body(params["jaxpr"])
    jaxpr, consts = _jax.hoist_consts(body.jaxpr)
    prevent_cse = params["prevent_cse"]
    if isinstance(prevent_cse, tuple):
        prevent_cse = (False,) * len(consts) + prevent_cse + (False,) * len(call.operands)
    params = dict(params, jaxpr=jaxpr, prevent_cse=prevent_cse)
    return call.finish(body, primitive.bind(*consts, *args, *call.operands, **params))


RULES["remat2"] = Rule(_survey_body, _remat)


def _survey_cond(handler: Handler, primitive: Primitive, params: Params) -> Survey:
    return as_branches([survey_jaxpr(branch, handler) for branch in params["branches"]])


def _cond(
    frame: Frame, survey: Survey, primitive: Primitive, params: Params, args: list[Any]
) -> Sequence[Any]:
    # Each branch is rewritten for the survey of all, so their results line up.
    call = Call(frame, survey)
    bodies = [call.body(branch) for branch in params["branches"]]
    params = dict(params, branches=tuple(body.jaxpr for body in bodies))
    return call.finish(bodies[0], primitive.bind(*args, *call.operands, **params))


RULES["cond"] = Rule(_survey_cond, _cond)


def _inlining(body: str) -> Rule:
    return Rule(
        lambda handler, primitive, params: survey_jaxpr(params[body], handler),
        lambda frame, survey, primitive, params, args: walk(frame, params[body], args),
    )


RULES["call"] = RULES["closed_call"] = RULES["eval_jaxpr"] = _inlining("call_jaxpr")
# The forward rule of a `custom_vjp` with `optimize_remat`.
RULES["remat_opt"] = _inlining("fwd_jaxpr")
