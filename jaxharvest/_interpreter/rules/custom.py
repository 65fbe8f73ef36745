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
from jax.interpreters import ad

from ... import _jax
from ..._base import UnsupportedError
from ..._jax import Jaxpr
from ..._program import CustomCall, LinearSolve
from ..derivatives import chosen, is_inexact, partial_jvp, partial_vjp, refused_tangents
from ..rewriting import rewrite
from ..survey import first_claim
from .visit import ChannelCall, Visit


class CustomFunction(NamedTuple):
    """A call of a function with a custom derivative.

    Attributes:
        original: Binds the call again, untouched.
        closed_over: How many leading operands its rule knows nothing of.
    """

    body: Jaxpr
    original: Callable[..., Sequence[Any]]
    reverse_only: bool
    closed_over: int = 0

    @property
    def results(self) -> int:
        return len(_jax.parts(self.body)[0].outvars)


def run_custom(visit: Visit, custom: CustomFunction, args: list[Any]) -> Sequence[Any]:
    call, handler = ChannelCall(visit), visit.frame.handler
    body = call.body(custom.body)
    if visit.interpreter.is_concrete():
        return call.finish(body, _jax.evaluate(body.jaxpr, *args, *call.operands))
    altered, policy = visit.altered(), handler.policy
    in_rules = handler if policy.stateless else policy.in_rules

    def handled(operands: Sequence[Any] | None) -> Any:
        """What runs a rule, given the channels' arrays. A backward rule has none."""
        if policy.consts_in_rules and operands is not None:
            inputs = call.inputs(operands)
            return functools.partial(visit.interpreter.handled, handler, inputs=inputs)
        return functools.partial(visit.interpreter.handled, in_rules)

    def channels() -> Jaxpr:
        """The body, for its channels alone. Only a derivative needs it."""
        if policy.consts_in_rules:
            return _jax.trace(lambda *_: [], body.jaxpr.in_avals)
        if altered:
            raise UnsupportedError(
                f"{first_claim(altered)} is inside a function with a custom derivative, whose rule "
                "knows nothing of it, so no derivative can go through it, or stop at "
                f"it. {policy.advice_on_rules}"
            )
        again = visit.replayed(body.jaxpr, "a differentiated function with a custom rule")
        return rewrite(_without_results, again, custom.results, again.in_avals).jaxpr

    build: Any = _custom_jvp
    if custom.reverse_only:
        # What a handler computes from its constants may be reaped, and differentiated in them.
        build = functools.partial(_custom_vjp, stops_channels=not policy.consts_in_rules)
    f = build(functools.partial(_jax.evaluate, body.jaxpr), custom, len(args), handled, channels)
    operands = call.operands
    if policy.consts_in_rules and altered:
        refusal = (
            f"{first_claim(altered)} is inside a function with a custom derivative, whose rule has "
            f"no derivative in what it closes over. {policy.advice_on_rules}"
        )
        operands = _held_still(refusal, operands)
    return call.finish(body, f(*args, *operands))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _held_still(refusal: str, operands: list[Any]) -> list[Any]:
    return operands


@_held_still.defjvp
def _refuse_derivative(refusal: str, *_: Any) -> Any:
    raise UnsupportedError(refusal)


def _without_results(jaxpr: Jaxpr, results: int, args: list[Any]) -> list[Any]:
    wanted = [i >= results for i in range(len(jaxpr.out_avals))]
    return _jax.evaluate(_jax.prune(jaxpr, wanted), *args)


def _custom_jvp(
    primal: Any, custom: CustomFunction, own: int, handled: Any, channels: Callable[[], Jaxpr]
) -> Any:
    def rule(xs: Sequence[Any], dots: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        jaxpr = channels()
        dots = [None if type(dot) is SymbolicZero else dot for dot in dots]
        outs, out_dots = handled(xs[own:])(partial_jvp, custom.original, xs[:own], dots[:own])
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
    primal: Any,
    custom: CustomFunction,
    own: int,
    handled: Any,
    channels: Callable[[], Jaxpr],
    stops_channels: bool,
) -> Any:
    def forward(*operands: Any) -> tuple[list[Any], Any]:
        xs = [x.value for x in operands]
        more = _jax.evaluate(channels(), *xs)
        # JAX keeps one residual tree for all the ways a call is differentiated, so it must not
        # depend on which operands are perturbed. A perturbed closure is JAX's error to raise.
        moving = [i >= custom.closed_over or x.perturbed for i, x in enumerate(operands[:own])]
        outs, pullback = handled(xs[own:])(partial_vjp, custom.original, xs[:own], moving)
        return [*outs, *more], (pullback, [None] * (len(xs) - own))

    def backward(residuals: Any, cts: Sequence[Any]) -> tuple[Any, ...]:
        pullback, nothing = residuals
        return *handled(None)(pullback, _instantiate(cts[: custom.results])), *nothing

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
        outs = keep_rule(*xs[:own], *(lax.stop_gradient(xs[own:]) if stops_channels else xs[own:]))
        more = lax.stop_gradient(outs[custom.results :])
        return [*outs[: custom.results], *(attach(more, list(xs)) if more else ())]

    # An un-jitted `shard_map` refuses a `custom_vjp` with symbolic zeros, but not a `jit` of one.
    return jax.jit(f) if jax.sharding.get_abstract_mesh().manual_axes else f


def _instantiate(cts: Sequence[Any]) -> list[Any]:
    return [ad.zeros_like_aval(ct.aval) if type(ct) is SymbolicZero else ct for ct in cts]


def follow_custom(visit: Visit, args: list[Any]) -> Any:
    """A stateless handler needs no channels, so it just wraps the function and its rules."""
    handler, params = visit.frame.handler, visit.params
    handled = visit.interpreter.handled
    subfuns = tuple(_jax.run_through(f, handled, handler) for f in params["subfuns"])
    if handler.policy.spares_backward:
        subfuns = (*subfuns[:2], *params["subfuns"][2:])
    return visit.primitive.bind(*args, **dict(params, subfuns=subfuns))


def custom_rule(how: CustomCall, visit: Visit, args: list[Any]) -> Sequence[Any]:
    primitive, params = visit.primitive, visit.params
    if visit.frame.handler.policy.stateless:
        return follow_custom(visit._replace(params=primitive.get_bind_params(params)), args)
    custom = CustomFunction(
        params[how.param],
        lambda *args: primitive.bind(*args, **primitive.get_bind_params(params)),
        reverse_only=primitive.name == "custom_vjp_call",
        closed_over=params["num_consts"],
    )
    return run_custom(visit, custom, args)


def solve_rule(how: LinearSolve, visit: Visit, args: list[Any]) -> Sequence[Any]:
    """A linear solve is a custom function whose body is its solver."""
    primitive, params = visit.primitive, visit.params
    if visit.frame.handler.policy.stateless:
        return primitive.bind(
            *args, **how.mapped(params, lambda j: ChannelCall(visit).body(j).jaxpr)
        )
    original = functools.partial(primitive.bind, **params)
    if all(use.hidden_in for tally in visit.survey.values() for use in tally.uses):
        return original(*args)
    solve, operands, *_ = how.body(params)
    body = rewrite(_on_operands, solve, operands, args).jaxpr
    return run_custom(visit, CustomFunction(body, original, reverse_only=False), args)


def _on_operands(jaxpr: Jaxpr, operands: Sequence[int], args: list[Any]) -> list[Any]:
    return _jax.evaluate(jaxpr, *(args[i] for i in operands))


def hi_rule(_: Any, visit: Visit, args: list[Any]) -> Sequence[Any]:
    """JAX's newer implementations of custom derivatives arrive as high-level primitives."""
    primitive, params = visit.primitive, visit.params
    custom = CustomFunction(
        _jax.expand_hi_primitive(primitive, params),
        functools.partial(primitive.bind, **params),
        reverse_only=_jax.hi_primitive_kind(params) == "CustomVJPTraced",
    )
    return run_custom(visit, custom, args)
