"""Runs one traced program for each of many indices, in chunks, from one compilation."""

import functools
import math
import operator
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import take_current_trace

from .. import _jax
from .._base import is_numpy_array, progress_bar
from .._interpreter import Staged, stage

_SECONDS_PER_CALL = 0.5  # Between calls the bar moves, and an interrupt is heard.


class Compiler:
    """Jits functions of a metric's traced programs, and frees them with the metric.

    JAX keeps a compiled program for as long as the jitted function lives, and with it any weights
    that an inner `jit` closes over. So such programs are cached for each metric, and others once.
    """

    _of_metrics: ClassVar[dict[int, "Compiler"]] = {}

    def __init__(self) -> None:
        self._own = functools.lru_cache(maxsize=8)(_jit)

    @classmethod
    def of(cls, metric: Any) -> "Compiler":
        owner = getattr(metric, "__self__", metric)  # A bound method is made anew at each use.
        if id(owner) not in cls._of_metrics:
            try:
                weakref.finalize(owner, cls._of_metrics.pop, id(owner), None)
            except TypeError:  # It takes no weak reference.
                return cls()
        return cls._of_metrics.setdefault(id(owner), cls())

    def bind(self, f: Callable[..., Any], program: Staged, *static: Hashable) -> Callable[..., Any]:
        """`f`, jitted, with the static arguments and then the program in front."""
        jit = self._own if program.holds_objects else _shared_jit
        return functools.partial(jit(f, static, program.program), program.consts)

    def evaluate(self, f: Callable[[], Any]) -> Any:
        return self.bind(operator.call, stage(f, ()))()


def _jit(f: Callable[..., Any], static: tuple[Hashable, ...], program: Any) -> Any:
    """Closes over the program. As an argument's structure, it would stay in JAX's global caches."""

    def sweep(consts: list[Any], *args: Any) -> Any:
        return f(*static, Staged(consts, program), *args)

    return jax.jit(sweep)


_shared_jit = functools.lru_cache(maxsize=1024)(_jit)


def for_each_index(
    compiler: Compiler,
    program: Staged,
    shape: tuple[int, ...],
    batch_size: int | None,
    progress: bool | None,
) -> Any:
    """Stacks `program(i)` for each flat index of `shape`, with at most `batch_size` at a time."""
    count = math.prod(shape)
    chunks = math.ceil(count / (batch_size or 1))
    size = math.ceil(count / max(chunks, 1))  # Even chunks leave the least padding.
    if not count or not _can_pause(program):
        return compiler.bind(_at_once, program, shape, size)()

    program = jax.tree.map(lambda x: jax.device_put(x) if is_numpy_array(x) else x, program)
    results = [np.zeros(shape + aval.shape, aval.dtype) for aval in program.avals]
    start, span, some = 0, 1, compiler.bind(_some, program, shape, size)
    with progress_bar(progress, "sweep", "run", count) as show:
        while start < chunks:
            began, stop = time.monotonic(), min(start + span, chunks)
            # By way of the host, so that each call has the first one's types and placement.
            results = some(jax.device_get(results), start, stop)
            jax.block_until_ready(results)
            show(min(stop * size, count))
            pace = _SECONDS_PER_CALL / max(time.monotonic() - began, 1e-6)
            start, span = stop, max(int(span * pace), 1)
    return jax.tree.unflatten(program.program.out_tree, results)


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


def _chunk(f: Callable[[Any], Any], count: int, size: int, number: Any) -> tuple[Any, Any]:
    """The indices of a chunk, and their results. The last is padded with its last index."""
    indices = jnp.minimum(number * size + jnp.arange(size), count - 1).astype(np.int32)
    if size == 1:  # A `vmap` would run both sides of a `cond`.
        return indices, jax.tree.map(lambda x: jnp.asarray(x)[None], f(indices[0]))
    return indices, jax.vmap(f)(indices)


def _at_once(shape: tuple[int, ...], size: int, program: Staged) -> Any:
    count = math.prod(shape)
    numbers = jnp.arange(math.ceil(count / max(size, 1)), dtype=np.int32)
    _, results = lax.map(functools.partial(_chunk, program, count, size), numbers)
    return jax.tree.map(
        lambda x: lax.collapse(x, 0, 2)[:count].reshape(shape + x.shape[2:]), results
    )


def _some(
    shape: tuple[int, ...], size: int, program: Staged, results: list[Any], start: Any, stop: Any
) -> list[Any]:
    count = math.prod(shape)

    def fill(number: Any, results: list[Any]) -> list[Any]:
        indices, chunk = _chunk(program, count, size, number)
        pairs = zip(results, jax.tree.leaves(chunk), strict=True)
        return [result.at[indices].set(x) for result, x in pairs]

    flat = [jnp.asarray(x).reshape(count, *x.shape[len(shape) :]) for x in results]
    return [x.reshape(shape + x.shape[1:]) for x in lax.fori_loop(start, stop, fill, flat)]
