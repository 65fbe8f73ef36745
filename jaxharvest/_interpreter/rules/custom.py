"""The rule for functions with a custom JVP or VJP.

The call becomes a new custom function that also carries the channels. Its own results keep the
user's derivative rule. The channels are differentiated through the function's body.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Primitive, set_current_trace
from jax.interpreters import ad

from ... import _jax
from ..._base import NEEDS_VALUES, UnsupportedError
from ..._jax import Jaxpr, Params
from ..._program import FLAGS
from ..claims import VISIT, Survey
from ..derivatives import chosen, is_inexact, partial_jvp, partial_vjp, refused_tangents
from ..handler import Frame, Handler
from ..replay import first_claim, replay
from ..survey import RULES, Rule, refuse_inside, survey_jaxpr
from ..trace import HandlerTrace, Outermost, handled, interpret, is_concrete, unprepared
from ..walking import Call, rewrite


class _Custom(NamedTuple):
    """A call of a function with a custom derivative."""

    body: Jaxpr
    original: Callable[..., Sequence[Any]]  # Binds it again, untouched.
    reverse_only: bool
    closed_over: int = 0  # How many leading operands its rule knows nothing of.

    @property
    def results(self) -> int:
        return len(_jax.parts(self.body)[0].outvars)


def _run(frame: Frame, survey: Survey, custom: _Custom, args: list[Any]) -> Sequence[Any]:
    call, handler = Call(frame, survey), frame.handler
    body = call.body(custom.body)
    if is_concrete():
        return call.finish(body, _jax.evaluate(body.jaxpr, *args, *call.operands))
    altered = {key: survey[key] for key in survey if handler.policy.alters(frame.consts.get(key))}

    def channels() -> Jaxpr:
        """The body, for its channels alone. Only a derivative needs it."""
        if altered:
            raise UnsupportedError(
                f"{first_claim(altered)} is inside a function with a custom derivative, whose rule "
                "knows nothing of it, so no derivative can go through it, or stop at "
                f"it. {handler.policy.advice_on_rules}"
            )
        again = replay(handler, survey, body.jaxpr, "a differentiated function with a custom rule")
        return rewrite(_without_results, again, custom.results, again.in_avals).jaxpr

    build = _custom_vjp if custom.reverse_only else _custom_jvp
    f = build(functools.partial(_jax.evaluate, body.jaxpr), custom, len(args), handler, channels)
    return call.finish(body, f(*args, *call.operands))


def _without_results(jaxpr: Jaxpr, results: int, args: list[Any]) -> list[Any]:
    wanted = [i >= results for i in range(len(jaxpr.out_avals))]
    return _jax.evaluate(_jax.prune(jaxpr, wanted), *args)


def _custom_jvp(
    primal: Any, custom: _Custom, own: int, handler: Handler, channels: Callable[[], Jaxpr]
) -> Any:
    def rule(xs: Sequence[Any], dots: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        jaxpr = channels()
        dots = [None if type(dot) is SymbolicZero else dot for dot in dots]
        outs, out_dots = handled(
            _in_rules(handler), partial_jvp, custom.original, xs[:own], dots[:own]
        )
        try:
            _jax.jvp_jaxpr(jaxpr, [dot is not None for dot in dots], False)
        except (ValueError, NotImplementedError) as error:
            # A rule often exists because the body has no derivative. That is an error only if
            # somebody uses the derivative of a channel.
            more = _jax.evaluate(jaxpr, *xs)
            more_dots = refused_tangents(dots, more, str(error))
        else:
            more, more_dots = partial_jvp(functools.partial(_jax.evaluate, jaxpr), xs, dots)
        return [*outs, *more], [*out_dots, *more_dots]

    f = jax.custom_jvp(lambda *xs: primal(*xs))
    f.defjvp(rule, symbolic_zeros=True)
    return f


def _custom_vjp(
    primal: Any, custom: _Custom, own: int, handler: Handler, channels: Callable[[], Jaxpr]
) -> Any:
    def forward(*operands: Any) -> tuple[list[Any], Any]:
        xs = [x.value for x in operands]
        more = _jax.evaluate(channels(), *xs)
        # JAX keeps one residual tree for all the ways a call is differentiated, so it must not
        # depend on which operands are perturbed. A perturbed closure is JAX's error to raise.
        moving = [i >= custom.closed_over or x.perturbed for i, x in enumerate(operands[:own])]
        outs, pullback = handled(_in_rules(handler), partial_vjp, custom.original, xs[:own], moving)
        return [*outs, *more], (pullback, [None] * (len(xs) - own))

    def backward(residuals: Any, cts: Sequence[Any]) -> tuple[Any, ...]:
        pullback, nothing = residuals
        return *handled(_in_rules(handler), pullback, _instantiate(cts[: custom.results])), *nothing

    def through_body(xs: list[Any], cts: Sequence[Any]) -> tuple[Any, ...]:
        # A zero cotangent is left out: times an infinite slope of the body, it would give NaN.
        live = [type(ct) is not SymbolicZero and is_inexact(ct) for ct in cts]
        wanted = functools.partial(_jax.evaluate, _jax.prune(channels(), live))
        return None, partial_vjp(wanted, xs)[1](chosen(live, cts))

    keep_rule = jax.custom_vjp(lambda *xs: primal(*xs))
    keep_rule.defvjp(forward, backward, symbolic_zeros=True)
    # The channels' derivative is a call of its own, which JAX drops if nobody uses it.
    attach = jax.custom_vjp(lambda more, xs: more)
    attach.defvjp(lambda *xs: custom_vjp_primal_tree_values(xs), through_body, symbolic_zeros=True)

    def f(*xs: Any) -> list[Any]:
        outs = keep_rule(*xs[:own], *lax.stop_gradient(xs[own:]))
        more = lax.stop_gradient(outs[custom.results :])
        return [*outs[: custom.results], *(attach(more, list(xs)) if more else ())]

    return f


def _in_rules(handler: Handler) -> Handler | None:
    return handler if handler.policy.stateless else handler.policy.in_rules


def _instantiate(cts: Sequence[Any]) -> list[Any]:
    return [ad.zeros_like_aval(ct.aval) if type(ct) is SymbolicZero else ct for ct in cts]


def _is_skipped(handler: Handler, fun: Any, rule: Any) -> bool:
    return not handler.policy.enters_jax_functions and _jax.is_jax_function(fun, rule)


def _follow(handler: Handler, primitive: Primitive, params: Params, args: list[Any]) -> Any:
    """A stateless handler just goes along into the function and its rules, when they run."""
    subfuns = tuple(_jax.run_through(f, handled, handler) for f in params["subfuns"])
    if handler.policy.spares_backward:
        subfuns = (*subfuns[:2], *params["subfuns"][2:])
    return primitive.bind(*args, **dict(params, subfuns=subfuns))


# In a jaxpr.


def _survey_equation(handler: Handler, primitive: Primitive, params: Params) -> Survey:
    body = params["call_jaxpr"]
    if _is_skipped(handler, body, _jax.lazy_rule(params)):
        return {}
    return survey_jaxpr(body, handler) or (VISIT if handler.policy.stateless else {})


def _equation(
    frame: Frame, survey: Survey, primitive: Primitive, params: Params, args: list[Any]
) -> Sequence[Any]:
    if frame.handler.policy.stateless:
        return _follow(frame.handler, primitive, primitive.get_bind_params(params), args)
    custom = _Custom(
        params["call_jaxpr"],
        lambda *args: primitive.bind(*args, **primitive.get_bind_params(params)),
        reverse_only=primitive.name == "custom_vjp_call",
        closed_over=params["num_consts"],
    )
    return _run(frame, survey, custom, args)


RULES["custom_jvp_call"] = RULES["custom_vjp_call"] = Rule(_survey_equation, _equation)


# As a high-level primitive, which is how JAX's next implementations arrive.


def _survey_hi(handler: Handler, primitive: Primitive, params: Params) -> Survey:
    kind = _jax.hi_primitive_kind(params)
    if kind is None and not handler.policy.enters_jax_functions:
        return {}
    survey = survey_jaxpr(_jax.expand_hi_primitive(primitive, params), handler)
    if kind in FLAGS:
        refuse_inside(survey, f"the implementation that the flag `{FLAGS[kind]}` selects")
    return survey if any(tally.uses for tally in survey.values()) else {}


def _hi(
    frame: Frame, survey: Survey, primitive: Primitive, params: Params, args: list[Any]
) -> Sequence[Any]:
    custom = _Custom(
        _jax.expand_hi_primitive(primitive, params),
        functools.partial(primitive.bind, **params),
        reverse_only=_jax.hi_primitive_kind(params) == "CustomVJPTraced",
    )
    return _run(frame, survey, custom, args)


RULES["call_hi_primitive"] = Rule(_survey_hi, _hi)


# At the front end, where the function is still Python.


def _python_call(
    trace: HandlerTrace, primitive: Primitive, subfuns: Any, params: Params, args: list[Any]
) -> Sequence[Any]:
    frame, (fun, *rules) = trace.frame, subfuns
    with set_current_trace(trace.parent_trace):
        if _is_skipped(frame.handler, fun, rules[0]):
            return primitive.bind(*args, subfuns=subfuns, **params)
        if frame.handler.policy.stateless:
            return _follow(frame.handler, primitive, dict(params, subfuns=subfuns), args)
        if is_concrete():  # Nothing beneath could ask for the rule.
            with set_current_trace(trace):
                return fun.call_wrapped(*args)
        try:
            traced = _jax.trace(fun.call_wrapped, [jax.typeof(x) for x in args])
        except NEEDS_VALUES:
            _refuse_claims_in(frame, fun, args)
            return primitive.bind(*args, subfuns=subfuns, **params)
        body, consts = _jax.hoist_consts(traced)

        def original(*operands: Any) -> Sequence[Any]:
            _jax.forget_run(rules[0])
            f = functools.partial(_jax.evaluate, body, *operands[: len(consts)])
            subfuns = (_jax.wrap_like(f, fun), *rules)
            return primitive.bind(*operands[len(consts) :], subfuns=subfuns, **params)

        if trace.handles_now(survey := survey_jaxpr(body, frame.handler)):
            custom = _Custom(body, original, len(rules) == 2, len(consts))
            equation = Outermost(survey, False, args)
            outs = trace.run(equation, lambda: _run(frame, survey, custom, [*consts, *args]))
        else:
            with set_current_trace(trace.parent_trace):  # Looking ahead may have changed it.
                outs = original(*consts, *args)
    if _jax.has_run(rules[0]):
        _jax.forget_run(fun)
    return outs


def _refuse_claims_in(frame: Frame, fun: Any, args: list[Any]) -> None:
    """Runs a function that cannot be traced, as an un-jitted `grad` allows, to look for claims."""

    def refuse(frame: Frame, equation: Outermost) -> Any:
        refuse_inside(
            equation.survey, "a differentiated custom function that needs concrete values"
        )
        return unprepared(frame, equation)

    values = [lax.stop_gradient(x) for x in args]
    interpret(Frame(frame.context), lambda: fun.call_wrapped(*values), refuse)
    _jax.forget_run(fun)


HandlerTrace.custom_call = _python_call  # type: ignore[assignment]
