"""The front end: a `Trace` that runs Python code under a handler, on concrete values too.

It needs no tracers. It sees each equation as it is bound, passes most straight to the trace
beneath it, and gives the rest to the handler or to a rule.
"""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive, set_current_trace, take_current_trace

from .. import _jax
from .._base import HarvestError
from .._jax import Jaxpr, Params
from .claims import Survey
from .handler import Context, Frame, Handler
from .survey import survey_equation, survey_jaxpr
from .walking import RewrittenBody, handle, walk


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


def interpret(frame: Frame, f: Callable[[], Any], prepare: Prepare = unprepared) -> Any:
    """Calls `f` under the frame's handler."""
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
            trace.sieve = sieve
            with set_current_trace(trace):
                result = f()
            if trace.failure is not None:  # `f` caught it, but the frame is now incomplete.
                raise trace.failure
            return result
        finally:
            trace.__dict__.clear()
            _IDLE[sieve].append(trace)


# Each new trace adds an entry to the cache of every `jit` that it calls, so they are reused. Those
# entries may skip the trace, so each keeps to the sieve that allowed that.
_IDLE: dict[Handler | None, list["HandlerTrace"]] = collections.defaultdict(list)


def _sieve_of(trace: Any) -> Handler | None:
    """None also above a trace that has lost its sieve, since tracers may now pass through it."""
    if type(trace) is not HandlerTrace:
        return None
    beneath = trace.parent_trace
    return None if type(beneath) is HandlerTrace and _sieve_of(beneath) is None else trace.sieve


# From the jaxpr of a `jit` and the tree of its results, what to compile in their place.
Fuse = Callable[[Jaxpr, Any], RewrittenBody]


def fusing(handler: Handler, fuse: Fuse) -> "HandlerTrace":
    """A trace for calling a `jit` at the bottom. It gets `fuse`, once, if the handler has claims.

    It has no state, so it may serve any number of calls and threads.
    """
    trace = HandlerTrace()
    with take_current_trace() as trace.parent_trace:
        trace.frame, trace.prepare = Frame(Context(handler)), unprepared
        trace.sieve, trace.fuse = handler.policy.sieve, fuse
    return trace


def compiled_as(trace: Any, jaxpr: Jaxpr, out_tree: Any) -> tuple[Jaxpr, Any] | None:
    """What a `jit` under this trace may run without going through it, if anything."""
    if (sieve := _sieve_of(trace)) is None:
        return None
    if not jaxpr.effects and not survey_jaxpr(jaxpr, sieve):
        return jaxpr, out_tree
    if trace.fuse and survey_jaxpr(jaxpr, trace.frame.handler):
        return trace.fuse(jaxpr, out_tree)
    return None


def call_whole(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    """Evaluates a jaxpr as one outermost equation of the innermost `interpret`."""
    with take_current_trace() as trace:
        return trace.process_jaxpr(jaxpr, args)


def handled(handler: Handler | None, f: Callable[..., Any], *args: Any) -> Any:
    """Calls `f` under a stateless handler, if there is one."""
    return interpret(Frame(Context(handler)), lambda: f(*args)) if handler else f(*args)


def beneath_handlers(trace: Any) -> Any:
    """The trace that values under this one belong to."""
    while isinstance(trace, HandlerTrace):
        trace = trace.parent_trace
    return trace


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
    sieve: Handler | None  # That of every trace down to the bottom, if they have one.
    failure: Exception | None = None
    fuse: Fuse | None = None
    # For `lookahead.py`: whether to leave an equation for later, and what to keep of an operand.
    postpones: Callable[[Survey], bool] | None = None
    hold: Callable[[Any], Any] | None = None
    # How to get through a custom JVP or VJP call. Set by the module that has their rule.
    custom_call: Callable[..., Sequence[Any]]

    def __init__(self) -> None:
        super().__init__()
        self.requires_low = False

    def process_primitive(self, primitive: Primitive, args: Any, params: Params, /) -> Any:
        frame, avals = self.frame, [jax.typeof(x) for x in args]
        try:
            survey = survey_equation(frame.handler, primitive, params, avals)
        except HarvestError as error:
            self.failure = self.failure or error
            raise
        if not self.handles_now(survey):
            return primitive.bind_with_trace(self.parent_trace, self._held(args), avals, params)
        direct = frame.handler.claim(primitive, params, avals) is not None
        values = [*args, *getattr(params.get("jaxpr"), "consts", ())]
        outs = self.run(
            Outermost(survey, direct, values),
            lambda: handle(frame, survey, primitive, params, avals, list(args)),
        )
        return outs if primitive.multiple_results else outs[0]

    def process_jaxpr(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        survey = survey_jaxpr(jaxpr, self.frame.handler)
        if survey and not self.handles_now(survey):
            with set_current_trace(self.parent_trace):
                return _jax.evaluate(jaxpr, *self._held(args))
        return self.run(Outermost(survey, False, args), lambda: walk(self.frame, jaxpr, args))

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
        return self.custom_call(primitive, (fun, jvp), params, list(self._held(args)))

    def process_custom_vjp_call(
        self, primitive: Primitive, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        return self.custom_call(primitive, (fun, fwd, bwd), params, list(self._held(args)))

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
