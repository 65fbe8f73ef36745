"""`accumulate`: reaps a function on each of many batches, and keeps only running results."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding

from .._base import (
    BatchError,
    UsageError,
    caller,
    checked_function,
    checked_progress,
    progress_bar,
    usual_promotion,
)
from .._batches import END, BatchReaper, Team, length_of, no_batches, wait_for
from .._harvest import OptionsDict, parse
from .._runtime import Misfit, Table
from .inputs import blaming, inputs_of, looked_up, structure
from .statistic import BuiltIn, Statistic, is_float

Labelled = tuple[tuple[Hashable, Statistic], ...]


def accumulate(
    f: Callable[[Any], Any],
    batches: Iterable[Any],
    statistics: Mapping[Any, Statistic],
    *,
    progress: bool | None = None,
    **options: Unpack[OptionsDict],
) -> dict[Any, Any]:
    """Computes statistics of the sites of `f(batch)` over all the batches, in constant memory.

    >>> def f(x):
    ...     return jh.sow(2 * x, "h")
    >>> wanted = {"mean": jh.stats.mean("h", axes=0), "most": jh.stats.maximum("h", axes=0)}
    >>> jh.accumulate(f, [jnp.array([1.0, 2.0]), jnp.array([6.0])], wanted)
    {'mean': Array(6., dtype=float32), 'most': Array(12., dtype=float32)}

    Args:
        f: A function of one batch. It is not jitted for you.
        batches: Any iterable. Batches may differ in the sizes of the axes that are pooled.
        statistics: From any labels to statistics of `jh.stats`.
        progress: Whether to show a bar. By default only a long run does.
        **options: Those of `reap`.

    Returns:
        A dict with the result for each label. See [Statistics](statistics.md).

    Raises:
        HarvestError: If there is no batch or nothing counts, an axis that is kept changes its size,
            or a `capacity` overflows.
    """
    checked_function(f, "accumulate", "jh.accumulate(f, batches, statistics)")
    parsed = parse(options, "accumulate", own=["progress"])
    progress, total, labelled = checked_progress(progress), length_of(batches), _checked(statistics)
    _check_spares_masks(labelled, options)
    names = sorted({name for _, one in labelled for name in (one.name, one.where) if name})
    if parsed.allowlist is None:  # Other sites are not computed, and need not be reapable.
        wanted = Table(dict.fromkeys(names, True), "the statistics")
        parsed = dataclasses.replace(parsed, allowlist=wanted)
    reap = BatchReaper(f, {"allowlist": names, **options}, parsed, needs_result=False)

    team, run, source = Team("accumulate", ""), _Run(labelled), iter(batches)
    shown = progress if team.rank == 0 else False
    with team.sharing_failures(), progress_bar(shown, "accumulate", "batch", total) as show:
        while team.all_have(batch := next(source, END))[0]:
            out, reaps, _ = reap(batch)
            values = {name: looked_up(reaps, name) for name in names}
            _check_alike(team, values)
            run.add(values)
            wait_for(out)
            del batch, out, reaps, values
            show(run.batches)
    if not run.batches:
        raise no_batches("accumulate")
    return run.results()


def _checked(statistics: Any) -> Labelled:
    usage = "as in `{'mean': jh.stats.mean('mlp', axes=(0, 1))}`"
    if not isinstance(statistics, Mapping) or not statistics:
        raise UsageError(f"`accumulate` takes a dict of statistics, {usage}.")
    for label, statistic in statistics.items():
        if not isinstance(statistic, Statistic) or not hasattr(statistic, "axes"):
            raise UsageError(
                f"{label!r} must be a `jh.stats.Statistic` of a site, {usage}, but is "
                f"{statistic!r:.60}. A subclass with an `__init__` must call that of `Statistic`."
            )
    return tuple(statistics.items())


def _check_spares_masks(labelled: Labelled, options: Mapping[str, Any]) -> None:
    """An option for all sites would change the masks too, which may or may not be meant."""
    for _, one in labelled:
        for option in ("select", "reduce") if one.where else ():
            if not isinstance(options.get(option), Mapping | None):
                raise UsageError(
                    f"`{option}` would apply to every site, and so to the mask {one.where!r} too. "
                    f"Name the sites that it is for, as in `{option}={{{one.name!r}: ...}}`."
                )


def _check_alike(team: Team, values: dict[str, Any]) -> None:
    """Refuses values that are traced, or that each process would pool on its own."""
    digests: dict[str, list[Any]] = {name: [] for name in values}
    for name, value in values.items():
        for x in jax.tree.leaves(value):
            if isinstance(x, jax.core.Tracer):
                raise UsageError(
                    f"{name!r} is traced. Call `accumulate` outside `jit`, `vmap` and `grad`, and "
                    "transform the function that you pass to it."
                )
            is_local = team.size > 1 and x.is_fully_addressable
            digests[name] += [*x.shape, zlib.crc32(np.asarray(x).tobytes()) if is_local else None]
    for theirs in team.exchange(digests):
        for name in (name for name in digests if digests[name] != theirs.get(name)):
            raise BatchError(
                f"{name!r} differs between processes, but is no array that is sharded over them. "
                "Make the batch one, with `jax.make_array_from_process_local_data`. "
                f"(Called at {caller()}.)"
            )


class _Findings(NamedTuple):
    """What a batch showed about the arrays of one statistic."""

    counts: Any
    hides_nan: Any
    overflow: Any


class _Run:
    """The states of the statistics, with one for each array of a site."""

    def __init__(self, labelled: Labelled) -> None:
        self._labelled, self.batches = labelled, 0
        is_ours = all(isinstance(statistic, BuiltIn) for _, statistic in labelled)
        # A user's statistic may read anything, so its trace serves this run alone.
        self._step = _shared_step(labelled) if is_ours else _jitted(labelled)
        self._states: list[list[Any]] = []
        self._layouts: dict[Hashable, Any] = {}
        self._types: list[Any] = []
        self._counts = [False] * len(labelled)

    def add(self, values: dict[str, Any]) -> None:
        with jax.set_mesh(None), usual_promotion():
            values = jax.tree.map(_with_auto_axes, values)
            self._check_types(values)
            self._states, findings = self._step(self._states, values)
        for i, found in enumerate(jax.device_get(findings)):
            self._counts[i] |= bool(found.counts)
            with blaming(*self._labelled[i], self.batches):
                _check_findings(found)
        self.batches += 1

    def _check_types(self, values: dict[str, Any]) -> None:
        """Starts the states at the first batch, and checks that a later one fits them."""
        leaves, tree = jax.tree.flatten(values)
        if (key := (tree, *((x.shape, x.dtype) for x in leaves))) in self._layouts:
            return
        for i, (label, statistic) in enumerate(self._labelled):
            with blaming(label, statistic, self.batches):
                types = _kept_types(statistic, values)
                if not self.batches:
                    self._types.append(types)
                    states = [statistic.start(*kind) for kind in types[1]]
                    self._states.append(_beside(leaves, states))
                elif types != self._types[i]:
                    raise Misfit(
                        f"without its pooled axes it is {_described(*types)}, but it was "
                        f"{_described(*self._types[i])}. Batches may differ only on `axes`."
                    )
        self._layouts[key] = None

    def results(self) -> dict[Any, Any]:
        results, states = {}, jax.tree.map(_on_host, self._states)
        for i, (label, statistic) in enumerate(self._labelled):
            with blaming(label, statistic):
                if not self._counts[i]:
                    raise Misfit("no element of any batch counts. Check `where`, and the batches.")
                results[label] = self._types[i][0].unflatten(map(statistic.finish, states[i]))
        return results


def _beside(arrays: list[jax.Array], states: Any) -> Any:
    """Puts first states where later ones will be, or the step would compile once more for them."""
    devices = {device for x in arrays if x.committed for device in x.sharding.device_set}
    states = jax.tree.map(np.asarray, states)
    return states if len(devices) > 1 else jax.device_put(states, *devices)


def _inputs(statistic: Statistic, values: dict[str, Any]) -> Any:
    return inputs_of(statistic, values[statistic.name], values.get(statistic.where or ""))


def _kept_types(statistic: Statistic, values: dict[str, Any]) -> tuple[Any, list[Any]]:
    """The structure of its site, and for each array the kept shape and the dtype."""
    types: list[Any] = []

    def note(values: dict[str, Any]) -> None:
        types.extend((one.kept, one.x.dtype) for one in _inputs(statistic, values))

    jax.eval_shape(note, values)
    return structure(values[statistic.name]), types


def _described(tree: Any, types: list[Any]) -> str:
    return str(tree.unflatten(f"{dtype}{list(shape)}" for shape, dtype in types)).replace("'", "")


def _step(labelled: Labelled, states: list[list[Any]], values: dict[str, Any]) -> Any:
    updated, findings = [], []
    for (label, statistic), own in zip(labelled, states, strict=True):
        inputs = _inputs(statistic, values)
        if not isinstance(statistic, BuiltIn):  # So that the sum of `where` is a count.
            inputs = [
                one._replace(where=jnp.broadcast_to(one.where, one.x.shape)) for one in inputs
            ]
        with blaming(label, statistic):
            pairs = zip(own, inputs, strict=True)
            updated.append([statistic.update(s, one.x, one.axes, one.where) for s, one in pairs])
            if not isinstance(statistic, BuiltIn):
                _check_state(own, updated[-1])
        hides_nan = isinstance(statistic, BuiltIn) and not statistic.shows_nan
        floats = [one for one in inputs if hides_nan and is_float(one.x.dtype)]
        findings.append(
            _Findings(
                jnp.array([one.where.any() for one in inputs if one.x.size]).any(),
                jnp.array([(jnp.isnan(one.x) & one.where).any() for one in floats]).any(),
                jnp.array([0, *(one.overflow for one in inputs)]).max(),
            )
        )
    return updated, findings


def _jitted(labelled: Labelled) -> Any:
    return jax.jit(functools.partial(_step, labelled))


_shared_step = functools.lru_cache(maxsize=16)(_jitted)


def _check_state(old: Any, new: Any) -> None:
    before, after = (jax.tree.map(jnp.shape, state) for state in (old, new))
    if before != after:
        raise Misfit(
            f"`update` must return a state with the shapes that `start` gave, {before[0]}, but "
            f"returns {after[0]}."
        )


def _check_findings(found: _Findings) -> None:
    if found.overflow:
        raise Misfit(f"its `capacity` leaves out {found.overflow} rows. Raise the capacity.")
    if found.hides_nan:
        raise Misfit(
            "it holds a NaN, which counts cannot show. `jh.first_nan` finds its cause. To leave "
            "such elements out, sow `~jnp.isnan(x)` and name that as `where`."
        )


def _with_auto_axes(x: jax.Array) -> jax.Array:
    """The same shards, on a mesh where XLA chooses the sharding of each result."""
    if not (isinstance(x.sharding, NamedSharding) and x.sharding.mesh.explicit_axes):
        return x
    mesh = x.sharding.mesh.update(axis_types=(AxisType.Auto,) * len(x.sharding.mesh.axis_names))
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding.update(mesh=mesh), shards)


def _on_host(x: jax.Array) -> np.ndarray:
    if x.is_fully_addressable:
        return np.asarray(jax.device_get(x))
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(x, tiled=True)
