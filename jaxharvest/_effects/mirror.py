"""Lets a `jax.grad` or a `jax.jvp` inside `pure` differentiate through variables.

JAX strips the tangent from a value before `pure` sees its assignment, so a later read would have no
derivative. The function that is differentiated therefore runs under one more handler. That passes
every operation on, and keeps a *mirror* of each assigned value: a copy that still has its tangent.
A later read gives the mirror.

Functions with a custom derivative are not entered, since JAX runs their rules in their place. A
variable that would carry a derivative into, out of or between them is refused.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, set_current_trace, take_current_trace

from .. import _jax
from .._base import StateError
from .._interpreter import (
    Claim,
    Context,
    Frame,
    Outermost,
    Survey,
    interpret,
    is_inexact,
    survey_jaxpr,
)
from .._jax import Aval, Params
from .._program import bind, has_custom_rule
from .._runtime import Name, Replay, conform, install_hooks, place
from .calls import variable
from .operations import StateOp, state_p
from .run import Known, PureRun, check_type, running
from .threader import Threader, fitted

_ACCESSES = ("read", "assign", "create")


class _Mirror(NamedTuple):
    """A variable's leaves as they were last assigned, with None for integers."""

    leaves: list[Any]
    is_set: Any


class _CustomKey(NamedTuple):
    """The key of a call of a function with a custom derivative, which holds these operations."""

    operations: tuple[StateOp, ...]


@dataclasses.dataclass(frozen=True)
class _ReplayWrites(Replay):
    """For a loop condition that runs a second time only to update the mirrors.

    It passes assignments on, which `pure` then refuses as repeats, and answers all else with zeros.
    """

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        if primitive is state_p and claim.info.kind not in ("assign", "create"):
            return list(map(jnp.zeros_like, claim.info.results))
        return super().apply(frame, claim, primitive, params, args)


@dataclasses.dataclass(frozen=True)
class _Mirroring(Threader):
    """Claims the reads and writes of variables, and keeps each mirror in a cell."""

    policy = Threader.policy._replace(in_replay=_ReplayWrites())

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if has_custom_rule(primitive):
            inside = _accesses(survey_jaxpr(params["call_jaxpr"], Threader("variables")))
            if inside:
                return Claim(_CustomKey(inside), inside[0], writes=inside[0].kind != "read")
        if primitive is state_p and (operation := params["operation"]).kind in _ACCESSES:
            return Claim(self.path(operation), operation, writes=operation.kind != "read")
        return None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        key, operation = claim.key, claim.info
        mirror = frame.cells.get(key, frame.consts.get(key))
        if mirror is not None and operation.kind != "read":
            frame.cells[key] = _written(mirror, operation, args)
        outs = bind(primitive, params, args)
        if mirror is None or operation.kind != "read":
            return outs
        return [_read(x, own, mirror.is_set) for x, own in zip(outs, mirror.leaves, strict=True)]


def _accesses(survey: Survey) -> tuple[StateOp, ...]:
    infos = (use.info for tally in survey.values() for use in tally.uses)
    return tuple(operation for operation in infos if operation.kind in _ACCESSES)


def _written(old: _Mirror, operation: StateOp, args: list[Any]) -> _Mirror:
    when, leaves = (np.True_, args) if operation.kind == "assign" else (args[0], args[1:])
    pairs = zip(leaves, old.leaves, strict=True)
    new = [None if own is None else fitted(x, own, operation) for x, own in pairs]
    if not isinstance(when, jax.core.Tracer):
        return _Mirror(new, np.True_) if when else old
    when &= ~operation.but(kind="made")()[0]
    new = jax.tree.map(functools.partial(jnp.where, when), new, old.leaves)
    return _Mirror(new, old.is_set | when)


def _read(value: Any, mirrored: Any, is_set: Any) -> Any:
    """The value from `pure`, with the mirror's tangent unless an outer plant has changed it."""
    if mirrored is None:
        return value
    mirrored = conform(mirrored, jax.typeof(value))
    return conform(jnp.where(is_set & (mirrored == value), mirrored, value), jax.typeof(value))


class _Derivative:
    """One call of a function that is differentiated."""

    def __init__(self, run: PureRun) -> None:
        self._run, self._handler = run, _Mirroring(scope=place.get().scope)
        self._frame = Frame(Context(self._handler))
        self._set_in_custom: dict[str, StateOp] = {}
        self._absolute: dict[bool, StateOp] = {}  # An operation with each kind of name.

    def call(self, f: Callable[[], Any]) -> Any:
        out = interpret(self._frame, f, self._prepare, custom_call=self._custom_call)
        if self._frame.cells and len(self._absolute) > 1:
            # In another scope, other names would be one variable.
            source = self._absolute[True].source
            StateOp("placed", Name((), ""), source, assumed=self._handler.scope)()
        return out

    def _known(self, operation: StateOp) -> Known:
        known = self._run.known.get(self._handler.path(operation))
        return known or self._run.typed(operation.tree, operation.avals)

    def _sets_floats(self, operation: StateOp) -> bool:
        return operation.kind != "read" and any(map(is_inexact, self._known(operation).avals))

    @contextlib.contextmanager
    def _prepare(self, frame: Frame, outermost: Outermost) -> Iterator[None]:
        own = _accesses({k: t for k, t in outermost.survey.items() if isinstance(k, str)})
        for operation in own:
            path, known = self._handler.path(operation), self._known(operation)
            self._absolute.setdefault(operation.absolute, operation)
            if path in frame.cells or self._sets_floats(operation):
                check_type(operation.but(name=Name((), path)), known)
                if path not in frame.cells:
                    frame.cells[path] = _Mirror(list(map(_zeros, known.avals)), np.False_)
        calls = {k: t.extent for k, t in outermost.survey.items() if isinstance(k, _CustomKey)}
        # A call that runs again may read what it, or a later call, has set.
        for call in [*calls, *(call for call, extent in calls.items() if not extent.single)]:
            self._note_custom(call.operations)
        for operation in own:
            write = self._set_in_custom.get(self._handler.path(operation))
            if write and operation.kind == "read":
                raise _crosses(write, "is set", f"read outside it (at {operation.source})")
        yield

    def _note_custom(self, operations: Sequence[StateOp]) -> None:
        """Checks the operations of one call of a function with a custom derivative."""
        for read in (operation for operation in operations if operation.kind == "read"):
            if (path := self._handler.path(read)) in self._frame.cells:
                raise _crosses(read, "is read", "set outside it")
            if write := self._set_in_custom.get(path):
                raise _crosses(read, "is read", f"set in an earlier such call (at {write.source})")
        for operation in filter(self._sets_floats, operations):
            self._set_in_custom[self._handler.path(operation)] = operation

    def _custom_call(
        self, trace: Any, primitive: Primitive, subfuns: Any, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        """Binds the call as it is, but watches the function or forward rule that JAX then runs."""
        met: list[StateOp] = []

        def note(frame: Frame, outermost: Outermost) -> Any:
            for key, tally in outermost.survey.items():
                met.extend(
                    key.operations if isinstance(key, _CustomKey) else _accesses({key: tally})
                )
            return contextlib.nullcontext()

        def watched(handler: Threader, f: Callable[..., Any], *args: Any) -> Any:
            return interpret(Frame(Context(handler)), lambda: f(*args), note)

        if not _jax.is_jax_function(*subfuns[:2]):
            forward = (_jax.run_through(f, watched, _Watching()) for f in subfuns[:2])
            subfuns = (*forward, *subfuns[2:])
        with set_current_trace(trace.parent_trace):
            outs = primitive.bind(*args, subfuns=subfuns, **params)
        self._note_custom(met)
        return outs


@dataclasses.dataclass(frozen=True)
class _Watching(_Mirroring):
    """Lists the operations inside a function with a custom derivative, and changes none."""

    policy = _Mirroring.policy._replace(stateless=True, spares_backward=True, shared_cells=None)


def _zeros(aval: Aval) -> Any:
    return jnp.zeros_like(_jax.type_inside(aval)) if is_inexact(aval) else None


def _crosses(operation: StateOp, inside: str, outside: str) -> StateError:
    return StateError(
        f"{operation} {inside} in a function with a custom derivative, and {outside}, under one "
        "`jax.grad` or `jax.jvp`. The rule knows nothing of the variable, so the derivative would "
        "miss that path. Pass the value as an argument or a result."
    )


def mirrored(f: Callable[..., Any]) -> Callable[..., Any]:
    """What JAX differentiates in the place of `f`."""
    if (run := running()) is None:
        return f

    @functools.wraps(f)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _Derivative(run).call(lambda: f(*args, **kwargs))

    return wrapper


def _check_derivatives() -> bool:
    def f(x: Any) -> Any:
        with take_current_trace() as trace:
            kinds.add(type(trace))
        variable("v", lambda: np.float32(0))
        return x

    def differentiate() -> None:
        with take_current_trace() as trace:
            kinds.add(type(trace))
        jax.make_jaxpr(lambda x: (jax.grad(f)(x), jax.jvp(f, (x,), (x,))))(1.0)

    kinds: set[type] = set()
    PureRun({"v": np.float32(0)}, {}, create=False, modify=False).call(differentiate)
    return len(kinds) == 1  # `f` ran under a handler each time.


DERIVATIVES = _jax.Hook(
    "`jvp` and `linearize`",
    lambda: _jax.patch_derivatives(mirrored),
    _check_derivatives,
    lambda primitive, params: primitive is state_p and _jax.is_under("jvp"),
)


def install() -> None:
    install_hooks()
    _jax.install(DERIVATIVES)
