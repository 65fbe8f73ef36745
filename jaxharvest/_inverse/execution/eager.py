"""Runs an inversion that is not under `jit` without compiling its loops at every call.

JAX caches a loop's executable by the identity of its body, and each call of an inversion traces new
bodies. So each loop is looked up by its equations instead. The function is still traced and planned
for every call, and what a loop closes over is passed as data, so nothing can go stale.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, jaxprs_in_params, take_current_trace

from ... import _jax
from ..._base import Setting
from ..._interpreter import (
    Claim,
    Context,
    Frame,
    Handler,
    HandlerTrace,
    Staged,
    chosen,
    filled,
    is_inexact,
    partial_jvp,
    partial_vjp,
    stage,
    transform,
    walk,
)
from ..._jax import Aval, Jaxpr, Params
from ..._program import bind, equations_in, has_custom_rule
from ..graph.closure import Closure
from ..graph.graph import Op
from ..graph.rule import rule_of
from ..lowering.custom import marker_p
from .implicit import can_run
from .schedule import Plan

T = TypeVar("T")
Flat = Callable[..., Sequence[Any]]

# JAX compiles each of these as a whole.
_COMPILED = {"scan", "while", "cond", "shard_map", "custom_linear_solve"}
# Shapes and Python numbers may be a part of a loop's equations, so there is no end of programs.
_PROGRAMS = 64
_REUSING = contextvars.ContextVar("reusing", default=False)


def is_reusing() -> bool:
    """Whether the loops that are being traced will be looked up, which a `custom_vmap` prevents."""
    return _REUSING.get()


def reusing_loops(
    plan: Plan | None, f: Callable[[list[Any]], T], args: list[Any], are_primal: bool = False
) -> T:
    """`f(args)`, with its loops taken from the cache. `plan` is what `f` runs, if known.

    In a JVP rule, `args` that `are_primal` are computed at once, even if the tangents are staged.
    """
    order = _derivatives_around(are_primal)
    if order is None or (plan is not None and _is_straight(plan)):
        return f(args)
    with Setting(_REUSING, True):
        jaxpr, consts, tree = Closure.of(f, args)
    return tree.unflatten(walk(Frame(Context(_Reuse(order))), jaxpr, [*consts, *args]))


def _is_straight(plan: Plan) -> bool:
    """Whether a plan surely holds no loop, so that tracing it would only cost time."""

    def is_formula(op: Op) -> bool:
        unknown = [var for var in op.ins if var.live]
        searched = op.setting.assume or len(set(unknown)) < len(unknown)
        return rule_of(op).is_formula and not searched

    return all(len(step.ops) == 1 and is_formula(*step.ops) for step in plan.steps) and not any(
        any(jaxprs_in_params(op.params)) for op in plan.graph.ops
    )


def _derivatives_around(is_primal: bool = False) -> int | None:
    """How often the running code is differentiated. None if it is staged or must not be cached."""
    if jax.config.values["jax_disable_jit"] or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    if _jax.is_folding_constants() or _jax.rule_lines.value:
        return None  # The latter is `first_nan`, which needs the lines of this very loop.
    order = 0
    with take_current_trace() as trace:
        while not _jax.evaluates(trace):
            if type(trace).__name__ in ("JVPTrace", "LinearizeTrace"):
                order += 1
            elif is_primal and type(trace).__name__ == "JaxprTrace":
                pass
            elif not isinstance(trace, HandlerTrace) and _jax.beneath_vmap(trace) is None:
                return None
            trace = trace.parent_trace
    return order


@dataclasses.dataclass(frozen=True)
class _Reuse(Handler):
    """Runs the outermost equations that hold a loop, or whose derivative may, from the cache."""

    order: int

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        has_body = primitive.name in _COMPILED or any(True for _ in jaxprs_in_params(params))
        return Claim(None, primitive.name) if has_body else None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        bodies = [] if primitive.name == "jit" else list(jaxprs_in_params(params))
        names = {primitive.name, *(eqn.primitive.name for b in bodies for eqn in equations_in(b))}
        may_loop = names & _COMPILED or (self.order and primitive.name == "custom_jvp_call")
        # A high-level primitive may have no forward rule, and a site must see its derivative taken.
        special = _jax.hi_primitive_p.name in names or any(body.effects for body in bodies)
        if not may_loop or (self.order and special):
            return bind(primitive, params, args)
        return _cached(lambda *args: bind(primitive, params, args), args, self.order)


def _run(f: Closure, args: Any, order: int | None) -> Any:
    """Calls a function on the pytrees that it was traced for: from the cache, given an `order`."""
    flat, args = f._replace(consts=[]).evaluate, [*f.consts, *jax.tree.leaves(args)]
    return f.out_tree.unflatten(flat(*args) if order is None else _cached(flat, args, order))


def _cached(f: Flat, args: Sequence[Any], order: int) -> Sequence[Any]:
    """`f(*args)` from the cache, and likewise its derivatives up to this order.

    Custom rules cannot be compared, but the equations that they trace to can. So a derivative is
    traced first, and then looked up as a function that has one derivative fewer.
    """
    if not order:
        avals = [jax.typeof(x) for x in args]
        bare = transform(_jax.trace(f, avals), _Bare())
        staged = stage(functools.partial(_jax.evaluate, bare), (), *avals)
        return _executable(staged.program)(staged.consts, args)

    def rule(xs: Sequence[Any], dots: Sequence[Any]) -> Any:
        moving = [type(dot) is not SymbolicZero and is_inexact(dot) for dot in dots]
        dots = filled(moving, tangents := chosen(moving, dots), [None] * len(dots))
        jvp = Closure.of(functools.partial(partial_jvp, f), xs, dots)
        if not can_run(jvp.jaxpr):  # From a `custom_vjp`: it can only be transposed.
            return partial_jvp(_in_reverse(f, moving, order), xs, dots)
        # In forward mode the tangents are values, and JAX would not linearize either. That matters:
        # its older releases drop some custom rules when they linearize a `scan`.
        if order == 1 or _derivatives_around() is not None:
            return _run(jvp, (xs, dots), order - 1)

        def linearize(*xs: Any) -> Any:
            return jax.linearize(lambda *some: f(*filled(moving, some, xs)), *chosen(moving, xs))

        # JAX drops a `custom_jvp` that is applied to tangents, so the linear part cannot have one.
        outs, linear = _run(Closure.of(linearize, *xs), xs, order - 1)
        call = Closure.of(lambda linear, dots: linear(*dots), linear, tangents)
        return outs, _run(call, (linear, tangents), None if _repeats_rules(call.jaxpr) else 0)

    cached = jax.custom_jvp(lambda *args: _cached(f, args, 0))
    cached.defjvp(rule, symbolic_zeros=True)
    return cached(*args)


def _repeats_rules(jaxpr: Jaxpr) -> bool:
    """Whether a linear function has a custom rule that a further derivative needs, as remat may."""

    def differentiated(eqn: Any) -> Any:
        is_solve = eqn.primitive is lax.linear_solve_p  # Only its matrix has a derivative.
        return eqn.params["jaxprs"][:2] if is_solve else jaxprs_in_params(eqn.params)

    return any(
        has_custom_rule(eqn.primitive) or any(map(_repeats_rules, differentiated(eqn)))
        for eqn in _jax.parts(jaxpr)[0].eqns
    )


def _in_reverse(f: Flat, moving: Sequence[bool], order: int) -> Flat:
    """`f`, whose forward and backward passes each come from the cache."""

    def forward(*xs: Any) -> Any:
        return _run(Closure.of(lambda xs: partial_vjp(f, xs, moving), xs), xs, order - 1)

    def backward(*args: Any) -> Any:
        call = Closure.of(lambda pullback, cts: tuple(pullback(cts)), *args)
        return _run(call, args, _derivatives_around())

    cached = jax.custom_vjp(lambda *xs: _cached(f, xs, 0))
    cached.defvjp(forward, backward)
    return cached


@functools.lru_cache(_PROGRAMS)
def _executable(program: Any) -> Any:
    return jax.jit(lambda consts, args: Staged(consts, program)(*args))


@dataclasses.dataclass(frozen=True)
class _Bare(Handler):
    """Drops the custom rules of cached code. Never asked for, they would keep arrays alive."""

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        has_rule = has_custom_rule(primitive) or primitive in (marker_p, lax.linear_solve_p)
        return Claim(None, primitive.name, may_hide=True) if has_rule else None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        if primitive is marker_p:
            return args[params["count"] :]
        if has_custom_rule(primitive):
            return _jax.evaluate(transform(_jax.close(params["call_jaxpr"]), self), *args)
        # A linear solve may yet be transposed. Its bodies compare by identity.
        bodies = (body and self._first_equal(body) for body in params["jaxprs"])
        return bind(primitive, dict(params, jaxprs=params["jaxprs"]._make(bodies)), args)

    def _first_equal(self, body: Jaxpr) -> Jaxpr:
        """The first jaxpr that was seen with the same equations."""
        run = functools.partial(_jax.evaluate, transform(body, self))
        staged = stage(run, (), *body.in_avals)
        return body if staged.consts else _closed(staged.program)


@functools.lru_cache(4 * _PROGRAMS)
def _closed(program: Any) -> Jaxpr:
    return _jax.close(program.jaxpr)
