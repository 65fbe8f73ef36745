"""Decides how an exact sweep runs: what its runs share, in which order, and how many at once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._interpreter import holds_wide
from .._jax import Jaxpr
from .._program import inline, key_of, narrow, zeros_of
from .repeats import skipping_repeats
from .stages import Stages
from .traffic import traffic
from .variation import Variation, variation

_COPIES = 2  # XLA needs up to this many times what a jaxpr has in use, for loops and layouts.
# A record may cost more than the work that it saves, if a loop carries a large cache. So it takes
# at most this share of the memory traffic of whole runs, unless it is too small to matter.
_RECORDING_SHARE, _FREE_BYTES = 1 / 32, 2**20


class SweepRequest(NamedTuple):
    """What is asked of an exact sweep.

    Attributes:
        shape: That of its runs.
        starts: At how many executions of the site their patches begin.
        is_deep: Whether each run patches the site's first execution, and later ones too.
        change: Whether to subtract the results of a run without a patch.
    """

    shape: tuple[int, ...]
    starts: int
    is_deep: bool
    batch_size: int | None
    memory: int
    change: bool = False


class Restarts:
    """Runs a program, whose last input is an index, from its start for each index in turn.

    A change is taken from a run without a patch, the *baseline*, that rounds as the patched run
    does. So it is one more lane of each batch. Without batches, baselines are further runs.

    Attributes:
        size: How many runs make a batch.
    """

    def __init__(self, jaxpr: Jaxpr, request: SweepRequest) -> None:
        self._jaxpr, self._patched = jaxpr, math.prod(request.shape)
        self._change, self._starts = request.change and self._patched > 0, 1
        self.size = _even(self._patched, request.batch_size or 1)

    @property
    def count(self) -> int:
        """How many runs there are."""
        return self._patched + self.baselines

    @property
    def baselines(self) -> int:
        """How many of those are baselines. Their indices are those of no slice."""
        return self._starts if self._change and self.size == 1 else 0

    @property
    def batches(self) -> int:
        return math.ceil(self.count / max(self.size, 1))

    def prepare(self, args: Sequence[Any]) -> Any:
        """Computes what the runs share."""
        return None

    def batch(self, args: Sequence[Any], shared: Any, number: Any) -> tuple[Any, list[Any]]:
        """The indices of a batch, and their results. The last is padded with its last index."""
        indices = self._places(number)
        return indices, self._each(functools.partial(_jax.evaluate, self._jaxpr, *args), indices)

    def run(self, args: Sequence[Any]) -> list[Any]:
        """The results of every run, stacked."""
        batch: Any = functools.partial(self.batch, args, self.prepare(args))
        if not self._jaxpr.effects:  # Or a gradient would keep the activations of every run.
            batch = jax.checkpoint(batch, prevent_cse=False)
        _, results = lax.map(batch, jnp.arange(self.batches, dtype=np.int32))
        return self.finish(None, [lax.collapse(x, 0, 2)[: self.count] for x in results])

    def finish(self, shared: Any, results: list[Any]) -> list[Any]:
        """The results for each slice, from those of every run."""
        if not self.baselines:
            return results
        own = self._patched + self._baseline_of_each(shared)
        return [_minus(x[: self._patched], _rows(x, own)) for x in results]

    def _baseline_of_each(self, shared: Any) -> Any:
        return np.zeros(1, np.int32)

    def _each(self, run: Callable[[Any], list[Any]], indices: Any) -> list[Any]:
        if not self._change or self.baselines:
            return _map(run, indices)
        return [_minus(x[:-1], x[-1:]) for x in _map(run, jnp.append(indices, np.int32(-1)))]

    def fill(self, args: Sequence[Any], shared: Any, results: Any, start: Any, stop: Any) -> Any:
        """Writes the batches from `start` to `stop` to their rows of `results`."""

        def write(number: Any, results: list[Any]) -> list[Any]:
            indices, batch = self.batch(args, shared, number)
            return [_with_rows(x, indices, rows) for x, rows in zip(results, batch, strict=True)]

        return lax.fori_loop(start, stop, write, results)

    def _places(self, number: Any) -> Any:
        places = number * self.size + jnp.arange(self.size, dtype=np.int32)
        return jnp.minimum(places, self.count - 1)


class SharingSchedule(Restarts):
    """Starts each run at its patch, and batches runs that start together. It has no derivative."""

    def __init__(self, jaxpr: Jaxpr, request: SweepRequest) -> None:
        super().__init__(jaxpr, request)
        # Pruning comes first, since that is what stops the loop of a `reap` with `select`.
        flat = narrow(inline(_jax.prune(jaxpr)))
        each, half = _bytes_of_a_run(flat), request.memory // 2
        if request.batch_size is None:
            self.size = _chosen_size(flat, self._patched, request.starts, half)
        if not jaxpr.effects:  # Runs that start apart pass through other compiled code.
            self._starts = request.starts
        worthwhile = max(self.count * traffic(flat) * _RECORDING_SHARE, _FREE_BYTES)
        allowed = min(max(half, each), worthwhile)
        if self.size > 1:
            flat = skipping_repeats(flat, self.count)
        self._stages = _divide(flat, allowed, 0 if request.is_deep else 1)

    def prepare(self, args: Sequence[Any]) -> Any:
        record, starts = self._stages.record(args, self._patched)
        if self.baselines:
            starts = jnp.append(
                starts, jnp.unique(starts, size=self.baselines, fill_value=starts.max())
            )
        if self._jaxpr.effects:  # They happen in the order of the indices.
            return record, starts, jnp.arange(self.count, dtype=np.int32)
        return record, starts, jnp.argsort(starts).astype(np.int32)

    def batch(self, args: Sequence[Any], shared: Any, number: Any) -> tuple[Any, list[Any]]:
        record, starts, order = shared
        indices = order[self._places(number)]
        start = starts[indices].min()
        return indices, self._each(
            lambda i: self._stages.resume([*args, i], record, start), indices
        )

    def _baseline_of_each(self, shared: Any) -> Any:
        starts, distinct = jnp.split(shared[1], [self._patched])
        return jnp.searchsorted(distinct, starts).clip(max=self.baselines - 1)

    def run(self, args: Sequence[Any]) -> list[Any]:
        avals = (var.aval.update(weak_type=False) for var in self._jaxpr.outvars)
        results = [lax.broadcast(zeros_of(aval), (self.count,)) for aval in avals]
        shared = self.prepare(args)
        results = self.fill(args, shared, results, np.int32(0), np.int32(self.batches))
        return self.finish(shared, results)


def in_batches(jaxpr: Jaxpr, request: SweepRequest) -> Restarts:
    """A schedule of whole runs. Unless a size is requested, its batches fill half the memory."""
    if request.batch_size is None and can_share(jaxpr, request):
        flat, count = inline(_jax.prune(jaxpr)), math.prod(request.shape)
        request = request._replace(batch_size=_chosen_size(flat, count, 1, request.memory // 2))
    return Restarts(jaxpr, request)


def can_share(jaxpr: Jaxpr, request: SweepRequest) -> bool:
    """Whether a program can be taken apart and traced again."""
    avals = [var.aval for var in jaxpr.invars]
    return (
        math.prod(request.shape) > 0
        and (jax.enable_x64.value or not holds_wide(jaxpr))
        and not jax.sharding.get_abstract_mesh().manual_axes
        and not jax.debug_key_reuse.value  # The record and the runs use the same keys.
        and all(type(n) is int for aval in avals for n in getattr(aval, "shape", ()))
    )


def _divide(jaxpr: Jaxpr, allowed: float, stride: int) -> Stages:
    """The most stages whose record fits, or else the fewest."""
    inner = _jax.parts(jaxpr)[0]
    eqns, reached = inner.eqns, {inner.invars[-1]}

    def is_reached(eqn: Any) -> bool:
        if found := bool(eqn.effects) or not reached.isdisjoint(map(key_of, eqn.invars)):
            reached.update(eqn.outvars)
        return found

    # At best, all that no patch reaches is computed first, and so once.
    stages = Stages.of(jaxpr, sorted(eqns, key=is_reached), stride)
    for step in [stride << n for n in range(stages.count.bit_length() + 1 if stride else 1)]:
        if stages.size > allowed:
            stages = Stages.of(jaxpr, eqns, step)
    return stages


def _variation(jaxpr: Jaxpr) -> Variation:
    return variation(jaxpr, (*[False] * (len(jaxpr.in_avals) - 1), True))


def _bytes_of_a_run(jaxpr: Jaxpr) -> int:
    return _COPIES * max(_variation(jaxpr).peak, 1)


def _chosen_size(jaxpr: Jaxpr, count: int, starts: int, memory: int) -> int:
    if not _variation(jaxpr).can_batch:
        return 1
    size = _batch_size(count, starts, max(memory // _bytes_of_a_run(jaxpr), 1))
    return size if size > 1 and _traces_batched(jaxpr, size) else 1


def _batch_size(count: int, starts: int, most: int) -> int:
    """A batch starts where its first run does, so runs that start apart waste work in it."""
    together = count // starts
    if together >= most:
        return _even(together, most)
    # Each batch reads the weights again. This balances that against the waste.
    spanned = max(math.isqrt(starts // (3 * together)), starts // 16, 1)
    return together * _even(starts, min(spanned, most // together))


def _even(count: int, most: int) -> int:
    """The size of the fewest batches that leaves the least padding."""
    return math.ceil(count / max(math.ceil(count / most), 1))


def _traces_batched(jaxpr: Jaxpr, size: int) -> bool:
    """Whether JAX has a batching rule for all that the index reaches."""

    def batched(*args: Any) -> list[Any]:
        return _map(
            functools.partial(_jax.evaluate, jaxpr, *args), jnp.arange(size, dtype=np.int32)
        )

    try:
        _jax.trace(batched, jaxpr.in_avals[:-1])
    except Exception:  # Each rule has its own way to refuse.
        return False
    return True


def _map(f: Callable[[Any], list[Any]], indices: Any) -> list[Any]:
    if len(indices) == 1:  # A `vmap` would run both sides of a `cond`.
        return [jnp.asarray(x)[None] for x in f(indices[0])]
    return jax.vmap(f)(indices)


def _minus(x: Any, baseline: Any) -> Any:
    """An infinity that stays as it is has not changed."""
    return jnp.where(jnp.isinf(x) & (x == baseline), 0, x - baseline)


def _rows(x: Any, indices: Any) -> Any:
    sharding = jax.typeof(x).sharding
    return x.at[indices].get(out_sharding=sharding if any(sharding.spec) else None)


def _with_rows(x: Any, indices: Any, rows: Any) -> Any:
    sharding = jax.typeof(x).sharding
    return x.at[indices].set(rows, out_sharding=sharding if any(sharding.spec) else None)
