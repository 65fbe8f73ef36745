"""Runs one traced program for each of many indices, in chunks, from one compilation."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import take_current_trace

from .. import _compat
from .._interpreter.staging import Staged
from .._trees import is_numpy_array
from .progress import progress_bar

_SECONDS_PER_CALL = 0.5  # Between calls the bar moves, and an interrupt is heard.


def for_each_index(
    program: Staged, shape: tuple[int, ...], batch_size: int | None, progress: bool | None
) -> Any:
    """Stacks `program(i)` for each flat index of `shape`, with at most `batch_size` at a time."""
    count = math.prod(shape)
    chunks = math.ceil(count / (batch_size or 1))
    size = math.ceil(count / max(chunks, 1))  # Even chunks leave the least padding.
    if not count or not _can_pause(program):
        return _at_once(program, shape, size)

    program = jax.tree.map(lambda x: jax.device_put(x) if is_numpy_array(x) else x, program)
    results = [np.zeros(shape + aval.shape, aval.dtype) for aval in program.avals]
    start, span = 0, 1
    with progress_bar(progress, "sweep", "run", count) as show:
        while start < chunks:
            began, stop = time.monotonic(), min(start + span, chunks)
            # By way of the host, so that each call has the first one's types and placement.
            results = _some(program, jax.device_get(results), start, stop, shape, size)
            jax.block_until_ready(results)
            show(min(stop * size, count))
            pace = _SECONDS_PER_CALL / max(time.monotonic() - began, 1e-6)
            start, span = stop, max(int(span * pace), 1)
    return jax.tree.unflatten(program.program.out_tree, results)


def _can_pause(program: Staged) -> bool:
    """Whether it runs right now, in this process alone, and gives plain arrays."""
    with take_current_trace() as trace:
        runs_now = _compat.evaluates(trace)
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


@functools.partial(jax.jit, static_argnums=(1, 2))
def _at_once(program: Staged, shape: tuple[int, ...], size: int) -> Any:
    count = math.prod(shape)
    numbers = jnp.arange(math.ceil(count / max(size, 1)), dtype=np.int32)
    _, results = lax.map(functools.partial(_chunk, program, count, size), numbers)
    return jax.tree.map(
        lambda x: lax.collapse(x, 0, 2)[:count].reshape(shape + x.shape[2:]), results
    )


@functools.partial(jax.jit, static_argnums=(4, 5))
def _some(
    program: Staged, results: list[Any], start: Any, stop: Any, shape: tuple[int, ...], size: int
) -> list[Any]:
    count = math.prod(shape)

    def fill(number: Any, results: list[Any]) -> list[Any]:
        indices, chunk = _chunk(program, count, size, number)
        pairs = zip(results, jax.tree.leaves(chunk), strict=True)
        return [result.at[indices].set(x) for result, x in pairs]

    flat = [jnp.asarray(x).reshape(count, *x.shape[len(shape) :]) for x in results]
    return [x.reshape(shape + x.shape[1:]) for x in lax.fori_loop(start, stop, fill, flat)]
