"""Settles each observation in the order of the program, by the simplest way that works."""

import functools
from typing import Any

import jax.numpy as jnp

from ..._inverse import belatedly, site_names
from ..draws import draws_among, draws_in
from ..refusals import RETURN_IT, DensityError, described, first_that_works, listed
from . import choices, loops, regions, rewrites, sums
from .knowledge import Knowledge, ObservationGroup, evaluated
from .observations import total
from .scoring import partly_observed
from .steps import step_back

# Each way returns True if it has made progress on a group, and False if it does not apply. It
# raises a `DeadEndError` if it applies and fails.
_WAYS = (
    rewrites.simplify,
    loops.solve_loop,
    loops.rewrite_loop,
    regions.solve_moves,
    choices.choose_singly,
    sums.sum_out_draw,
    regions.solve_region,
    choices.choose,
    sums.sum_over_signs,
    loops.unroll_loop,
    loops.hoist_draws,
)


def solve(known: Knowledge) -> Any:
    """The log-density of the pending observations."""
    known.wanted.update(var for eqn in known.effects for var in eqn.invars)
    while (var := known.earliest()) is not None:
        if not step_back(known, var):
            _advance(known, known.group_of(var))
    for eqn in known.effects:
        if known.knows(*eqn.invars) and not draws_in(eqn):
            belatedly(evaluated, eqn, *map(known.read, eqn.invars))
        elif names := site_names(eqn):
            raise DensityError(
                f"the value does not determine the site {names[0]!r}, in {described(eqn)}. Put the "
                "harvest inside, as in `jh.log_prob(jh.reap(sampler))`, or give the site another "
                "tag."
            )
    # A sum around a single term gives it no gradient anyway, if it is minus infinity.
    is_single = len(known.terms) == 1 and known.derivation.cases > 1
    result = known.terms[0] if is_single else total(known.terms or [jnp.zeros(())])
    return functools.reduce(lambda x, doubt: jnp.where(doubt, jnp.nan, x), known.doubts, result)


def _advance(known: Knowledge, group: ObservationGroup) -> None:
    if any(step_back(known, var) for var in group.observed):
        return
    for var in (v for eqn in group.eqns for v in eqn.invars if v in known.spent):
        raise partly_observed(known, var)
    if not first_that_works(functools.partial(way, known, group) for way in _WAYS):
        raise _hidden(known, group)


def _hidden(known: Knowledge, group: ObservationGroup) -> DensityError:
    """The refusal when no way applies: an observed draw or loop depends on a hidden draw."""
    ends = [known.producers[var] for var in group.observed]
    if hidden := draws_among(eqn for eqn in group.eqns if eqn not in ends):
        return DensityError(
            f"the result does not determine {listed(hidden)}, but {listed(ends)} depends on it. "
            + RETURN_IT
        )
    return DensityError(
        f"the result does not determine {listed(draws_among(ends))} at each step of "
        f"{listed(ends)}. Return what each step draws."
    )
