"""Solves a group as a problem of its own: for one case of a sum or a choice, or for one lane."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ... import _jax
from ..draws import draw_of
from ..refusals import DensityError, described
from .knowledge import Knowledge, Level, ObservationGroup, Var, operands_of
from .lanes import LaneAxes, MixedLanesError, narrowed
from .links import with_offset
from .observations import Observation
from .scoring import observe

# The most cases of the sums around one draw, and the most of those that are traced one by one.
MOST_CASES, MOST_PROGRAMS = 2**16, 256
FEW_PROGRAMS = 16


class CaseResult(NamedTuple):
    """A group's log-density, and the values that it has settled or mended, by their position."""

    log_prob: Any
    values: dict[int, Any]


def shown_outside(known: Knowledge, group: ObservationGroup) -> list[Var]:
    """The variables of a group that are read outside of it."""
    eqns = set(group.eqns)
    own = (v for eqn in group.eqns for v in eqn.outvars if v in known.pending or not known.knows(v))
    return [var for var in own if known.is_read_beyond(var, eqns)]


def solved(
    known: Knowledge, part: Knowledge, shown: Sequence[Var], counted: dict[int, Any]
) -> CaseResult:
    """Solves a part, adds its draws to `counted`, and returns what it changed of `shown`."""
    part.wanted.update(shown)
    observed = set(part.pending)
    log_prob = known.derivation.solve(part)
    counted.update(part.counted)
    changed = (
        i for i, v in enumerate(shown) if part.knows(v) and (v not in observed or part.is_mended(v))
    )
    return CaseResult(log_prob, {i: part.read(shown[i]) for i in changed})


def adopt(
    known: Knowledge,
    group: ObservationGroup,
    shown: Sequence[Var],
    result: CaseResult,
    counted: Any,
) -> None:
    """Takes a group's result into the whole problem, which settles the group's observations."""
    known.terms.append(result.log_prob)
    known.counted.update(counted)
    for i, value in result.values.items():
        if shown[i] in known.pending:
            known.mend(shown[i], [], lambda value=value: value)
        else:
            known.give(shown[i], value, Level.CONTINUOUS)
    for var in group.observed:
        del known.pending[var]
    known.spent.update(v for eqn in group.eqns for v in eqn.outvars if not known.knows(v))


def parts_for(known: Knowledge, group: ObservationGroup, **limits: int) -> Callable[..., Knowledge]:
    """A function that makes the group a problem of its own, with the variables that it fixes."""
    lend = known.lender(operands_of(group.eqns))

    def make(fixed: dict[Var, Any]) -> Knowledge:
        part = known.part(**limits)
        part.spent = known.spent - set(group.observed)
        for var, value in fixed.items():
            part.give(var, value, Level.ARGUMENTS)
        lend(part)
        for eqn in group.eqns:
            part.add(eqn, known.positions[eqn])
        part.effects = [eqn for eqn in known.effects if eqn in part.positions]
        return part

    return make


def combinations(values: Sequence[Any], var: Var, most: int) -> np.ndarray | None:
    """Each array of the variable's shape that holds these values, unless there are too many."""
    count = len(values[: most + 1])  # A range of 64-bit integers may be too long for `len`.
    if var.aval.size * math.log2(count) > math.log2(most):
        return None
    cases = np.array(list(itertools.product(values, repeat=var.aval.size)))
    return cases.reshape(-1, *var.aval.shape)


def check_silent(known: Knowledge, group: ObservationGroup) -> None:
    for eqn in set(known.effects).intersection(group.eqns):
        raise DensityError(
            f"{described(eqn)} holds a site or a print, and would run once for each case of a sum. "
            "Put the harvest inside, as in `jh.log_prob(jh.reap(sampler))`."
        )


def by_lanes(known: Knowledge, group: ObservationGroup, var: Var) -> bool:
    """Solves the group for one element of an axis of `var`, and maps that over the axis."""
    for axis in (axis for axis, size in enumerate(var.aval.shape) if size > 1):
        try:
            lanes = LaneAxes(group.eqns, {var: axis})
        except MixedLanesError:
            continue
        if not (all(v in lanes.axes for v in group.observed) and _draws_apart(known, lanes)):
            continue
        masks = [_masks_by_lane(known.pending[v], lanes.axes[v]) for v in group.observed]
        kept = np.flatnonzero(np.any([own.reshape(len(own), -1).any(1) for own in masks], 0))
        if all((own[kept] == own[kept[0]]).all() for own in masks):
            check_silent(known, group)
            _map_over(known, group, lanes, kept if len(kept) < len(masks[0]) else None)
            return True
    return False


def _masks_by_lane(seen: Observation, axis: int) -> np.ndarray:
    if seen.mask is None:
        return np.ones(seen.value.shape[axis], bool)
    return np.moveaxis(seen.mask, axis, 0)


def _draws_apart(known: Knowledge, lanes: LaneAxes) -> bool:
    """Whether each lane has draws of its own, and a key is shared only within a lane."""
    axes = {draw_of(eqn).number: axis for eqn, axis in lanes.draws}
    for eqn, axis in lanes.draws:
        draw = draw_of(eqn)
        rivals = known.derivation.rivals.get(draw.number, set()) & axes.keys()
        if axis is None or any(axis >= draw.lanes or axes[rival] != axis for rival in rivals):
            return False
    return True


def _map_over(
    known: Knowledge, group: ObservationGroup, lanes: LaneAxes, kept: np.ndarray | None
) -> None:
    """Solves one lane under a `vmap`. `kept` lists the lanes that are observed, if not all are."""
    outside, counted = set(operands_of(group.eqns)), dict[int, Any]()
    uses = (zip(eqn.invars, lanes.operand_axes(eqn), strict=True) for eqn in group.eqns)
    inputs = [use for use in dict.fromkeys(itertools.chain(*uses)) if use[0] in outside]
    shown = [var for var in shown_outside(known, group) if var in lanes.axes and kept is None]

    def one_lane(*args: Any) -> list[Any]:
        given, env = dict(zip(inputs, args, strict=True)), dict[Var, Any]()
        for eqn in group.eqns:
            uses = zip(eqn.invars, lanes.operand_axes(eqn), strict=True)
            operands = [env[var] if var in env else given[var, axis] for var, axis in uses]
            env.update(zip(eqn.outvars, lanes.apply(eqn, operands), strict=True))
        return [env[var] for var in (*group.observed, *shown)]

    jaxpr = _jax.trace(one_lane, [narrowed(var.aval, axis) for var, axis in inputs])
    lend = known.lender([var for var, axis in inputs if axis is None])
    sliced = [(var, axis) for var, axis in inputs if axis is not None]
    rows = (
        [with_offset(known, var) for var, _ in sliced],
        [known.pending[v].arrays() for v in group.observed],
    )
    axes = [axis for _, axis in sliced], [lanes.axes[var] for var in group.observed]

    def solve(operands: Sequence[Any], arrays: Sequence[Any]) -> CaseResult:
        lend(part := known.part())
        own: dict[Any, Var] = {}
        for (var, axis), row in zip(sliced, operands, strict=True):
            x, offset = jax.tree.map(functools.partial(jnp.expand_dims, axis=axis), row)
            own[var, axis] = part.new(narrowed(var.aval, axis), x, known.levels[var], offset)
        outs = part.load(jaxpr, [own.get(use, use[0]) for use in inputs])
        for var, out, row in zip(group.observed, outs, arrays, strict=False):
            row = jax.tree.map(functools.partial(jnp.expand_dims, axis=lanes.axes[var]), row)
            seen, first = known.pending[var], [0] if kept is None else kept[:1]
            mask = None if seen.mask is None else seen.mask.take(first, lanes.axes[var])
            observe(part, out, seen.with_arrays(row, mask))
        return solved(known, part, outs[len(group.observed) :], counted)

    if kept is not None:
        rows = jax.tree.map(
            lambda a, xs: jax.tree.map(lambda x: jnp.take(x, kept, a), xs), axes, rows
        )
    terms, values = jax.vmap(solve, axes)(*rows)
    values = {i: x.swapaxes(0, lanes.axes[shown[i]] + 1)[0] for i, x in values.items()}
    adopt(known, group, shown, CaseResult(terms.sum(), values), counted)
