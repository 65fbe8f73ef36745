"""Solves a group once for each value of something that chooses.

If that is a draw which the outputs do not show, or the sign under an even function, the cases'
densities add. If it is known when the program runs, one of them is taken.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..draws import draw_of, draws_in
from ..laws import discrete
from ..laws.law import Measure, precise
from ..refusals import RETURN_IT, DeadEndError, DensityError, described, listed
from .choosers import chooser_behind, choosers_of, count_of_choices
from .knowledge import Group, Knowledge, Level, Var, operands_of
from .lanes import LaneAxes, MixedLanesError, narrowed
from .observations import Observation, OneMeasure
from .scoring import law_of, note_counted, observe
from .steps import half_of

# The most cases of the sums around one draw, and the most of those that are traced one by one.
MOST_CASES, MOST_PROGRAMS = 2**16, 256
_FEW_PROGRAMS = 16


class CaseResult(NamedTuple):
    """A group's log-density, and the values that it has settled or mended, by their position."""

    log_prob: Any
    values: dict[int, Any]


def _shown(known: Knowledge, group: Group) -> list[Var]:
    """The variables of a group that are read outside of it."""
    eqns = set(group.eqns)
    own = (v for eqn in group.eqns for v in eqn.outvars if v in known.pending or not known.knows(v))
    return [var for var in own if known.is_read_beyond(var, eqns)]


def _solved(
    known: Knowledge, part: Knowledge, shown: Sequence[Var], counted: dict[int, Any]
) -> CaseResult:
    part.wanted.update(shown)
    observed = set(part.pending)
    log_prob = known.derivation.solve(part)
    counted.update(part.counted)
    changed = (
        i for i, v in enumerate(shown) if part.knows(v) and (v not in observed or part.is_mended(v))
    )
    return CaseResult(log_prob, {i: part.read(shown[i]) for i in changed})


def _adopt(
    known: Knowledge, group: Group, shown: Sequence[Var], result: CaseResult, counted: Any
) -> None:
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


def _parts_for(known: Knowledge, group: Group, **limits: int) -> Callable[..., Knowledge]:
    """Makes the group a problem of its own, with some variables fixed and none observed."""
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


def _combinations(values: Sequence[Any], var: Var, most: int) -> np.ndarray | None:
    """Each array of the variable's shape that holds these values, unless there are too many."""
    count = (
        values.stop - values.start
        if isinstance(values, range) and values.step == 1
        else len(values)
    )
    if var.aval.size * math.log2(count) > math.log2(most):
        return None
    return np.array(list(itertools.product(values, repeat=var.aval.size))).reshape(
        -1, *var.aval.shape
    )


def _check_silent(known: Knowledge, group: Group) -> None:
    for eqn in set(known.effects).intersection(group.eqns):
        raise DensityError(
            f"{described(eqn)} holds a site or a print, and would run once for each case of a sum. "
            "Put the harvest inside, as in `jh.log_prob(jh.reap(sampler))`."
        )


# Sums


def sum_out_draw(known: Knowledge, group: Group) -> bool:
    """Sums over a draw that has few values, and is not observed."""
    hidden = [eqn for eqn in group.eqns if draw_of(eqn) and draw_of(eqn).cases]
    hidden = [eqn for eqn in hidden if not (known.knows(v := eqn.outvars[0]) or v in known.spent)]
    if not hidden:
        return False
    # A choice goes first, so that the draws which it passes over are never summed. But a smaller
    # draw may be what ties its lanes together.
    chooses = {eqn: _chooses_unknowns(known, group, eqn.outvars[0]) for eqn in hidden}
    first = min(hidden, key=lambda eqn: (not chooses[eqn], eqn.outvars[0].aval.size))
    eqn = min([first, *hidden], key=lambda eqn: eqn.outvars[0].aval.size)
    if any(_by_lanes(known, group, own.outvars[0]) for own in dict.fromkeys([first, eqn])):
        return True
    var, is_static = eqn.outvars[0], chooses[eqn]
    level, weights = Level.ARGUMENTS if is_static else Level.DISCRETE, _weights(known, eqn)

    def reveal(part: Knowledge, case: Any) -> None:
        if weights is None:
            part.expect(var, Observation(case.astype(var.aval.dtype), is_case=True), level)
        else:
            note_counted(part, eqn)
            part.give(var, case.astype(var.aval.dtype), level)

    _sum(known, group, eqn, draw_of(eqn).cases, reveal, is_static, weights)
    return True


def _weights(known: Knowledge, eqn: Any) -> Any:
    """The probability of each case, if the draw has those. A logarithm has no slope at 0."""
    if eqn.outvars[0].aval.size > 1 or not known.knows(*eqn.invars):
        return None
    law, parameters = law_of(known, eqn)
    p: Any = parameters[0] if parameters else None
    if law is discrete.PROPORTIONAL:
        return jnp.where((p >= 0).all(), p.ravel() / p.sum(), jnp.nan)
    if law is discrete.LAWS["bernoulli"]:
        p = precise(jnp.where(p < 0, 0, jnp.where(p > 1, 1, p))).reshape(())
        return jnp.stack([1 - p, p])
    return None


def _chooses_unknowns(known: Knowledge, group: Group, var: Var) -> bool:
    """Whether a variable's value decides which draws reach the outputs, or how."""
    fixed, sure = {var}, {var}  # The second depend on no traced value.
    is_few = not draw_of(known.producers[var]).cases[_FEW_PROGRAMS:]
    for eqn in group.eqns:
        if not draws_in(eqn) and all(v in fixed or known.knows(v) for v in eqn.invars):
            fixed.update(eqn.outvars)
            if all(v in sure or (v not in fixed and _is_constant(known, v)) for v in eqn.invars):
                sure.update(eqn.outvars)
        elif choosers_of(known, eqn, fixed):
            return True
        elif is_few and eqn.primitive.name == "mul" and sure.intersection(eqn.invars):
            return True  # A constant of zero would hide the other factor.
    return False


def sum_over_signs(known: Knowledge, group: Group) -> bool:
    """Sums over the two preimages of each element of an even function's result."""
    var = next((var for var in group.observed if half_of(known, known.producers[var])), None)
    if var is None or _by_lanes(known, group, var):
        return var is not None
    if known.pending[var].mask is not None:
        return False
    eqn, value = known.producers[var], known.pending[var].value

    def reveal(part: Knowledge, signs: Any) -> Callable[[], Any]:
        part.signs[eqn], (*_, demand) = signs, part.pending[var].demands
        # 0 has one preimage. That matters only for a mass.
        return lambda: demand.measure is Measure.COUNT and ((value == 0) & (signs < 0)).any()

    _sum(known, group, eqn, (1, -1), reveal, False)
    return True


def _sum(
    known: Knowledge,
    group: Group,
    eqn: Any,
    values: Any,
    reveal: Any,
    is_static: bool,
    weights: Any = None,
) -> None:
    """`reveal(part, case)` fixes the result of `eqn`, and may return a test that voids the case."""
    _check_silent(known, group)
    around, var = known.derivation, eqn.outvars[0]
    most = MOST_PROGRAMS // around.programs if is_static else MOST_CASES // around.cases
    if not is_static and var.aval.size == 1 and around.cases == 1:
        most = max(most, *(v.aval.size for v in (var, *eqn.invars)))
    if (cases := _combinations(values, var, max(most, 1))) is None:
        draws = [
            own
            for e in known.ancestors([var], lambda v: v is var or not known.knows(v))
            for own in draws_in(e)
        ]
        raise DeadEndError(
            f"the result does not determine {listed(draws)}, and there are too many cases to sum "
            f"over: the outputs tie together over {MOST_PROGRAMS if is_static else MOST_CASES}. "
            + RETURN_IT
        )
    limits = dict(
        cases=around.cases * len(cases), programs=around.programs * len(cases) ** is_static
    )
    shown, counted = [v for v in _shown(known, group) if known.knows(v)], dict[int, Any]()
    demands = {v: OneMeasure(functools.partial(_point_mass, eqn)) for v in group.observed}

    make = _parts_for(known, group, **limits)

    def solve(case: Any) -> CaseResult:
        part = make({})
        for v, demand in demands.items():
            observe(part, v, (seen := known.pending[v]).but(demands=(*seen.demands, demand)))
        is_void = reveal(part, case)
        log_prob, mended = _solved(known, part, shown, counted)
        return CaseResult(jnp.where(is_void(), -jnp.inf, log_prob) if is_void else log_prob, mended)

    if is_static:
        results = list(map(solve, cases))
        terms = jnp.stack([own.log_prob for own in results])
        stand_ins = {i: x for own in results for i, x in own.values.items()}
    else:
        terms, stand_ins = jax.vmap(solve)(cases)
        stand_ins = {i: x[0] for i, x in stand_ins.items()}
    log_prob = _log_sum(terms, weights)
    mended = {
        i: jnp.where(log_prob == -jnp.inf, x, known.given[shown[i]]) for i, x in stand_ins.items()
    }
    _adopt(known, group, shown, CaseResult(log_prob, mended), counted)


@jax.jit
def _log_sum(terms: Any, weights: Any) -> Any:
    """`logsumexp`, whose gradient would be NaN where every term is minus infinity."""
    counted = terms if weights is None else jnp.where(weights == 0, -jnp.inf, terms)
    largest = lax.stop_gradient(counted.max())
    is_finite = jnp.isfinite(largest)
    shifted = jnp.where(is_finite, terms - jnp.where(is_finite, largest, 0), 0)
    if weights is None:
        return jnp.where(is_finite, jnp.log(jnp.exp(shifted).sum()) + largest, largest)
    # A case of weight 0 may be far more likely than the others, or have invalid parameters.
    shifted = jnp.where(shifted < 80, shifted, jnp.where(jnp.isnan(shifted), -jnp.inf, 80))
    return jnp.where(is_finite, jnp.log((weights * jnp.exp(shifted)).sum()) + largest, largest)


def _point_mass(eqn: Any) -> str:
    return (
        f"depending on {described(eqn)}, an output is either continuous or a point mass, and a "
        "density cannot be added to a mass. Return that draw too."
    )


# Choices


def choose_singly(known: Knowledge, group: Group) -> bool:
    """`choose`, for one element at a time. The planner would demand that a mask hides no draw."""
    return choose(known, group, singly=True)


def choose(known: Knowledge, group: Group, singly: bool = False) -> bool:
    """Solves for each value of a known predicate or index, and takes the one that it has."""
    uses = [(eqn, var) for eqn in group.eqns for var in choosers_of(known, eqn, known.levels)]
    found = [
        (n, *chooser_behind(known, var)) for eqn, var in uses if (n := count_of_choices(eqn, var))
    ]
    # One that is observed must first get its own density.
    found = [own for own in found if own[0] > 1 and own[1] not in group.observed]
    found = [own for own in found if not _is_constant(known, own[1])]
    if not found:
        return False
    var = min((var for _, var, _ in found), key=lambda var: var.aval.size)
    counts = {2 if var.aval.dtype == bool else n for n, source, _ in found if source is var}
    between = {eqn for _, source, eqns in found if source is var for eqn in eqns}
    group = group._replace(eqns=sorted([*between, *group.eqns], key=known.positions.__getitem__))
    if _by_lanes(known, group, var):
        return True
    around, count = known.derivation, max(counts)
    most = (_FEW_PROGRAMS if singly else MOST_PROGRAMS) // around.programs
    cases = _combinations(range(count), var, max(most, 1))
    if cases is None or (singly and var.aval.size > 1):
        return False
    shown, counted = _shown(known, group), dict[int, Any]()
    make = _parts_for(known, group, programs=around.programs * len(cases))

    def solve(case: Any) -> CaseResult:
        part = make({var: case.astype(var.aval.dtype)})
        for v in group.observed:
            observe(part, v, known.pending[v])
        return _solved(known, part, shown, counted)

    traced = [jax.make_jaxpr(functools.partial(solve, case), return_shape=True)() for case in cases]
    each = [set(shape.values) for _, shape in traced]
    kept = set.intersection(*each) | {i for i in set.union(*each) if known.knows(shown[i])}

    def branch(jaxpr: Any, shape: Any) -> CaseResult:
        log_prob, values = jax.tree.unflatten(jax.tree.structure(shape), _jax.evaluate(jaxpr))
        values = {i: values[i] if i in values else known.given[shown[i]] for i in kept}
        return CaseResult(log_prob.astype(jnp.result_type(*dtypes)), values)

    dtypes = [shape.log_prob.dtype for _, shape in traced]
    digits = jnp.clip(jnp.ravel(known.read(var)).astype(int), 0, count - 1)
    index = digits @ count ** np.arange(var.aval.size)[::-1]
    result = lax.switch(index, [functools.partial(branch, *own) for own in traced])
    known.effects = [eqn for eqn in known.effects if eqn not in group.eqns]
    _adopt(known, group, shown, result, counted)
    return True


def _is_constant(known: Knowledge, var: Var) -> bool:
    if known.levels[var] is not Level.ARGUMENTS:
        return False
    leaves = [var, *operands_of(known.derivation_of([var]))]
    return not any(isinstance(known.given.get(v), jax.core.Tracer) for v in leaves)


# Lanes


def _by_lanes(known: Knowledge, group: Group, var: Var) -> bool:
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
            _check_silent(known, group)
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


def _map_over(known: Knowledge, group: Group, lanes: LaneAxes, kept: np.ndarray | None) -> None:
    """`kept` lists the lanes that are observed, if not all are."""
    outside, counted = set(operands_of(group.eqns)), dict[int, Any]()
    uses = (zip(eqn.invars, lanes.operand_axes(eqn), strict=True) for eqn in group.eqns)
    inputs = [use for use in dict.fromkeys(itertools.chain(*uses)) if use[0] in outside]
    shown = [var for var in _shown(known, group) if var in lanes.axes and kept is None]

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
        [known.read(var) for var, _ in sliced],
        [known.pending[v].arrays() for v in group.observed],
    )
    axes = [axis for _, axis in sliced], [lanes.axes[var] for var in group.observed]

    def solve(operands: Sequence[Any], arrays: Sequence[Any]) -> CaseResult:
        lend(part := known.part())
        own: dict[Any, Var] = {
            (var, axis): part.new(
                narrowed(var.aval, axis), jnp.expand_dims(x, axis), known.levels[var]
            )
            for (var, axis), x in zip(sliced, operands, strict=True)
        }
        outs = part.load(jaxpr, [own.get(use, use[0]) for use in inputs])
        for var, out, row in zip(group.observed, outs, arrays, strict=False):
            row = jax.tree.map(functools.partial(jnp.expand_dims, axis=lanes.axes[var]), row)
            seen, first = known.pending[var], [0] if kept is None else kept[:1]
            mask = None if seen.mask is None else seen.mask.take(first, lanes.axes[var])
            observe(part, out, seen.with_arrays(row, mask))
        return _solved(known, part, outs[len(group.observed) :], counted)

    if kept is not None:
        rows = jax.tree.map(
            lambda a, xs: jax.tree.map(lambda x: jnp.take(x, kept, a), xs), axes, rows
        )
    terms, values = jax.vmap(solve, axes)(*rows)
    values = {i: x.swapaxes(0, lanes.axes[shown[i]] + 1)[0] for i, x in values.items()}
    _adopt(known, group, shown, CaseResult(terms.sum(), values), counted)
