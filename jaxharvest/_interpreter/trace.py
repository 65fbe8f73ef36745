"""Runs Python code or a jaxpr under a handler.

Python code runs under a `HandlerTrace`, which needs no tracers and so works on concrete values too.
A jaxpr is evaluated by `walk`. Both bind most equations as they are, and give those with claims to
`handle`, which calls the handler or a rule. Rules enter bodies and custom derivatives by calling
back, so these functions are mutually recursive.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive, set_current_trace, take_current_trace
from jax.extend.core.primitives import closed_call_p, jit_p

from .. import _jax
from .._base import NEEDS_VALUES, Setting
from .._jax import Aval, Jaxpr, Params
from .._program import Environment, bind, higher_order, source_of
from .channels import Inputs, extents_of
from .claims import Claim, Survey
from .handler import Context, Frame, Handler, Policy
from .meshes import is_another_mesh, on_mesh, reshard, retype, spec_of
from .rewriting import RewrittenBody, in_avals, rewrite
from .rules.custom import CustomFunction, follow_custom, run_custom
from .rules.table import Rule, rule_for
from .rules.visit import Interpreter, Visit
from .survey import refuse_inside, survey_equation, survey_equations, survey_jaxpr


class Outermost(NamedTuple):
    """An equation at the top of the program that has claims.

    Attributes:
        direct: Whether it is itself the claim, rather than a body that holds some.
        values: Its operands, and what its bodies close over.
    """

    survey: Survey
    direct: bool
    values: Sequence[Any]


# Entered around each outermost equation, to fill the frame's channels for its claims.
Prepare = Callable[[Frame, Outermost], contextlib.AbstractContextManager[Any]]


def unprepared(frame: Frame, equation: Outermost) -> Any:
    return contextlib.nullcontext()


# Offered each primitive with its operands and parameters, before any survey. It returns the
# results, or None to leave the equation to the handler.
Shortcut = Callable[[Primitive, Sequence[Any], Params], Sequence[Any] | None]
# Runs a call of a custom derivative's function in the handler's place. It gets the trace, the
# primitive, the function and its rules, the parameters and the operands.
RunCustom = Callable[[Any, Primitive, Any, Params, list[Any]], Sequence[Any]]
# A function like `handle`.
Handle = Callable[[Frame, Survey, Primitive, Params, Sequence[Aval], list[Any]], Sequence[Any]]

# Set under a handler of JAX's own primitives, which would notice a loop that stops or runs twice.
sees_primitives: Any = jax.make_user_context(False)


def interpret(
    frame: Frame,
    f: Callable[[], Any],
    prepare: Prepare = unprepared,
    shortcut: Shortcut | None = None,
    custom_call: RunCustom | None = None,
    outermost: Handle | None = None,
) -> Any:
    """Calls `f` under the frame's handler. `outermost` takes the place of `handle` at the top."""
    if frame.handler.policy.enters_jax_functions and not sees_primitives.value:
        with sees_primitives(True):
            return interpret(frame, f, prepare, shortcut, custom_call, outermost)
    sieve, is_outermost = frame.handler.policy.sieve, _jax.is_untransformed()
    with take_current_trace() as parent:
        if not (is_outermost or sieve is _sieve_of(parent)):
            sieve = None
        try:
            trace = _IDLE[sieve].pop()
        except IndexError:
            trace = HandlerTrace()
        try:
            trace.parent_trace, trace.frame, trace.prepare = parent, frame, prepare
            trace.sieve, trace.shortcut, trace.custom_call = sieve, shortcut, custom_call
            trace.outermost = outermost or handle
            with set_current_trace(trace):
                result = f()
            if trace.failure is not None:  # `f` caught it, but the frame is now incomplete.
                raise trace.failure
            return result
        finally:
            trace.__dict__.clear()
            _IDLE[sieve].append(trace)


# The trace is part of the key of `jit`'s C++ cache, so a new trace for each call would always miss:
# idle ones are reused. A cached call skips the trace if its sieve claimed nothing there. So a trace
# is reused only with the same sieve, or another handler's claims would be skipped.
_IDLE: dict[Handler | None, list["HandlerTrace"]] = collections.defaultdict(list)


def _sieve_of(trace: Any) -> Handler | None:
    """None also above a trace that has lost its sieve, since tracers may now pass through it."""
    if type(trace) is not HandlerTrace:
        return None
    beneath = trace.parent_trace
    return None if type(beneath) is HandlerTrace and _sieve_of(beneath) is None else trace.sieve


# From the jaxpr of a `jit` and the tree of its results, what to compile in their place.
Fuse = Callable[[Params, Any], RewrittenBody]


def fusing(handler: Handler, fuse: Fuse) -> "HandlerTrace":
    """A trace for calling a `jit` at the bottom. It gets `fuse`, once, if the handler has claims.

    It has no state, so it may serve any number of calls and threads.
    """
    trace = HandlerTrace()
    with take_current_trace() as trace.parent_trace:
        trace.frame, trace.prepare = Frame(Context(handler)), unprepared
        trace.sieve, trace.fuse, trace.outermost = handler.policy.sieve, fuse, handle
    return trace


def compiled_as(trace: Any, params: Params, out_tree: Any) -> tuple[Jaxpr, Any] | None:
    """What a `jit` under this trace may run without going through it, if anything."""
    if (sieve := _sieve_of(trace)) is None:
        return None
    jaxpr = params["jaxpr"]
    if not jaxpr.effects and not survey_jaxpr(jaxpr, sieve):
        return jaxpr, out_tree
    if trace.fuse and survey_jaxpr(jaxpr, trace.frame.handler):
        return trace.fuse(params, out_tree)
    return None


def call_whole(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    """Evaluates a jaxpr as one outermost equation of the innermost `interpret`."""
    with take_current_trace() as trace:
        return trace.process_jaxpr(jaxpr, args)


def handled(
    handler: Handler | None, f: Callable[..., Any], *args: Any, inputs: Inputs | None = None
) -> Any:
    """Calls `f` under a handler, if there is one. It is stateless, or reads only `inputs`."""
    return interpret(Frame(Context(handler), inputs), lambda: f(*args)) if handler else f(*args)


def beneath_handlers(trace: Any) -> Any:
    """The trace that values under this one belong to."""
    while isinstance(trace, HandlerTrace):
        trace = trace.parent_trace
    return trace


def is_handled_at_once() -> bool:
    """Whether an equation that is bound now goes to a handler, and through nothing else first."""
    with take_current_trace() as trace:
        return isinstance(trace, HandlerTrace) and trace.postpones is None


def bind_quickly(primitive: Primitive, x: jax.Array, **params: Any) -> None:
    """Binds a primitive with no results. A concrete `x` reaches a `Shortcut` without JAX's help."""
    if not isinstance(x, jax.core.Tracer):
        with take_current_trace() as trace:
            is_ours = type(trace) is HandlerTrace
            if is_ours and trace.by_shortcut(primitive, (x,), params) is not None:
                return
    primitive.bind(x, **params)


def is_concrete() -> bool:
    """Whether equations that are bound now are evaluated, and never staged or differentiated."""
    with take_current_trace() as trace:
        while beneath := (
            trace.parent_trace if isinstance(trace, HandlerTrace) else _jax.beneath_vmap(trace)
        ):
            trace = beneath
        return _jax.evaluates(trace)


class HandlerTrace(jax.core.Trace):
    parent_trace: Any  # By this name JAX finds the traces beneath.
    frame: Frame
    prepare: Prepare
    outermost: Handle
    sieve: Handler | None  # That of every trace down to the bottom, if they have one.
    failure: Exception | None = None
    fuse: Fuse | None = None
    shortcut: Shortcut | None = None
    custom_call: RunCustom | None = None
    # For `lookahead.py`: whether to leave an equation for later, and what to keep of an operand.
    postpones: Callable[[Survey], bool] | None = None
    hold: Callable[[Any], Any] | None = None

    def __init__(self) -> None:
        super().__init__()
        self.requires_low = False

    def process_primitive(self, primitive: Primitive, args: Any, params: Params, /) -> Any:
        if (outs := self.by_shortcut(primitive, args, params)) is not None:
            return outs
        try:
            frame = self.frame
            # A `jit` may take many weights, whose types are slow to look up.
            avals = in_avals(params["jaxpr"]) if primitive is jit_p else list(map(jax.typeof, args))
            survey = survey_equation(frame.handler, primitive, params, avals)
        except Exception as error:
            self.failure = self.failure or error
            raise
        if not self.handles_now(survey):
            return primitive.bind_with_trace(self.parent_trace, self._held(args), avals, params)
        direct = frame.handler.claim(primitive, params, avals) is not None
        values = [*args, *getattr(params.get("jaxpr"), "consts", ())]
        outs = self.run(
            Outermost(survey, direct, values),
            lambda: self.outermost(frame, survey, primitive, params, avals, list(args)),
        )
        return outs if primitive.multiple_results else outs[0]

    def by_shortcut(self, primitive: Primitive, args: Any, params: Params) -> Sequence[Any] | None:
        try:
            return self.shortcut(primitive, args, params) if self.shortcut else None
        except Exception as error:
            self.failure = self.failure or error
            raise

    def process_jaxpr(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        survey = survey_jaxpr(jaxpr, self.frame.handler)
        if survey and not self.handles_now(survey):
            with set_current_trace(self.parent_trace):
                return _jax.evaluate(jaxpr, *self._held(args))
        call = survey, closed_call_p, {"call_jaxpr": jaxpr}, in_avals(jaxpr), list(args)
        return self.run(Outermost(survey, False, args), lambda: self.outermost(self.frame, *call))

    def handles_now(self, survey: Survey) -> bool:
        """Whether an equation goes to the handler, and not to the trace beneath."""
        return bool(survey) and not (self.postpones and self.postpones(survey))

    def _held(self, args: Sequence[Any]) -> Sequence[Any]:
        return args if self.hold is None else list(map(self.hold, args))

    def run(self, equation: Outermost, f: Callable[[], Any]) -> Any:
        """Calls `f` beneath this trace, with the frame prepared for the equation."""
        try:
            with set_current_trace(self.parent_trace), self.prepare(self.frame, equation):
                return f()
        except Exception as error:
            if equation.survey:
                self.failure = self.failure or error
            raise

    def process_custom_jvp_call(
        self, primitive: Primitive, fun: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        return _custom_call(self, primitive, (fun, jvp), params, list(self._held(args)))

    def process_custom_vjp_call(
        self, primitive: Primitive, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        return _custom_call(self, primitive, (fun, fwd, bwd), params, list(self._held(args)))

    def process_shard_map(self, primitive: Primitive, fun: Any, args: Any, **params: Any) -> Any:
        with set_current_trace(self.parent_trace):
            jaxpr, rebuild = _jax.trace_shard_map(primitive, fun, args, params)
            return rebuild(self.process_jaxpr(jaxpr, args))

    def stage_value(self, val: Any) -> Any:
        return self.parent_trace.stage_value(*self._held([val]))

    # Only JAX 0.10 calls these two.

    def process_call(self, primitive: Primitive, fun: Any, args: Any, params: Params, /) -> Any:
        with set_current_trace(self):
            return fun.call_wrapped(*args)

    def cur_qdd(self, x: Any) -> Any:
        return self.parent_trace.cur_qdd(x)


def _custom_call(
    trace: HandlerTrace, primitive: Primitive, subfuns: Any, params: Params, args: list[Any]
) -> Sequence[Any]:
    """Calls a function with a custom derivative that is still Python code, and not a jaxpr."""
    if trace.custom_call:
        return trace.custom_call(trace, primitive, subfuns, params, args)
    frame, (fun, *rules) = trace.frame, subfuns
    visit = Visit(_INTERPRETER, frame, {}, primitive, dict(params, subfuns=subfuns))
    with set_current_trace(trace.parent_trace):
        if not frame.handler.policy.enters_jax_functions and _jax.is_jax_function(fun, rules[0]):
            return primitive.bind(*args, subfuns=subfuns, **params)
        if frame.handler.policy.stateless:
            return follow_custom(visit, args)
        if is_concrete():  # Nothing beneath could ask for the rule.
            with set_current_trace(trace):
                return fun.call_wrapped(*args)
        try:
            with Setting(_jax.has_late_rule, True):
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
            custom = CustomFunction(body, original, len(rules) == 2, len(consts))
            equation, visit = Outermost(survey, False, args), visit._replace(survey=survey)
            outs = trace.run(equation, lambda: run_custom(visit, custom, [*consts, *args]))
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

    values = [jax.lax.stop_gradient(x) for x in args]
    interpret(Frame(frame.context), lambda: fun.call_wrapped(*values), refuse)
    _jax.forget_run(fun)


# Jaxprs


def walk(frame: Frame, jaxpr: Jaxpr, args: Sequence[Any], how: Handle | None = None) -> list[Any]:
    """Evaluates a jaxpr under the frame's handler. `how` takes the place of `handle`."""
    _, surveys = survey_equations(jaxpr, frame.handler)
    env, (jaxpr, _) = Environment.of(jaxpr, args), _jax.parts(jaxpr)
    run_equations(frame, env, jaxpr.eqns, surveys, how or handle)
    return env.read(jaxpr.outvars)


def run_equations(
    frame: Frame, env: Environment, eqns: Sequence[Any], surveys: Sequence[Survey], how: Handle
) -> None:
    for eqn, survey in zip(eqns, surveys, strict=True):
        if not survey:
            env.run([eqn])
            continue
        with source_of(eqn), eqn.ctx.manager:
            avals = [atom.aval for atom in eqn.invars]
            outs = how(frame, survey, eqn.primitive, eqn.params, avals, env.read(eqn.invars))
        env.write(eqn.outvars, outs)


def handle(
    frame: Frame,
    survey: Survey,
    primitive: Primitive,
    params: Params,
    avals: Sequence[Aval],
    args: list[Any],
    rule: Rule | None = None,
) -> Sequence[Any]:
    """Runs an equation that the handler claims, or that holds one, by default with its own rule."""
    if is_another_mesh(frame.mesh):
        return _across_meshes(
            frame, survey, lambda f: handle(f, survey, primitive, params, avals, args, rule)
        )
    if claim := frame.handler.claim(primitive, params, avals):
        outs = frame.handler.apply(frame, claim, primitive, params, args)
        frame.advance(claim.key, 1)
        return outs
    how = higher_order(primitive)
    if rule := rule or rule_for(how):
        return rule(how, Visit(_INTERPRETER, frame, survey, primitive, params), args)
    return bind(primitive, params, args)


def _across_meshes(frame: Frame, survey: Survey, run: Callable[[Frame], Any]) -> Sequence[Any]:
    """Inside `auto_axes` or `explicit_axes` arrays have other types, so channels are cast."""
    with on_mesh(frame.mesh):
        inputs = frame.inputs(survey)
    inner = Frame(frame.context, jax.tree.map(retype, inputs))
    outs = run(inner)
    outputs = inner.outputs(extents_of(survey))
    with on_mesh(frame.mesh):
        outputs = jax.tree.map(retype, outputs)
        cells = jax.tree.map(lambda x, old: reshard(x, spec_of(old)), outputs.cells, inputs.cells)
        frame.absorb(survey, outputs._replace(cells=cells))
    return outs


def transform(jaxpr: Jaxpr, handler: Handler | None) -> Jaxpr:
    """Rewrites a closed jaxpr with a stateless handler."""
    if handler is None or not survey_jaxpr(jaxpr, handler):
        return jaxpr
    return rewrite(_transform, jaxpr, handler, in_avals(jaxpr)).jaxpr


def _transform(jaxpr: Jaxpr, handler: Handler, args: list[Any]) -> list[Any]:
    return walk(Frame(Context(handler)), jaxpr, args)


# Code that runs a second time

PRINTING = ("debug_callback", "debug_print")


@dataclasses.dataclass(frozen=True)
class _Unprint(Handler):
    policy: Policy = Handler.policy

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        return Claim(None, "A debug callback") if primitive.name in PRINTING else None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        return []


def silenced(jaxpr: Jaxpr, silencer: Handler | None = None) -> Jaxpr:
    """A copy that prints nothing. `silencer`, a policy's `in_replay`, takes out other effects."""
    return transform(transform(jaxpr, silencer), _Unprint())


def silently(silencer: Handler, f: Callable[..., Any], *args: Any) -> Any:
    """Calls `f` as `silenced` would have rewritten it."""
    unprint = _Unprint(Policy(spares_backward=silencer.policy.spares_backward))
    return handled(unprint, handled, silencer, f, *args)


_INTERPRETER = Interpreter(walk, handled, silenced, is_concrete)
