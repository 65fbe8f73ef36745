"""Replays a tape with labels, an equation at a time, and turns a label back into its origin."""

import bisect
import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from .. import _jax
from .._base import UnsupportedError, caller
from .._program import bind, inner_jaxprs, is_ref
from .callbacks import CallbackRecord, Playback
from .clock import Clock, Reading
from .labels import INF, LAST_TIME, Marked, NanSearch, is_float, overall
from .report import Origin, report
from .shadow import Labeller
from .tape import Tape

Found = tuple[Origin, tuple[int, ...]]


class _CompiledShadow:
    """Runs an equation with labels. Equations that are alike share one, to compile once."""

    def __init__(self, eqn: Any, search: NanSearch, constants: Sequence[bool]) -> None:
        self.origins: list[Origin] = []
        self._failures: list[tuple[int, Reading]] = []
        self._constants: list[bool] = []
        self._playback = Playback()

        def run(pairs: Any, reading: Reading, target: Any) -> Any:
            clock = Clock(self.origins, target, reading)
            shadow = Labeller(search, clock, self._failures, self._playback)
            ins = _marked(pairs, constants)
            with eqn.ctx.manager:
                outs = shadow.equation(eqn, ins)
            self._constants = [x.constant for x in outs]
            return [x[:2] for x in outs], shadow.clock.read()

        # A `Ref` can be passed to `jit`, but not made in one and returned.
        is_jitted = eqn.primitive.name not in ("new_ref", "empty_ref", "freeze")
        self._run = jax.jit(run) if is_jitted else run

    def __call__(
        self, ins: Sequence[Marked], calls: Sequence[CallbackRecord], now: int, target: int = -1
    ) -> tuple[list[Marked], Reading, int | None]:
        """Returns the results, the clock, and the label of the check that raised, if one did."""
        self._failures.clear()
        self._playback.start(calls)
        try:
            pairs, reading = jax.block_until_ready(
                self._run([x[:2] for x in ins], Reading.at(now), np.int32(target))
            )
            jax.effects_barrier()
        except Exception:
            if not self._failures:
                raise
            _jax.forget_failed_effects()
            label, reading = self._failures[0]
            return [], reading, label
        if self._playback.missed:
            raise unrepeatable()
        return _marked(pairs, self._constants), reading, None


class TapeReplay:
    """The labels of a tape's variables.

    Args:
        arguments: The names of the sources that were passed in. They get the earliest times.
    """

    def __init__(self, tape: Tape, search: NanSearch, arguments: Mapping[Var, str]) -> None:
        self._tape, self._search, self._now = tape, search, 1
        self._arguments = arguments
        self._steps: dict[Hashable, _CompiledShadow] = {}
        # When each equation that made a label began, and how to find the origin of a time in it.
        self._starts: list[int] = []
        self._finders: list[tuple[Any, Callable[[int], Found | None]]] = []
        self._eqn: Any = None
        self._env = {
            var: self._source(var, Origin("argument", argument=name))._replace(constant=False)
            for var, name in arguments.items()
        }

    def labels(self, wanted: Sequence[Var]) -> list[int]:
        self._run_up_to(wanted)
        return [int(overall(np.uint32(0), self._read(var, Origin()).label)) for var in wanted]

    def labels_within(self, var: Var) -> list[int]:
        """The different labels of a variable's elements, once `labels` has computed it."""
        label = self._read(var, Origin()).label
        return [0] if label is None else np.unique(label).tolist()

    def holds_infinity(self, var: Var) -> bool:
        """Whether it has an infinity that no label marks, once `labels` has computed it."""
        value = self._read(var, Origin()).value
        return is_float(var.aval) and not self._search.inf and bool(jnp.isinf(value).any())

    def failure(self) -> int:
        """The label of the check at which the last equation raised."""
        *_, eqn = self._tape.eqns
        _refuse_closed_over_refs(eqn)
        self._run_up_to(eqn.invars, self._tape.eqns[:-1])
        self._eqn = eqn
        ins = [self._read(var, Origin.of(eqn)) for var in eqn.invars]
        if not inner_jaxprs(eqn):
            return int(overall(np.uint32(0), *(x.label for x in ins)))
        return self._shadowed(eqn, ins)[1] or 0

    def origin(self, label: int) -> Found:
        time = self._search.time_of(label)
        if time >= LAST_TIME:
            raise UnsupportedError(
                f"`first_nan` counts at most {LAST_TIME:,} operations, and this NaN comes later. "
                f"Start from a later state of the loop. (Called at {caller()}.)"
            )
        eqn, find = self._finders[bisect.bisect_right(self._starts, time) - 1]
        if (found := find(time)) is None:
            raise unrepeatable()
        if found[0].primitive == "constant" and eqn is not None:
            self._check_constant(found[0], eqn)
        return found

    def _check_constant(self, origin: Origin, eqn: Any) -> None:
        """Refuses to blame a constant if Python may have computed it from an earlier NaN."""
        if not (handed := self._tape.handed_before(eqn)):
            return
        replay = TapeReplay(self._tape, self._search, self._arguments)
        label = max(replay.labels(handed))
        if label >= INF and (suspect := replay.origin(label))[0].primitive != "constant":
            raise UnsupportedError(
                f"The NaN at {origin.source(caller())} is a constant, or was computed by NumPy or "
                f"Python, where `first_nan` cannot follow it. Keep it in JAX arrays. (Called at "
                f"{caller()}.) It may come from this one, which Python had read:\n"
                f"{report(*suspect, self._search.what, '', None, caller())}"
            )

    def _run_up_to(self, wanted: Sequence[Var], eqns: Sequence[Any] | None = None) -> None:
        """Runs only what these variables depend on, and frees each value after its last use."""
        needed, program = set(wanted), []
        for eqn in reversed(self._tape.eqns if eqns is None else eqns):
            uses_refs = any(is_ref(var) for var in eqn.invars)
            if uses_refs or needed.intersection(eqn.outvars):
                _refuse_closed_over_refs(eqn)
                program.append((eqn, {*eqn.invars, *eqn.outvars} - needed))
                needed.update(eqn.invars)
        for eqn, dead in reversed(program):
            self._eqn = eqn
            outs = self._equation(eqn, [self._read(var, Origin.of(eqn)) for var in eqn.invars])
            self._env.update(zip(eqn.outvars, outs, strict=True))
            for var in dead:
                del self._env[var]
        self._eqn = None

    def _read(self, var: Var, user: Origin) -> Marked:
        if var not in self._env:
            self._env[var] = self._source(var, user._replace(primitive="constant"))
        return self._env[var]

    def _source(self, var: Var, origin: Origin) -> Marked:
        value = self._tape.sources[var]
        if is_ref(var):
            raise _foreign_ref()
        if not self._search.holds_bad(value):
            return Marked(value, None, True)
        self._starts.append(self._now)
        self._finders.append((self._eqn, lambda _: (origin, ())))
        self._now += 1
        return Marked(value, self._search.settled(jnp.asarray(value), None, self._now - 1), True)

    def _equation(self, eqn: Any, ins: Sequence[Marked]) -> Sequence[Marked]:
        """Runs an equation, and skips the labels if its operands and results are all healthy."""
        is_simple = not (
            eqn.effects or id(eqn) in self._tape.calls or any(map(is_ref, eqn.outvars))
        )
        may_hide = self._search.failure and inner_jaxprs(eqn)  # A NaN inside may steer a result.
        if is_simple and not may_hide and all(x.label is None for x in ins):
            with eqn.ctx.manager:
                outs = bind(eqn.primitive, eqn.params, [x.value for x in ins])
            if not any(map(self._search.holds_bad, outs)):
                return list(map(Marked, outs))
        marked, failure = self._shadowed(eqn, ins)
        if failure is not None:
            raise unrepeatable()
        return marked

    def _shadowed(self, eqn: Any, ins: Sequence[Marked]) -> tuple[list[Marked], int | None]:
        constants = tuple(x.constant for x in ins)
        types = tuple((var.aval, x.label is None) for var, x in zip(eqn.invars, ins, strict=True))
        key = (eqn.primitive, tuple(eqn.params.items()), eqn.ctx, constants, types)
        if key not in self._steps:
            self._steps[key] = _CompiledShadow(eqn, self._search, constants)
        step, start, has_refs = self._steps[key], self._now, any(map(is_ref, eqn.invars))
        before = _copied(ins) if has_refs else ins
        calls = self._tape.calls.get(id(eqn), ())
        outs, reading, failure = step(ins, calls, start)
        self._now = int(reading.now)

        arrays = [x.label for x in outs if isinstance(x.label, jax.Array)]
        with eqn.ctx.manager:
            is_new = any(bool(_is_since(self._search, label, start)) for label in arrays)
            outs = [x._replace(label=None) if _is_clean(x.label) else x for x in outs]
        if is_new or failure or has_refs:  # A second replay may need its operands.
            self._starts.append(start)
            self._finders.append((eqn, functools.partial(_find, eqn, step, before, calls, start)))
        return outs, failure


def _is_clean(label: Any) -> bool:
    return isinstance(label, jax.Array) and not label.any()


def _marked(pairs: Sequence[tuple[Any, Any]], constants: Sequence[bool]) -> list[Marked]:
    return [Marked(*pair, constant) for pair, constant in zip(pairs, constants, strict=True)]


def _find(
    eqn: Any,
    step: _CompiledShadow,
    ins: Sequence[Marked],
    calls: Sequence[CallbackRecord],
    start: int,
    time: int,
) -> Found | None:
    found = step(ins, calls, start, time)[1].decoded(step.origins)
    return found and (found[0].within(Origin.of(eqn)), found[1])


@functools.partial(jax.jit, static_argnums=0)
def _is_since(search: NanSearch, label: Any, start: Any) -> Any:
    return ((label > 0) & (search.time_of(label).astype(np.int32) >= start)).any()


def _refuse_closed_over_refs(eqn: Any) -> None:
    if any(isinstance(x, jax.Ref) for x in getattr(eqn.params.get("jaxpr"), "consts", ())):
        raise _foreign_ref()


def _copied(ins: Sequence[Marked]) -> Sequence[Marked]:
    return jax.tree.map(lambda x: jax.new_ref(x[...]) if isinstance(x, jax.Ref) else x, ins)


def unrepeatable() -> UnsupportedError:
    return UnsupportedError(
        "The function gave a NaN, but did otherwise when `first_nan` ran it again to follow that. "
        "The NaN may depend on how the compiler rounds: try it under `jax.disable_jit()`. "
        f"(Called at {caller()}.)"
    )


def _foreign_ref() -> UnsupportedError:
    return UnsupportedError(
        "`first_nan` has to run the function again, but it uses a `Ref` that it did not make, or a "
        "`jit` that closes over one, whose earlier value is lost. Pass an array, and make the "
        f"`Ref` inside. (Called at {caller()}.)"
    )


@contextlib.contextmanager
def quiet_callbacks() -> Iterator[None]:
    """JAX logs the traceback of a callback that raises, which a replay would only repeat."""

    def drop(record: logging.LogRecord) -> bool:
        return not record.exc_info

    with contextlib.ExitStack() as stack:
        for logger in _jax.CALLBACK_LOGGERS:
            logger.addFilter(drop)
            stack.callback(logger.removeFilter, drop)
        yield
