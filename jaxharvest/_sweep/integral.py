"""The integrated method: shares out each execution's effect by integrated gradients.

One execution at a time moves along the straight line to its value, with all its lanes. A slice's
share is the integral of its first-order effect along that line (Sundararajan et al., arXiv
1703.01365), so the shares sum to the exact effect. Two more runs find that effect, as a check.

The quadrature is Gauss-Legendre, whose points crowd towards the ends of the line. On its way to
zero, a normalised value changes only at the very end, so a quadratic change of variable crowds them
further there. At a kink, the error falls as that of the midpoint rule does.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._interpreter import Staged, checked, gathered, stage
from .._program import zeros_of
from .blindness.guards import Guards, held_still, if_any, raveled, traced_in_shares
from .estimate import jacobian, laid_out
from .experiment import INDEX, Experiment
from .runs import Compiler, for_each_index
from .schedule import SweepRequest, in_batches
from .shortfall import Balance, beyond_noise, coarsest_float, warn_of_miss

_LONGEST_RULE = 256  # Finding a rule takes cubic time, so more points go on pieces of the line.
# How quadratic the change of variable is. It halves the degree that a rule integrates exactly,
# which a short rule cannot spare.
_BEND, _FEWEST_BENT = 0.97, 8
_FLAG = jax.core.ShapedArray((), np.bool_)
_legendre = functools.cache(np.polynomial.legendre.leggauss)


def integrate(
    experiment: Experiment,
    compiler: Compiler,
    request: SweepRequest,
    progress: bool | None,
    change: bool,
    steps: int,
) -> Any:
    """Each slice's share, laid out as the exact sweep is."""
    jaxpr = traced_in_shares(experiment)
    # The line leaves a saturated softmax behind, unless its score is huge.
    guards = Guards.of(experiment, jaxpr)._replace(any_size=False)
    executions = _Executions(experiment)
    each, coarsest = (
        SweepRequest((executions.count,), 1, False, 1, request.memory),
        coarsest_float(jaxpr),
    )
    program = _integrator(executions, request, steps)
    sums, ends = for_each_index(compiler, program, each, progress, whole=True)

    def combined() -> Any:
        out = experiment.run(experiment.masks(jnp.zeros(experiment.shape, bool)))
        _, pullback = jax.vjp(executions.rows, experiment.zeros(experiment.shape))
        (shares,), (counts,) = (jax.vmap(pullback, 1)(x) for x in (sums.shares, sums.suspects))
        shares = jnp.where(jnp.isinf(shares), jnp.nan, shares)
        totals = lax.stop_gradient(sum(x.sum(range(2, x.ndim)) for x in sums.shares))
        balance = Balance.of(totals, ends, sums.size, executions.numbers(), coarsest)
        return (
            laid_out(experiment, out, shares, change),
            guards.suspects(counts, out, shares),
            lax.stop_gradient(balance),
        )

    result, suspects, balance = compiler.evaluate(combined)
    result = guards.apply(result, suspects, compiler, request, progress)

    def confirmed() -> Any:
        # More steps would not cure an execution that has a slice without an estimate.
        has_nan = executions.have_nan(checked(result, experiment.checks))
        misses = balance.misses & ~has_nan[:, None]
        if guards.has_sites:  # An outer harvest would take further runs for executions.
            return misses
        return if_any(misses, lambda: misses & beyond_noise(experiment, balance, coarsest))

    if isinstance(balance.misses, jax.core.Tracer) or jax.device_get(balance.misses).any():
        warn_of_miss(experiment.site, balance._replace(misses=compiler.evaluate(confirmed)), steps)
    return result


class _Executions:
    """The executions that a sweep patches, numbered by their flat indices on the append axes."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, layout = experiment, experiment.site.layout
        self._append: Any = layout.append
        self._axes = range(len(layout.lanes), len(layout.shape))
        self._numbers: Any = np.arange(math.prod(self._append), dtype=np.int32)
        for selection in experiment.selections[:1]:
            self._numbers = self._selected(selection.places)
        self.count = self._numbers.size

    def _selected(self, places: dict[int, Any]) -> Any:
        numbers: Any = np.int32(0)
        whole: Any = np.zeros(1, np.int32)
        for axis, size in zip(self._axes, self._append, strict=True):
            numbers, whole = numbers * size + places.get(axis, 0), whole * size
            if axis not in places:
                whole = np.add.outer(whole, np.arange(size, dtype=np.int32)).ravel()
        numbers = (numbers.reshape(-1, 1) + whole[None]).ravel()
        if isinstance(numbers, np.ndarray):
            return np.unique(numbers)
        total = math.prod(self._append)  # The number of no execution.
        return jnp.unique(numbers, size=min(numbers.size, total), fill_value=total)

    def numbers(self) -> Any:
        return jnp.asarray(self._numbers)

    def mask(self, i: Any, rank: int) -> Any:
        """Picks the `i`th of them from a reap of this rank."""
        numbers = jnp.arange(math.prod(self._append), dtype=np.int32).reshape(self._append)
        # A padded table has an entry to read even in the body of an empty loop.
        is_it = numbers == jnp.pad(self.numbers(), (0, 1))[i]
        return jnp.expand_dims(is_it, list({*range(rank)} - {*self._axes}))

    def of_one(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a mask that serves any execution."""
        return tuple(1 if axis in self._axes else n for axis, n in enumerate(shape))

    def rows(self, slices: Any) -> list[Any]:
        """From an entry for each slice, the masks of the executions, stacked."""

        def rows(mask: Any) -> Any:
            front = jnp.moveaxis(mask, self._axes, range(len(self._axes)))
            front = jnp.broadcast_to(front, self._append + front.shape[len(self._axes) :])
            stacked = front.reshape(math.prod(self._append), *self.of_one(mask.shape))
            return jnp.take(stacked, self.numbers(), 0, fill_value=0)

        return list(map(rows, self.experiment.masks(slices)))

    def have_nan(self, result: Any) -> Any:
        """For each execution, whether the result of one of its slices holds a NaN."""
        rank = len(self.experiment.shape)
        slices = [gathered(jnp.isnan(x)).any(range(rank, x.ndim)) for x in jax.tree.leaves(result)]
        return jnp.stack(
            [x.any(range(1, x.ndim)) for x in self.rows(jnp.stack(slices).any(0))]
        ).any(0)


class _Sums(NamedTuple):
    """What is integrated along the line of one execution, for each number of the metric.

    Attributes:
        shares, suspects: For each leaf, the gradients of a `Patch`'s mask and of its probe.
        size: The norm of the shares.
    """

    shares: list[Any]
    suspects: list[Any]
    size: Any


def _integrator(executions: _Executions, request: SweepRequest, steps: int) -> Staged:
    """From `i`, the integrals along the `i`th execution's line, and the metric at its two ends."""
    experiment, (points, weights) = executions.experiment, _quadrature(steps)

    def selected() -> list[Any]:
        return experiment.masks(jnp.ones(experiment.shape, bool))

    def moving(i: Any) -> list[Any]:
        return [mask & executions.mask(i, mask.ndim) for mask in selected()]

    def midway(i: Any, way: Any, shares: list[Any], probes: list[Any]) -> Any:
        within = functools.partial(_within, moving(i))
        return experiment.run(within(shares), within(probes), ways=within([way] * len(shares)))

    def at_end(i: Any, is_patched: Any) -> Any:
        return raveled(experiment.run([mask & is_patched for mask in moving(i)]))[0]

    def line(runs: tuple[Staged, Staged], i: Any) -> tuple[_Sums, Any]:
        midway, at_end = (functools.partial(run, i) for run in runs)

        def at_point(point: Any) -> _Sums:
            run = functools.partial(midway, jnp.asarray(points, float)[point])
            _, (shares, suspects) = jacobian(run, [list(map(zeros_of, masks))] * 2, None)
            squares = sum((x**2).sum(range(1, x.ndim)) for x in lax.stop_gradient(shares))
            return _Sums(shares, suspects, jnp.sqrt(squares))

        # Both ends are steps of one loop, so that they round alike.
        ends = held_still(lambda: lax.map(at_end, jnp.array([False, True])))()
        return _weighted_sum(at_point, weights, request), ends

    way = jax.core.ShapedArray((), jax.dtypes.canonicalize_dtype(float))
    share = stage(lambda: experiment.zeros(()), ()).avals[0]
    masks = [share.update(shape=executions.of_one(x.shape)) for x in stage(selected, ()).avals]
    # Staged outside the loops, the metric's numbers are data, and other ones compile nothing.
    runs = stage(midway, (), INDEX, way, masks, masks), stage(at_end, (), INDEX, _FLAG)
    program = stage(line, (), jax.tree.map(jax.typeof, runs), INDEX)
    return Staged([*program.consts, *jax.tree.leaves(runs)], program.program)


def _quadrature(steps: int) -> tuple[Any, Any]:
    """Points between 0 and 1, and their weights."""
    panels = np.array_split(np.arange(steps), math.ceil(steps / _LONGEST_RULE))
    rules = [(panel[0], len(panel), *_legendre(len(panel))) for panel in panels]
    left = (
        np.concatenate([start + size * (roots + 1) / 2 for start, size, roots, _ in rules]) / steps
    )
    weights = np.concatenate([size * weights / 2 for _, size, _, weights in rules]) / steps
    bend = _BEND if steps >= _FEWEST_BENT else 0
    # No point may round to the value itself, where a norm has no gradient.
    points = np.minimum(1 - left * (1 - bend + bend * left), 1 - np.finfo(np.float32).eps)
    return points, weights * (1 - bend + 2 * bend * left)


def _within(masks: list[Any], arrays: list[Any]) -> list[Any]:
    return [jnp.where(mask, x, 0) for mask, x in zip(masks, arrays, strict=True)]


def _weighted_sum(f: Callable[[Any], Any], weights: Any, request: SweepRequest) -> Any:
    """The sum of `weights[i] * f(i)`, which holds one batch of the terms at a time."""
    program = stage(f, (), INDEX)
    jaxpr = program.program.jaxpr
    schedule = in_batches(jaxpr, request._replace(shape=weights.shape))
    padded = np.pad(weights, (0, -len(weights) % schedule.size)).reshape(-1, schedule.size)

    def batch(number: Any, weights: Any) -> list[Any]:
        _, terms = schedule.batch(program.consts, None, number)
        return [(jnp.expand_dims(weights, range(1, x.ndim)) * x).sum(0) for x in terms]

    # Without this, a gradient of the sweep would keep the activations of every point.
    summed = batch if jaxpr.effects else jax.checkpoint(batch, prevent_cse=False)
    totals, _ = lax.scan(
        lambda totals, xs: (list(map(jnp.add, totals, summed(*xs))), None),
        list(map(zeros_of, program.avals)),
        (jnp.arange(len(padded), dtype=np.int32), jnp.asarray(padded, float)),
    )
    return jax.tree.unflatten(program.program.out_tree, totals)
