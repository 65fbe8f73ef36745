"""Sums a group's density over a hidden draw's values, or the signs under an even function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..draws import draw_of, draws_among, draws_in
from ..laws import discrete
from ..laws.law import Measure, real
from ..refusals import RETURN_IT, DeadEndError, described, listed
from .cases import (
    FEW_PROGRAMS,
    MOST_CASES,
    MOST_PROGRAMS,
    CaseResult,
    adopt,
    by_lanes,
    check_silent,
    combinations,
    parts_for,
    shown_outside,
    solved,
)
from .choosers import choosers_of
from .constants import is_constant
from .elementwise import half_of
from .knowledge import Knowledge, Level, ObservationGroup, Var
from .observations import Observation, OneMeasure
from .scoring import law_of, note_counted, observe


def sum_out_draw(known: Knowledge, group: ObservationGroup) -> bool:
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
    if any(by_lanes(known, group, own.outvars[0]) for own in dict.fromkeys([first, eqn])):
        return True
    var, is_static = eqn.outvars[0], chooses[eqn]
    level, weigh = Level.ARGUMENTS if is_static else Level.DISCRETE, _weighing(known, eqn)

    def reveal(part: Knowledge, case: Any) -> None:
        if weigh is None:
            part.expect(var, Observation(case.astype(var.aval.dtype), is_case=True), level)
        else:
            note_counted(part, eqn)
            part.give(var, case.astype(var.aval.dtype), level)

    _sum(known, group, eqn, draw_of(eqn).cases, reveal, is_static, weigh)
    return True


def _weighing(known: Knowledge, eqn: Any) -> Callable[[Any], Any] | None:
    """A function that sums the cases' densities with the draw's probabilities as weights.

    None unless the draw is one number with known parameters. The probabilities are not turned into
    logarithms, which have no slope at 0.
    """
    if eqn.outvars[0].aval.size > 1 or not (eqn.invars and known.knows(*eqn.invars)):
        return None
    law, (p, *_) = law_of(known, eqn)
    p = real(jnp.ravel(p))
    if law is discrete.CATEGORICAL:
        return lambda terms: _log_sum(terms + jax.nn.log_softmax(p))
    if law is discrete.PROPORTIONAL:
        return functools.partial(_log_sum, weights=jnp.where((p >= 0).all(), p / p.sum(), jnp.nan))
    if law is discrete.LAWS["bernoulli"]:
        p = jnp.where(p < 0, 0, jnp.where(p > 1, 1, p))
        return functools.partial(_log_sum, weights=jnp.concatenate([1 - p, p]))
    return None


def _chooses_unknowns(known: Knowledge, group: ObservationGroup, var: Var) -> bool:
    """Whether a variable's value decides which draws reach the outputs, or how."""
    fixed, sure = {var}, {var}  # What `var` decides, and of that, what needs no traced value.
    is_few = not draw_of(known.producers[var]).cases[FEW_PROGRAMS:]
    for eqn in group.eqns:
        if not draws_in(eqn) and all(v in fixed or known.knows(v) for v in eqn.invars):
            fixed.update(eqn.outvars)
            if all(v in sure or (v not in fixed and is_constant(known, v)) for v in eqn.invars):
                sure.update(eqn.outvars)
        elif choosers_of(known, eqn, fixed):
            return True
        elif is_few and eqn.primitive.name == "mul" and sure.intersection(eqn.invars):
            return True  # A constant of zero would hide the other factor.
    return False


def sum_over_signs(known: Knowledge, group: ObservationGroup) -> bool:
    """Sums over the two preimages of each element of an even function's result."""
    var = next((var for var in group.observed if half_of(known, known.producers[var])), None)
    if var is None or by_lanes(known, group, var):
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
    group: ObservationGroup,
    eqn: Any,
    values: Any,
    reveal: Any,
    is_static: bool,
    weigh: Callable[[Any], Any] | None = None,
) -> None:
    """Solves a group once for each value of the result of `eqn`, and adds the total density.

    `reveal(part, case)` fixes that result, and may return a test that voids the case. Cases that
    are `is_static` are traced one by one, and others share a `vmap`.
    """
    check_silent(known, group)
    around, var = known.derivation, eqn.outvars[0]
    most = MOST_PROGRAMS // around.programs if is_static else MOST_CASES // around.cases
    if not is_static and var.aval.size == 1 and around.cases == 1:
        most = max(most, *(v.aval.size for v in (var, *eqn.invars)))
    if (cases := combinations(values, var, max(most, 1))) is None:
        draws = draws_among(known.ancestors([var], lambda v: v is var or not known.knows(v)))
        raise DeadEndError(
            f"the result does not determine {listed(draws)}, and there are too many cases to sum "
            f"over: the outputs tie together over {MOST_PROGRAMS if is_static else MOST_CASES}. "
            + RETURN_IT
        )
    limits = dict(
        cases=around.cases * len(cases), programs=around.programs * len(cases) ** is_static
    )
    shown, counted = [v for v in shown_outside(known, group) if known.knows(v)], dict[int, Any]()
    demands = {v: OneMeasure(functools.partial(_point_mass, eqn)) for v in group.observed}

    make = parts_for(known, group, **limits)

    def solve(case: Any) -> CaseResult:
        part = make({})
        for v, demand in demands.items():
            observe(part, v, (seen := known.pending[v]).but(demands=(*seen.demands, demand)))
        is_void = reveal(part, case)
        log_prob, mended = solved(known, part, shown, counted)
        return CaseResult(jnp.where(is_void(), -jnp.inf, log_prob) if is_void else log_prob, mended)

    if is_static:
        results = list(map(solve, cases))
        terms = jnp.stack([own.log_prob for own in results])
        stand_ins = {i: x for own in results for i, x in own.values.items()}
    else:
        terms, stand_ins = jax.vmap(solve)(cases)
        stand_ins = {i: x[0] for i, x in stand_ins.items()}
    log_prob = (weigh or _log_sum)(terms)
    mended = {
        i: jnp.where(log_prob == -jnp.inf, x, known.given[shown[i]]) for i, x in stand_ins.items()
    }
    adopt(known, group, shown, CaseResult(log_prob, mended), counted)


@jax.jit
def _log_sum(terms: Any, weights: Any = None) -> Any:
    """`logsumexp`, but with no NaN in its gradient where every term is minus infinity."""
    terms = lax.optimization_barrier(terms)  # XLA would repeat them inside `exp`, unvectorised.
    counted = terms if weights is None else jnp.where(weights == 0, -jnp.inf, terms)
    largest = lax.stop_gradient(counted.max())
    is_finite = jnp.isfinite(largest)
    shifted = terms - jnp.where(is_finite, largest, 0)
    if weights is None:
        mass = jnp.exp(shifted).sum()
    else:  # A case of weight 0 may be far more likely than the others, or have invalid parameters.
        shifted = jnp.where(shifted < 80, shifted, jnp.where(jnp.isnan(shifted), -jnp.inf, 80))
        mass = (weights * jnp.exp(shifted)).sum()
    return jnp.log(jnp.where(is_finite, mass, 1)) + largest


def _point_mass(eqn: Any) -> str:
    return (
        f"depending on {described(eqn)}, an output is either continuous or a point mass, and a "
        "density cannot be added to a mass. Return that draw too."
    )
