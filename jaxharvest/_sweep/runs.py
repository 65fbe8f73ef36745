"""Compiles the programs of a sweep, and calls them a few batches at a time."""

import functools
import math
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import take_current_trace

from .. import _jax
from .._base import is_numpy_array, progress_bar
from .._interpreter import Staged, partial_jvp, stage
from .schedule import Restarts, SharingSchedule, SweepRequest, can_share

T = TypeVar("T")
_SECONDS_PER_CALL = 0.5  # Between calls the bar moves, and an interrupt is heard.


class Compiler:
    """Jits functions of a metric's traced programs, and frees them with the metric.

    JAX keeps a compiled program for as long as the jitted function lives, and with it any weights
    that an inner `jit` closes over. So such programs are cached for each metric, and others once.
    """

    _of_metrics: ClassVar[dict[int, "Compiler"]] = {}

    def __init__(self) -> None:
        self._own = functools.lru_cache(maxsize=8)(_made)

    @classmethod
    def of(cls, metric: Any) -> "Compiler":
        owner = getattr(metric, "__self__", metric)  # A bound method is made anew at each use.
        if id(owner) not in cls._of_metrics:
            try:
                weakref.finalize(owner, cls._of_metrics.pop, id(owner), None)
            except TypeError:  # It takes no weak reference.
                return cls()
        return cls._of_metrics.setdefault(id(owner), cls())

    def cached(self, make: Callable[..., T], program: Staged, *static: Hashable) -> T:
        """`make(program.program, *static)`, for the first of equal programs."""
        cache: Any = self._own if program.holds_objects else _shared
        return cache(make, program.program, *static)

    def evaluate(self, f: Callable[[], Any]) -> Any:
        program = stage(f, ())
        return self.cached(_jit, program)(program.consts)


def _made(make: Callable[..., T], *args: Any) -> T:
    return make(*args)


_shared = functools.lru_cache(maxsize=1024)(_made)


def _jit(program: Any) -> Any:
    """Closes over the program. As an argument's structure, it would stay in JAX's global caches."""

    def sweep(consts: list[Any]) -> Any:
        return Staged(consts, program)()

    return jax.jit(sweep)


def for_each_index(
    compiler: Compiler,
    program: Staged,
    request: SweepRequest,
    progress: bool | None,
    whole: bool = False,
) -> Any:
    """Stacks `program(i)` for each flat index that is requested. `whole` runs share nothing."""
    jaxpr, pauses = program.program.jaxpr, math.prod(request.shape) > 0 and _can_pause(program)
    # An effect may be a site or a variable of an outer call, which has to see the program whole.
    shares = not whole and can_share(jaxpr, request) and (pauses or not jaxpr.effects)
    runs = compiler.cached(_Runs, program, request, shares)
    if pauses:
        consts = [jax.device_put(x) if is_numpy_array(x) else x for x in program.consts]
        with jax.transfer_guard("allow"):  # Of our own counters, and of the results so far.
            results = runs.with_pauses(consts, program.avals, progress)
    else:
        results = runs.at_once(program.consts)
    return jax.tree.unflatten(program.program.out_tree, results)


class _Runs:
    """The jitted functions of an exact sweep. They close over the program, as `_jit` does."""

    def __init__(self, program: Any, request: SweepRequest, shares: bool) -> None:
        shape, plain = request.shape, Restarts(program.jaxpr, request)
        schedule = SharingSchedule(program.jaxpr, request) if shares else plain
        run = _with_derivative(schedule.run, plain.run) if shares else plain.run

        def shaped(results: list[Any]) -> list[Any]:
            return [x.reshape(shape + x.shape[1:]) for x in results]

        def sweep(consts: list[Any]) -> list[Any]:
            return shaped(run(consts))

        def sweep_batches(consts: list[Any], shared: Any, results: list[Any], *ends: Any) -> Any:
            """The results of the runs so far, and what the sweep gives if those are all."""
            results = schedule.fill(consts, shared, list(map(jnp.asarray, results)), *ends)
            return results, shaped(schedule.finish(shared, results))

        self._schedule = schedule
        self.at_once = jax.jit(sweep)
        self._prepare, self._some = jax.jit(schedule.prepare), jax.jit(sweep_batches)

    def with_pauses(self, consts: list[Any], avals: list[Any], progress: bool | None) -> list[Any]:
        schedule, start, span = self._schedule, 0, 1
        results = [np.zeros((schedule.count, *aval.shape), aval.dtype) for aval in avals]
        with progress_bar(progress, "sweep", "run", schedule.count) as show:
            shared = self._prepare(consts)
            while start < schedule.batches:
                began, stop = time.monotonic(), min(start + span, schedule.batches)
                # By way of the host, so that each call has the first one's types and placement.
                results, finished = self._some(consts, shared, jax.device_get(results), start, stop)
                jax.block_until_ready(results)
                show(min(stop * schedule.size, schedule.count))
                pace = _SECONDS_PER_CALL / max(time.monotonic() - began, 1e-6)
                start, span = stop, max(int(span * pace), 1)
        return finished


def _with_derivative(f: Callable[[Any], Any], plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`f`, with the derivative of a function that has the same values."""

    def rule(primals: Any, tangents: Any) -> Any:
        dots = [None if type(dot) is SymbolicZero else dot for dot in tangents[0]]
        return partial_jvp(lambda *consts: plain(list(consts)), primals[0], dots)

    function = jax.custom_jvp(lambda consts: f(consts))
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _can_pause(program: Staged) -> bool:
    """Whether the sweep can be split into calls: it is not traced, distributed or sharded."""
    with take_current_trace() as trace:
        runs_now = _jax.evaluates(trace)
    return (
        runs_now
        and jax.process_count() == 1
        and not any(isinstance(x, jax.core.Tracer) for x in program.consts)
        and all(isinstance(a.dtype, np.dtype) and not any(a.sharding.spec) for a in program.avals)
    )
